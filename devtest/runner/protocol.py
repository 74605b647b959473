"""What a supervisor and its workers tell each other.

A worker starts with one ``WorkerSpec``, then asks over a pipe for one ``Batch`` after another until
it is sent None. Everything else that it reports goes to its journal, which is a file of pickles:
writing there never blocks, does not wake the supervisor, and survives a crash.

A template is a worker that runs no test. It imports the user's code, says ``ReadyToFork``, and then
makes a fork of itself for each ``WorkerSpec`` that it is sent.
"""

import enum
from collections.abc import Mapping, Set
from pathlib import Path
from typing import NamedTuple

from devtest._base.call_journal import CrashedCall
from devtest._base.events import Event, TestParams
from devtest._base.settings import RunConfig
from devtest.errors import BadOption
from devtest.runner.coverage_data import CoverageSettings

WORKER_MODULE = "devtest.runner.worker.main"

LAZY_IMPORTS = ("torch.fx.experimental.symbolic_shapes", "torch._dynamo")
"""Slow parts of torch that it imports on first use, as in ``broadcast_shapes`` or an optimizer."""

SLICE_SECONDS = 0.1
"""After this long a worker returns the rest of its batch, in case other workers are idle."""


class Loader(enum.StrEnum):
    """The function that loads a worker's tests. A string keeps torch out of the supervisor."""

    MODULE = "devtest.runner.worker.loading:load_module"
    SCRIPT = "devtest.runner.worker.loading:load_script"
    OPERATORS = "devtest.runner.worker.loading:load_operators"
    IMPORTS = "devtest.runner.worker.loading:load_imports"
    PYTEST = "devtest.pytest_plugin.worker_session:load_with_pytest"


class TestFile(NamedTuple):
    """A file of tests, and how to load it."""

    path: str
    """The path as reports show it. For ``Loader.OPERATORS`` it is ``MODULE:OPS``."""
    names: tuple[str, ...]
    """The classes and tests that were asked for. If it is empty, all of them are run."""
    command: tuple[str, ...]
    """The command that runs it, as in ``RunConfig.command``."""
    loader: Loader = Loader.MODULE
    script_arguments: tuple[str, ...] = ()
    """For ``Loader.SCRIPT``: the module after ``python -m`` or else ``""``, then ``sys.argv``."""


def file_at(path: str, names: tuple[str, ...] = (), loader: Loader = Loader.MODULE) -> TestFile:
    """Return a file that ``devtest run`` runs."""
    return TestFile(path, names, ("devtest", "run", f"{path}::"), loader)


class PytestSelection(NamedTuple):
    """What pytest is to collect."""

    paths: tuple[str, ...]
    """Its positional arguments. Without any, its configuration decides."""
    names: Mapping[str, tuple[str, ...]]
    """The ``TestFile.names`` of the files that have any, by path."""
    only: Set[str] | None = None
    """If given, the only files to import, as for one shard."""
    crashed: Set[str] = frozenset()
    """The files whose import has ended a worker."""
    lists_files: bool = False
    """Whether to report the files as ``FilesFound``, and import none."""
    is_first: bool = True
    """Whether no other worker has collected yet. Only that worker may become a template."""


class SharedImports(NamedTuple):
    """What a template imports."""

    modules: tuple[str, ...]
    folders: tuple[str, ...]
    """What is in front of ``sys.path`` meanwhile."""
    variables: tuple[tuple[str, str], ...] = ()
    """The environment variables that are set meanwhile."""
    excluded: frozenset[str] = frozenset()
    """Modules that each fork must import itself. If one gets imported, the template is not used."""


class DeviceGroup(NamedTuple):
    """Device types that can share a process. Each file is loaded once for each group."""

    devices: tuple[str, ...]
    """The types from ``--device`` that belong to this group."""
    variables: dict[str, str]
    """What to add to its workers' environment."""
    runs_plain_tests: bool = True
    """Whether it runs the tests that have no device type. Exactly one group does."""
    name: str = ""
    """Its device types as messages show them. It is empty if the run has only one group."""


