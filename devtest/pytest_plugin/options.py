"""The plugin's flags.

Many projects define a ``--device`` or ``--seed`` of their own, and pytest refuses a second one. So
only ``--devtest-device`` is declared in advance, and ``--device`` once it has been typed and has
turned out to be nobody's.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import pytest

from devtest import settings
from devtest.errors import UsageError

_FLAGS = {
    "device": ("TYPES", "generate tests only for these device types"),
    "dtype": ("DTYPES", "only tests generated for these dtypes"),
    "op": ("NAMES", "only tests of these operators"),
    "sample": ("INDEX", "only tests of operators, each on this one sample"),
    "expectations": ("FILE", "a device's skips, expected failures and tolerances"),
    "seed": ("N", f"the seed that each test starts from (default {settings.SEED})"),
}
_LISTS = ("device", "dtype", "op")
_LENT = "_devtest_short_flags"


def declare(parser: "pytest.Parser") -> None:
    description = "devtest (each also without 'devtest-', unless your project has such an option)"
    group = parser.getgroup("devtest", description)
    for name, (metavar, text) in _FLAGS.items():
        group.addoption(f"--devtest-{name}", metavar=metavar, help=text, **_storage(name))


def lend_short_flags(config: "pytest.Config", parser: "pytest.Parser", args: list[str]) -> None:
    """Declare each short flag that was typed and that no plugin or ``conftest.py`` has."""
    if any(word.startswith(("@", *(f"--{name}" for name in _FLAGS))) for word in args):
        unknown = {word.partition("=")[0] for word in parser.parse_known_and_unknown_args(args)[1]}
        lent = [name for name in _FLAGS if f"--{name}" in unknown]
        for name in lent:
            parser.getgroup("devtest").addoption(f"--{name}", **_storage(name))
        setattr(config, _LENT, lent)


def check_short_flags(config: "pytest.Config") -> None:
    """Raise if a ``conftest.py`` that was found during collection has a flag that we took."""
    for name in getattr(config, _LENT, ()):
        if config.getoption(f"--{name}") is not _value(config, name):
            raise UsageError(
                f"--{name} is also an option of a conftest.py that pytest found too late. "
                f"Name that folder on the command line, or write --devtest-{name}."
            )


def flags_given(config: "pytest.Config") -> list[str]:
    return [f"--{name}" for name in _FLAGS if _value(config, name) is not None]


def names(config: "pytest.Config", name: str) -> list[str]:
    """Return the entries of a comma-separated flag, which may have been given many times."""
    lists = [settings.split_names(text) for text in _value(config, name) or ()]
    if not all(lists):
        raise UsageError(f"--{name} needs a comma-separated list of names.")
    return [entry for entries in lists for entry in entries]


def number(config: "pytest.Config", name: str) -> int | None:
    text = _value(config, name)
    return None if text is None else settings.parse_number(text, f"--{name}")


def apply(config: "pytest.Config") -> None:
    """Put the seed, the sample and the devices into effect until pytest ends."""
    undo = contextlib.ExitStack()
    config.add_cleanup(undo.close)
    with refusing():
        given: dict[str, Any] = {
            n: number(config, n) for n in ("seed", "sample") if _value(config, n) is not None
        }
        if path := _value(config, "expectations"):
            from devtest.expectations.table import table_at

            given["expectations"] = table_at(path).path
        if given:
            undo.enter_context(settings.using(settings.run_options()._replace(**given)))
        if devices := names(config, "device"):
            # Some device types exist only when this variable names them.
            environment = undo.enter_context(pytest.MonkeyPatch.context())
            environment.setenv(settings.PYTORCH_TESTING_DEVICE_ONLY_FOR_KEY, ",".join(devices))


@contextlib.contextmanager
def refusing() -> Iterator[None]:
    """Turn our ``UsageError`` into pytest's, which ends the run with one line and status 4."""
    try:
        yield
    except UsageError as error:
        raise pytest.UsageError(str(error)) from None


def _storage(name: str) -> dict[str, Any]:
    return {"dest": f"devtest_{name}", "action": "append" if name in _LISTS else "store"}


def _value(config: "pytest.Config", name: str) -> Any:
    return config.getoption(f"devtest_{name}")
