"""The environment variables that devtest reads, and the configuration of a run.

To add an option, add a field to ``RunConfig`` and a row to one of the tables below it. That row
adds the option to the command line and passes it to workers. If it has a ``variable``, the pytest
plugin and the rerun commands get it too.

``import devtest`` loads this module, so it must stay cheap to import.
"""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from devtest._base.simulation import Simulation, parse_simulation
from devtest.errors import UsageError

PYTORCH_TESTING_DEVICE_ONLY_FOR_KEY = "PYTORCH_TESTING_DEVICE_ONLY_FOR"
PYTORCH_TESTING_DEVICE_EXCEPT_FOR_KEY = "PYTORCH_TESTING_DEVICE_EXCEPT_FOR"
CUSTOM_DEVICES_KEY = "PYTORCH_TESTING_DEVICE_FOR_CUSTOM"
SLOW_KEY = "PYTORCH_TEST_WITH_SLOW"
SAMPLE_KEY = "PYTORCH_OPINFO_SAMPLE_INPUT_INDEX"
LEAK_CHECK_KEY = "PYTORCH_TEST_CUDA_MEM_LEAK_CHECK"
CUDA_VISIBLE_KEY = "CUDA_VISIBLE_DEVICES"
HIP_VISIBLE_KEY = "HIP_VISIBLE_DEVICES"
SEED_KEY = "DEVTEST_SEED"
EXPECTATIONS_KEY = "DEVTEST_EXPECTATIONS"
SIMULATE_KEY = "DEVTEST_SIMULATE"
ANNOUNCE_SIMULATION_KEY = "DEVTEST_ANNOUNCE_SIMULATION"
TRITON_SANITIZER_KEY = "DEVTEST_TRITON_SANITIZER"
SERVER_FOLDER_KEY = "DEVTEST_SERVER_FOLDER"
SERVER_PRELOAD_KEY = "DEVTEST_SERVER_PRELOAD"
CACHE_KEY = "DEVTEST_CACHE_DIR"
DUMP_KEY = "DEVTEST_DUMP_DIR"
DUMP_ONLY_KEY = "DEVTEST_DUMP_ONLY"
DUMP_IGNORE_KEY = "DEVTEST_DUMP_IGNORE"

SIM = "sim"
"""The device type that exists only when it is asked for, and shares no process with a GPU."""

SEED = 1234
SEED_LIMIT = 2**32  # NumPy takes nothing larger.

DEFAULT_TIMEOUT = 900.0
MAX_SHARDS = 10_000
AUTO_JOBS = -1
"""The value of ``RunConfig.jobs`` for ``-j auto``."""

_ON = ("1", "true", "yes", "on")
_OFF = ("", "0", "false", "no", "off")


def env_text(variable: str) -> str:
    """Return a variable's value without surrounding space, or ``""`` if it is unset."""
    return os.environ.get(variable, "").strip()


def env_flag(variable: str) -> bool:
    """Return whether a variable is switched on. A value that is neither on nor off is an error."""
    value = env_text(variable)
    if value.casefold() not in _ON + _OFF:
        raise UsageError(f"{variable}={value} is neither on nor off. Set it to 1 or 0.")
    return value.casefold() in _ON


def triton_sanitizer_mode() -> str:
    """Return what the Triton sanitizer does with a finding: ``error``, ``warn`` or ``off``."""
    value = env_text(TRITON_SANITIZER_KEY).casefold()
    if value in ("", "error", *_ON):
        return "error"
    if value != "warn" and value not in _OFF:
        raise UsageError(f"{TRITON_SANITIZER_KEY} is {value!r}. Set it to error, warn or off.")
    return "warn" if value == "warn" else "off"


def split_names(names: str) -> list[str]:
    """Split a comma-separated list, dropping space and empty entries."""
    return [name.strip() for name in names.split(",") if name.strip()]


def names_in(variable: str) -> list[str]:
    """Return the comma-separated names in a variable, case-folded."""
    return split_names(env_text(variable).casefold())


def devices_in_environment() -> list[str]:
    """Return the device types that the variables ask for, case-folded."""
    return names_in(PYTORCH_TESTING_DEVICE_ONLY_FOR_KEY) + names_in(CUSTOM_DEVICES_KEY)


