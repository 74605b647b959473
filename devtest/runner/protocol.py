"""What a supervisor and its workers tell each other.

A worker starts with one ``WorkerSpec``, then asks over a pipe for batches of test names until it
is sent None. Everything else that it reports goes to its journal, which is a file: writing there
never blocks, does not wake the supervisor, and survives a crash.
"""

import enum
import struct
from collections.abc import Iterator
from pathlib import Path
from pickle import dumps, loads
from typing import NamedTuple

from devtest._base.events import Event, TestParams
from devtest._base.settings import RunConfig
from devtest.runner.resources import DeviceGroup

SLICE_SECONDS = 0.1
"""After this long a worker returns the rest of its batch, in case other workers are idle."""

_LENGTH = struct.Struct("<I")


class Loader(enum.StrEnum):
    """The function by which a worker loads its tests. It is a name, since it needs torch."""

    MODULE = "devtest.runner.worker.loading:load_module"
    SCRIPT = "devtest.runner.worker.loading:load_script"
    OPERATORS = "devtest.runner.worker.loading:load_operators"
    PYTEST = "devtest.pytest_plugin.worker_backend:load_with_pytest"


class TestFile(NamedTuple):
    """A file of tests, and how to load it."""

    path: str
    """As reports show it. For ``Loader.OPERATORS`` it is ``MODULE:OPS``."""
    names: tuple[str, ...]
    """The classes and tests that were asked for, or nothing for all."""
    command: tuple[str, ...]
    """As ``RunConfig.command``."""
    loader: Loader = Loader.MODULE
    script_arguments: tuple[str, ...] = ()
    """For ``Loader.SCRIPT``: the module after ``python -m`` or else ``""``, then ``sys.argv``."""
    was_named: bool = True
    """Whether the user named the file itself, and not a folder above it."""


class WorkerFiles(NamedTuple):
    """The files through which a worker reports."""

    journal: Path
    pipe: Path
    """The named pipe that its stdout and stderr go to, if the system has such pipes."""
    output: Path
    """What it has printed since the last step ended, other than what is still in the pipe."""
    cut: Path
    """The number of bytes that were cut from ``output``. It is empty until that is first used."""
    last_stack: Path
    """The stacks that it dumps when it crashes or is terminated."""
    recent_stack: Path
    """A step's name and a stack sampled during it, for when SIGKILL prevents that dump."""

    @classmethod
    def create(cls, folder: Path, number: int) -> "WorkerFiles":
        files = cls(*(folder / f"{number}.{kind}" for kind in cls._fields))
        for path in files:
            if path != files.pipe:
                path.touch()
        return files


class WorkerSpec(NamedTuple):
    """What a worker is started with."""

    file: TestFile
    config: RunConfig
    device_group: DeviceGroup
    slot: int
    """Its index among the workers that run at the same time, which chooses its device."""
    is_alone: bool
    """Whether no other worker is running, as ``@serialTest`` requires."""
    files: WorkerFiles


class Phase(enum.StrEnum):
    """The kinds of step that a worker takes. Reports show these values."""

    STARTING = "start"
    IMPORTING = "import"
    SETTING_UP_MODULE = "setUpModule"
    SETTING_UP_CLASS = "setUpClass"
    TESTING = "test"
    TEARING_DOWN = "tearDown"
    WAITING = "between tests"
    EXITING = "exit"


class StepStarted(NamedTuple):
    """What the worker is about to do. A crash or a timeout is attributed to this step."""

    phase: str
    name: str
    params: TestParams = TestParams()


class CollectionDone(NamedTuple):
    """The tests that the worker has found in its file."""

    module: str
    classes: list[list[str]]
    """The names of the selected tests, class by class."""
    unmatched: dict[str, str]
    """An error message for each requested name that matched no test."""
    ops: set[str]
    """The names that ``--op`` could have matched."""
    numbering: dict[str, str]
    """As ``TestsCollected.numbering``."""

    @property
    def names(self) -> list[str]:
        return [name for names in self.classes for name in names]


class ModuleSkipped(NamedTuple):
    """The file raised ``SkipTest`` while it was imported."""

    reason: str


class NeedsPytest(NamedTuple):
    """The file must be loaded again, by pytest in a new worker."""


class OptionError(NamedTuple):
    """An option is invalid, so the whole run must end."""

    message: str


class NeedsSerialRun(NamedTuple):
    """The test must run alone, and was not started."""

    name: str


class FileOpened(NamedTuple):
    """The tests have read this file of the user's, so ``devtest watch`` should watch it."""

    path: str


class WorkerFinished(NamedTuple):
    """The last entry of a worker that exits normally."""

    sample_counts: dict[str, int]
    """How many tests had the sample that was asked for, and how many did not."""
    used_dynamo: bool | None
    """Whether it imported ``torch._dynamo``, or None if the fork server had already done so."""
    unused_devices: list[str]
    """The types in ``--device`` that its file has no test for, and that it did not use."""


JournalEntry = (
    Event
    | StepStarted
    | CollectionDone
    | ModuleSkipped
    | NeedsPytest
    | OptionError
    | NeedsSerialRun
    | FileOpened
    | WorkerFinished
)


def encode(entry: JournalEntry) -> bytes:
    data = dumps(entry)
    return _LENGTH.pack(len(data)) + data


class JournalReader:
    """Follows a journal as it grows."""

    def __init__(self, path: Path) -> None:
        self._stream = path.open("rb", buffering=0)
        self._rest = b""

    def read(self) -> Iterator[JournalEntry]:
        """Yield the new entries. One that is only partly written is left for the next call."""
        data, start = self._rest + self._stream.readall(), 0
        while (body := start + _LENGTH.size) <= len(data):
            end = body + _LENGTH.unpack_from(data, start)[0]
            if end > len(data):
                break
            yield loads(data[body:end])
            start = end
        self._rest = data[start:]

    def close(self) -> None:
        self._stream.close()
