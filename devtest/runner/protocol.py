"""What a supervisor and its workers tell each other.

A worker gets one ``WorkerSpec``, then asks for batches of test names until it is sent None.
All that it has to say goes to its journal, a file: writing there never blocks, wakes nobody, and
survives the writer.
"""

import enum
import struct
from collections.abc import Iterator
from pathlib import Path
from pickle import dumps, loads
from typing import NamedTuple

from devtest._base.events import (
    Notice,
    OutputCaptured,
    SessionError,
    TestDescription,
    TestFinished,
    TestParams,
)
from devtest._base.settings import RunConfig

SLICE_SECONDS = 0.1
"""After this long a worker gives back the rest of its batch, which others may be idle for."""

_LENGTH = struct.Struct("<I")


class TestFile(NamedTuple):
    """A file of tests."""

    file: str
    """Its path, as reports show it."""
    names: tuple[str, ...] = ()
    """The classes and tests that were asked for, or nothing for all."""
    loader: str = "devtest.runner.worker.loading:import_file"
    """The function that a worker calls with its ``Desk``."""
    arguments: tuple[str, ...] = ()
    """For the loader."""
    command: tuple[str, ...] = ()
    """As ``RunOptions.command``."""
    was_named: bool = True
    """Whether the user named the file, and not just a folder above it."""


class Selection(NamedTuple):
    """The filters as they were typed. Only a process with torch can tell if they are valid."""

    keywords: tuple[str, ...] = ()
    devices: tuple[str, ...] = ()
    dtypes: tuple[str, ...] = ()
    ops: tuple[str, ...] = ()
    needs_op: bool = False


class Request(NamedTuple):
    """How every test of a run is chosen and run."""

    selection: Selection
    options: RunConfig
    failfast: bool = False
    show_locals: bool = False
    updates_expectations: bool = False
    only_describes: bool = False
    tracks_files: bool = False

    @property
    def is_unfiltered(self) -> bool:
        """Whether every test of the selected devices runs, on every sample."""
        return self.selection._replace(devices=()) == Selection() and self.options.sample is None


class DeviceGroup(NamedTuple):
    """Device types that can share a process."""

    devices: tuple[str, ...]
    """Its part of ``--device``."""
    variables: dict[str, str]
    takes_plain_tests: bool = True
    """Tests without a device type run in one lane only."""
    name: str = ""
    """Its device types, if the run has another lane."""


class WorkerSpec(NamedTuple):
    source: TestFile
    request: Request
    lane: DeviceGroup
    environment: dict[str, str]
    jobs: int
    slot: int
    """Which of the run's ``jobs`` places this worker fills. It decides the device."""
    is_alone: bool
    """Whether no other worker runs, so that ``@serialTest`` may."""
    files: "WorkerFiles"


class Phase(enum.StrEnum):
    STARTING = "start"
    IMPORTING = "import"
    SETTING_UP_MODULE = "setUpModule"
    SETTING_UP_CLASS = "setUpClass"
    TESTING = "test"
    TEARING_DOWN = "tearDown"
    WAITING = "between tests"
    EXITING = "exit"


class StepStarted(NamedTuple):
    """What the worker is about to do, and so what a death is blamed on."""

    phase: str
    name: str
    facets: TestParams = TestParams()


class CollectionDone(NamedTuple):
    """The outcome of collection."""

    module: str
    classes: list[list[str]]
    """The selected tests, class by class."""
    unmatched: dict[str, str]
    """The complaint about each name that was asked for in vain."""
    ops: set[str]
    """The names that ``--op`` could have matched."""
    numbering: dict[str, str]
    """As ``Collected.numbering``."""


class ModuleSkipped(NamedTuple):
    """The file raised ``SkipTest`` as it was imported."""

    reason: str


class NeedsPytest(NamedTuple):
    """The file needs another loader, in a fresh worker."""

    loader: str


class OptionError(NamedTuple):
    """An option is bad, whatever the file."""

    complaint: str


class NeedsSerialRun(NamedTuple):
    """The test must run alone, and was not started."""

    name: str


class FileOpened(NamedTuple):
    """A file of the user's that the tests depend on."""

    path: str


class WorkerFinished(NamedTuple):
    """The worker has done all that it does before it exits."""

    samples: dict[str, int]
    """As ``sample_totals``."""
    used_dynamo: bool | None
    """Unknown if the server had imported it."""
    unused_devices: list[str]
    """The types in ``--device`` that its file has no test for, and that it did not use."""


Message = (
    StepStarted
    | CollectionDone
    | ModuleSkipped
    | NeedsPytest
    | OptionError
    | NeedsSerialRun
    | FileOpened
    | WorkerFinished
)
JournalEntry = Message | TestFinished | SessionError | OutputCaptured | Notice | TestDescription


class WorkerFiles(NamedTuple):
    journal: Path
    pipe: Path
    """The named pipe that its stdout and stderr go to, if the system has such pipes."""
    output: Path
    """What it has written since the last step ended, other than what is still in the pipe."""
    cut: Path
    """The number of bytes that were cut from ``output``. It is empty until that is first used."""
    last_stack: Path
    recent_stack: Path
    """A step's name, and a stack taken during it, for a death that leaves no last words."""

    @classmethod
    def create(cls, folder: Path, number: int) -> "WorkerFiles":
        files = cls(*(folder / f"{number}.{kind}" for kind in cls._fields))
        for path in files:
            if path != files.pipe:
                path.touch()
        return files


def encode(note: JournalEntry) -> bytes:
    data = dumps(note)
    return _LENGTH.pack(len(data)) + data


class JournalReader:
    """Follows a journal as it grows."""

    def __init__(self, path: Path) -> None:
        self._stream = path.open("rb", buffering=0)
        self._rest = b""

    def read(self) -> Iterator[JournalEntry]:
        """Yield the new notes. One that is only partly written waits for the next call."""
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