def values_in_arguments(words: Sequence[str], *flags: str) -> list[str]:
    """Return the values of an option on a command line that has not been parsed yet.

    Some devices must be enabled before the user's code is imported, and so before any parser runs.
    """
    values = []
    for word, following in zip(words, [*words[1:], ""], strict=False):
        name, sign, value = word.partition("=")
        if name in flags:
            values.append(value if sign else following)
    return values


def devices_in_arguments(words: Sequence[str], option: str = "--device") -> list[str]:
    """Return the device types on a command line that has not been parsed yet, case-folded."""
    return split_names(",".join(values_in_arguments(words, option)).casefold())


def initial_environment() -> dict[str, str]:
    """Return the variables that this process started with, ignoring later changes."""
    import psutil

    return dict(psutil.Process().environ())


def child_environment(**variables: str) -> dict[str, str]:
    """Return this process's environment with ``variables`` added."""
    return {**os.environ, **variables}


@contextlib.contextmanager
def with_env(variables: dict[str, str]) -> Iterator[None]:
    """Set variables for the length of a block."""
    previous = {key: os.environ.get(key) for key in variables}
    os.environ.update(variables)
    try:
        yield
    finally:
        for key, value in previous.items():
            if value is None:
                os.environ.pop(key, None)
            else:
                os.environ[key] = value


def parse_number(value: str, source: str) -> int:
    """Parse a seed or an index. ``source`` is the flag or variable that gave the value."""
    if not (value.isdecimal() and int(value) < SEED_LIMIT):
        raise UsageError(f"{source} must be an integer from 0 to {SEED_LIMIT - 1}, not {value!r}.")
    return int(value)


def _as_list(value: str, source: str) -> list[str]:
    return [value]


def _parse_names(value: str, source: str) -> list[str]:
    if names := split_names(value):
        return names
    raise UsageError(f"{source} needs a comma-separated list of names.")


def _parse_devices(value: str, source: str) -> list[str]:
    return _parse_names(value.casefold(), source)


def _parse_jobs(value: str, source: str) -> int:
    if value == "auto":
        return AUTO_JOBS
    if value.isdecimal() and int(value):
        return int(value)
    raise UsageError(f"{source} must be auto or a number from 1, not {value!r}.")


def _parse_shard(value: str, source: str) -> tuple[int, int]:
    index, _, count = (part.strip() for part in value.partition("/"))
    if index.isdecimal() and count.isdecimal() and 1 <= int(index) <= int(count) <= MAX_SHARDS:
        return int(index), int(count)
    raise UsageError(
        f"{source} must be I/N, with I from 1 to N and N at most {MAX_SHARDS}, not {value!r}."
    )


