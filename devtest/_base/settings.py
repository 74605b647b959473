"""What the environment and the command line ask of a run. No other module reads variables."""

import contextlib
import os
from collections.abc import Iterator
from typing import NamedTuple

from devtest.errors import UsageError

PYTORCH_TESTING_DEVICE_ONLY_FOR_KEY = "PYTORCH_TESTING_DEVICE_ONLY_FOR"
PYTORCH_TESTING_DEVICE_EXCEPT_FOR_KEY = "PYTORCH_TESTING_DEVICE_EXCEPT_FOR"
CUSTOM_DEVICES_KEY = "PYTORCH_TESTING_DEVICE_FOR_CUSTOM"
SLOW_KEY = "PYTORCH_TEST_WITH_SLOW"
SAMPLE_KEY = "PYTORCH_OPINFO_SAMPLE_INPUT_INDEX"
LEAK_CHECK_KEY = "PYTORCH_TEST_CUDA_MEM_LEAK_CHECK"
SEED_KEY = "DEVTEST_SEED"
EXPECTATIONS_KEY = "DEVTEST_EXPECTATIONS"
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

_ON = ("1", "true", "yes", "on")
_OFF = ("", "0", "false", "no", "off")


def text(variable: str) -> str:
    """Return a variable's value without surrounding space, or ``""`` if it is unset."""
    return os.environ.get(variable, "").strip()


def flag(variable: str) -> bool:
    """Say whether a variable is switched on. A value that is neither on nor off is an error."""
    value = text(variable)
    if value.casefold() not in _ON + _OFF:
        raise UsageError(f"{variable}={value} is neither on nor off. Set it to 1 or 0.")
    return value.casefold() in _ON


def split_names(names: str) -> list[str]:
    """Split a comma-separated list, dropping space and empty entries."""
    return [name.strip() for name in names.split(",") if name.strip()]


def devices_in_environment() -> list[str]:
    """Return the device types that the variables ask for, case-folded."""
    keys = (PYTORCH_TESTING_DEVICE_ONLY_FOR_KEY, CUSTOM_DEVICES_KEY)
    return [name for key in keys for name in split_names(text(key).casefold())]


def first_environment() -> dict[str, str]:
    """Return the variables with which this process started, whatever it has set since."""
    import psutil

    return dict(psutil.Process().environ())


def child_environment(**variables: str) -> dict[str, str]:
    """Return this process's environment with ``variables`` added."""
    return {**os.environ, **variables}


@contextlib.contextmanager
def exported(variables: dict[str, str]) -> Iterator[None]:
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
    """Read a seed or a sample's index. ``source`` names where the value came from."""
    if not (value.isdecimal() and int(value) < SEED_LIMIT):
        raise UsageError(f"{source} must be an integer from 0 to {SEED_LIMIT - 1}, not {value!r}.")
    return int(value)


class RunConfig(NamedTuple):
    """The settings that a flag of ``run_tests`` can override."""

    seed: int = SEED
    sample: int | None = None
    expectations: str | None = None
    """The path of the run's expectations file."""
    command: tuple[str, ...] = ()
    """If devtest drives the run, the words that run the file. A test's name extends the last."""
    module: str = "__main__"
    """The module that ``command`` finds tests in."""
    timeout: float | None = None
    """The seconds after which a supervisor kills the worker in which a test is still running."""


_in_use: RunConfig | None = None


def run_config() -> RunConfig:
    """Return the options of the run in progress, or else those of the environment."""
    if _in_use is not None:
        return _in_use
    seed, sample = text(SEED_KEY), text(SAMPLE_KEY)
    return RunConfig(
        seed=parse_number(seed, SEED_KEY) if seed else SEED,
        sample=parse_number(sample, SAMPLE_KEY) if sample else None,
        expectations=text(EXPECTATIONS_KEY) or None,
    )


@contextlib.contextmanager
def using(options: RunConfig) -> Iterator[None]:
    """Make ``options`` those of the run in progress."""
    global _in_use
    previous, _in_use = _in_use, options
    try:
        yield
    finally:
        _in_use = previous