class WorkerFiles(NamedTuple):
    """The files through which a worker reports."""

    journal: Path
    pipe: Path
    """The named pipe that its stdout and stderr go to, if the system has such pipes."""
    output: Path
    """What it has printed since the last step ended, other than what is still in the pipe."""
    cut_count: Path
    """The number of bytes that were cut from the middle of ``output``, if any were."""
    crash_stack: Path
    """The stacks that it dumps when it crashes or is terminated."""
    sampled_stack: Path
    """A step's name and a stack sampled during it, for when SIGKILL prevents that dump."""
    last_call: Path
    """The latest call of an operator, as ``call_journal`` records it."""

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
    threads: int = 0
    """If not 0, the number of threads that torch uses, in place of the fork server's limit."""
    selection: PytestSelection | None = None
    """For ``Loader.PYTEST``."""
    imports: SharedImports | None = None
    """For ``Loader.IMPORTS``."""
    coverage: CoverageSettings = None


class NextBatch(NamedTuple):
    """Asks for a ``Batch``."""


class ReadyToFork(NamedTuple):
    """The worker has become a template. It exits when it is sent None."""


class ShowText(NamedTuple):
    """What a debugger has printed."""

    text: str


class ReadCommand(NamedTuple):
    """Asks for a line of the supervisor's standard input, for a debugger."""


class Batch(NamedTuple):
    """The tests that a worker is to run next."""

    file: str
    names: list[str]
    crashes: dict[str, list[CrashedCall]]
    """For those that have been started before, the calls in which their workers died."""
    is_final: bool = False
    """In a pytest project, whether no other test is waiting."""


class Phase(enum.StrEnum):
    """The kinds of step, such as an import, a fixture or a test. Reports show these values."""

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
    file: str = ""
    """The file that it belongs to, if the worker has several."""


class CollectionDone(NamedTuple):
    """The tests that the worker has found in a file."""

    file: str
    module: str
    classes: list[list[str]]
    """The names of the selected tests, class by class."""
    unmatched: dict[str, str]
    """An error message for each requested name that matched no test."""
    ops: set[str]
    """The names that ``--op`` could have matched."""
    numbering: dict[str, str]
    """The order of each test's numbered cases, as in ``TestsCollected.numbering``."""
    simulation: str = ""
    """What the worker simulates, for the results that the supervisor reports in its place."""

    @property
    def names(self) -> list[str]:
        return [name for names in self.classes for name in names]


class ModuleSkipped(NamedTuple):
    """The file raised ``SkipTest`` while it was imported."""

    file: str
    reason: str


class FilesFound(NamedTuple):
    """The files from which pytest would collect."""

    paths: list[str]


class ProjectLoaded(NamedTuple):
    """pytest has collected, and each of its files has been reported."""

    files: list[str]
    can_fork: bool
    """Whether the other workers are to be forks of this one."""
    obstacle: str
    """Why they cannot be, if that was wanted."""
    max_failures: int
    """pytest's ``--maxfail``, or 0."""
    coverage: CoverageSettings
    """How pytest-cov measures this process, which then writes the report at its exit."""
    imports: tuple[SharedImports, ...]
    """With ``devtest watch``, what to keep loaded: the installed modules, then the project's."""


class StopRequested(NamedTuple):
    """A test or a plugin has told pytest to end the run."""

    reason: str


class NeedsPytest(NamedTuple):
    """The file must be loaded again, by pytest in a new worker."""


class NeedsSerialRun(NamedTuple):
    """The test must run alone, and was not started."""

    name: str


class FileOpened(NamedTuple):
    """The tests have read this file of the user's, so ``devtest watch`` should watch it."""

    path: str


class WorkerFinished(NamedTuple):
    """The last entry of a worker that exits normally."""

    sample_counters: set[str]
    """The keys of ``sample_totals`` that it increased: "drawn", "unmet", both or neither."""
    lazy_imports: dict[str, bool]
    """For each of ``LAZY_IMPORTS`` that it started without, whether it has imported that."""
    unused_devices: list[str]
    """The types in ``--device`` that its file has no test for, and that it did not use."""


LoadResult = CollectionDone | ModuleSkipped | NeedsPytest | ProjectLoaded | FilesFound | BadOption
"""What a worker reports once it has loaded its file. A ``BadOption`` ends the whole run."""

JournalEntry = (
    Event
    | LoadResult
    | StepStarted
    | NeedsSerialRun
    | CrashedCall
    | FileOpened
    | StopRequested
    | WorkerFinished
)
"""A ``CrashedCall`` means that the running test has come to that call again, and been told."""