def _parse_seconds(value: str, source: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 <= float(value) < float("inf"):
            return float(value)
    raise UsageError(f"{source} must be a number of seconds, not {value!r}.")


def _parse_runner(value: str, source: str) -> str:
    if (name := value.strip().casefold()) in ("auto", "pytest", "unittest"):
        return name
    raise UsageError(f"{source} must be auto, pytest or unittest, not {value!r}.")


class RunConfig(NamedTuple):
    """Everything that was asked of a run. ``OPTIONS`` has the flag and the help of each field.

    The supervisor, its workers and their ranks all hold the same value, and a test gets it from
    ``run_config``. Names of devices, dtypes and operators are unchecked here, since only a process
    that has imported torch can check them.
    """

    keywords: tuple[str, ...] = ()
    devices: tuple[str, ...] = ()
    simulate: Simulation | None = None
    dtypes: tuple[str, ...] = ()
    ops: tuple[str, ...] = ()
    sample: int | None = None
    seed: int = SEED
    expectations: str | None = None
    suite: str | None = None
    nightly: bool = False
    shard: tuple[int, int] | None = None
    timings: str | None = None
    runner: str = "auto"
    markers: str | None = None
    ignored: tuple[str, ...] = ()
    deselected: tuple[str, ...] = ()
    jobs: int = 0
    """The number of workers, or ``AUTO_JOBS``. It is 0 if ``-j`` was not given."""
    timeout: float | None = None
    last_failed: bool = False
    update_expectations: bool = False
    failfast: bool = False
    catch: bool = False
    show_locals: bool = False
    debugs: bool = False
    verbosity: int = 1
    buffer: bool = False
    durations: int | None = None
    events: str | None = None
    junit: str | None = None
    html: str | None = None
    baseline: tuple[str, ...] = ()

    # These have no flag of their own.
    pytest_arguments: tuple[str, ...] = ()
    """The words after ``--``."""
    only_op_tests: bool = False
    """Whether to leave out tests without an operator. ``--sample`` sets this, but its environment
    variable does not."""
    searches_folders: bool = False
    """Whether the test files were found by searching a folder."""
    lists_only: bool = False
    """Whether tests are described and not run, for ``devtest list``."""
    watches: bool = False
    """Whether this is one of the runs of ``devtest watch``."""
    command: tuple[str, ...] = ()
    """The command that runs the current file, if devtest runs it. A test's name is appended to
    the last word."""
    module: str = "__main__"
    """The module in which ``command`` finds the tests."""
    shared_folder: str | None = None
    """A temporary folder through which the workers of this run share data, if there are any."""

    @property
    def filters_tests(self) -> bool:
        """Whether some tests of the selected devices are left out."""
        by_pytest = self.markers or self.ignored or self.deselected or self.pytest_arguments
        return bool(self.keywords or self.dtypes or self.ops or self.only_op_tests or by_pytest)

    @property
    def simulation(self) -> str:
        """``simulate`` as text, as events have it. It is empty if CUDA is not simulated."""
        return str(self.simulate or "")

    @property
    def requested_devices(self) -> list[str]:
        """The device types that ``--device`` names, or else those that torch's variable names."""
        return list(self.devices) or names_in(PYTORCH_TESTING_DEVICE_ONLY_FOR_KEY)


class Option(NamedTuple):
    """A command-line option, which sets one field of ``RunConfig``.

    If the field's default is ``()``, the option may be repeated, and ``parse`` returns a list.
    """

    field: str
    flags: str
    """Its spellings, separated by spaces."""
    help: str
    metavar: str = ""
    """The name of its value. Without one, the option is a switch that stores ``const``."""
    parse: Callable[[str, str], Any] = lambda value, source: value
    """Converts a value or raises ``UsageError``, given the flag or variable that it came from."""
    const: object = True
    variable: str = ""
    """For a value that affects what a test does, the environment variable that also sets it.
    Such an option is offered under pytest too, and appears in rerun commands."""
    needs_workers: bool = False
    """Whether it makes ``python test_foo.py`` start workers."""
    pytest_flag: str = ""
    """The flag with which it is passed on in a pytest project."""

    @property
    def flag(self) -> str:
        return self.flags.split()[0]

    @property
    def default(self) -> Any:
        return getattr(RunConfig(), self.field)

    def read(self, values: Sequence[str]) -> Any:
        """Parse the values of all its occurrences on a command line into the field's value."""
        parsed = [self.parse(value, self.flag) for value in values]
        if self.default == ():
            return tuple(item for items in parsed for item in items)
        return parsed[-1]


SIMULATE_OPTION = Option(
    "simulate",
    "--simulate",
    "run on simulated GPUs: cuda, or cuda:gpus=4,capability=9.0,memory=80GB",
    "cuda[:SETTINGS]",
    parse_simulation,
    variable=SIMULATE_KEY,
)
SELECTION_OPTIONS = (
    Option(
        "keywords",
        "-k --keywords",
        "substrings or globs of names, with and, or, not",
        "EXPR",
        _as_list,
    ),
    Option("devices", "--device", "only these devices, comma-separated", "TYPES", _parse_devices),
    SIMULATE_OPTION,
    Option("dtypes", "--dtype", "only these dtypes, comma-separated", "DTYPES", _parse_names),
    Option("ops", "--op", "only these operators, comma-separated", "NAMES", _parse_names),
    Option(
        "sample",
        "--sample",
        "only tests of operators, each on this one sample",
        "INDEX",
        parse_number,
        variable=SAMPLE_KEY,
    ),
    Option(
        "seed",
        "--seed",
        f"the seed that each test starts from (default {SEED})",
        "N",
        parse_number,
        variable=SEED_KEY,
    ),
    Option(
        "expectations",
        "--expectations",
        "a device's skips, expected failures and tolerances",
        "FILE",
        variable=EXPECTATIONS_KEY,
    ),
    Option("suite", "--suite", "only the files of this suite", "NAME", needs_workers=True),
    Option("nightly", "--nightly", "also the suite's nightly files", needs_workers=True),
    Option("shard", "--shard", "only part I of N, counting from 1", "I/N", _parse_shard),
    Option("timings", "--timings", "timings or events, to balance shards and workers", "FILE"),
)
PROJECT_OPTIONS = (
    Option(
        "runner", "--runner", "the rules to follow: auto, pytest, unittest", "NAME", _parse_runner
    ),
    Option("markers", "-m --markers", "only tests with these marks", "EXPR", pytest_flag="-m"),
    Option("ignored", "--ignore", "leave out a path", "PATH", _as_list, pytest_flag="--ignore"),
    Option(
        "deselected",
        "--deselect",
        "leave out the tests whose FILE::NAME starts with this",
        "NAME",
        _as_list,
        pytest_flag="--deselect",
    ),
)
WORKER_OPTIONS = (
    Option("jobs", "-j --jobs", "use N workers, or auto", "N", _parse_jobs, needs_workers=True),
    Option(
        "timeout",
        "--timeout",
        f"kill a test that takes longer (default {DEFAULT_TIMEOUT:g}; 0 for no limit)",
        "SECONDS",
        _parse_seconds,
        needs_workers=True,
    ),
)
EXECUTION_OPTIONS = (
    Option("last_failed", "--last-failed --lf", "only tests that last failed", needs_workers=True),
    Option("update_expectations", "--update-expectations", "edit --expectations to match this run"),
    Option("failfast", "-f -x --failfast", "stop at the first failure"),
    Option("catch", "-c --catch", "on Ctrl-C, finish the current test and print the summary"),
    Option("show_locals", "--locals", "show local variables in tracebacks", pytest_flag="-l"),
    Option("debugs", "--pdb", "start pdb where a test fails", pytest_flag="--pdb"),
)
REPORT_OPTIONS = (
    Option("verbosity", "-v --verbose", "print a line for each test", const=2),
    Option("verbosity", "-q --quiet", "print only failures and the summary", const=0),
    Option("buffer", "-b --buffer", "show a test's output only if it fails"),
    Option("durations", "--durations", "list the N slowest tests, or all for 0", "N", parse_number),
    Option("events", "--events", "write every event, as JSON Lines", "FILE"),
    Option("junit", "--junit", "write JUnit XML", "FILE"),
    Option("html", "--html", "write a self-contained HTML page", "FILE"),
    Option("baseline", "--baseline", "an earlier run, for --html to compare", "EVENTS", _as_list),
)
OPTIONS = (
    *SELECTION_OPTIONS,
    *PROJECT_OPTIONS,
    *WORKER_OPTIONS,
    *EXECUTION_OPTIONS,
    *REPORT_OPTIONS,
)
ENVIRONMENT_OPTIONS = tuple(option for option in OPTIONS if option.variable)

_current: RunConfig | None = None


def run_config() -> RunConfig:
    """Return the configuration of the run in progress, or else the one that the variables give."""
    if _current is not None:
        return _current
    return _config_from_variables(*[env_text(option.variable) for option in ENVIRONMENT_OPTIONS])


def cache_folder() -> str:
    """Return the folder for what devtest keeps between runs. It may not exist yet."""
    return os.path.abspath(env_text(CACHE_KEY) or ".devtest_cache")


@functools.cache  # Under pytest and unittest, each test asks for it several times.
def _config_from_variables(*values: str) -> RunConfig:
    pairs = zip(ENVIRONMENT_OPTIONS, values, strict=True)
    return RunConfig(**{o.field: o.parse(value, o.variable) for o, value in pairs if value})


@contextlib.contextmanager
def use_config(config: RunConfig) -> Iterator[None]:
    """Make ``config`` the configuration of the run in progress, for the length of a block."""
    global _current
    previous, _current = _current, config
    try:
        yield
    finally:
        _current = previous
