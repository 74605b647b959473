"""The plugin's flags.

Many projects define a ``--device`` or ``--seed`` of their own, and pytest refuses a second one. So
only ``--devtest-device`` is declared in advance, and ``--device`` once it has been typed and has
turned out to be nobody's.
"""

import argparse
import ast
import contextlib
import os.path
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path
from typing import Any

import pytest

from devtest._base import settings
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
DRIVER = "devtest-driver"
"""The name of the plugin by which a worker of ``devtest run`` drives pytest."""

_LENT = "_devtest_short_flags"


def declare(parser: "pytest.Parser") -> None:
    description = "devtest (each also without 'devtest-', unless your project has such an option)"
    group = parser.getgroup("devtest", description)
    for name, (metavar, text) in _FLAGS.items():
        group.addoption(f"--devtest-{name}", metavar=metavar, help=text, **_storage(name))


def switch_devices_on(config: "pytest.Config", args: list[str]) -> None:
    """Switch on the devices that are asked for, before any ``conftest.py`` is imported."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    for flag in ("--device", "--devtest-device"):
        parser.add_argument(flag, action="append", default=[], nargs="?", const="")
    typed = parser.parse_known_args(args)[0]
    flagged = settings.split_names(",".join(typed.devtest_device))
    if typed.device and not _project_has_device_flag(config):
        flagged += settings.split_names(",".join(typed.device))
    asked = {*map(str.casefold, flagged), *settings.devices_in_environment()} - {"cpu", "cuda"}
    installed = metadata.entry_points(group="devtest.devices").names if asked else ()
    if not asked.isdisjoint({settings.SIM, *map(str.casefold, installed)}):
        from devtest.devices.selection import switch_on

        if flagged:  # As `apply` will, since a conftest.py may instantiate templates.
            _export_devices(config, flagged)
        switch_on(sorted(asked))


def _project_has_device_flag(config: "pytest.Config") -> bool:
    """Say whether a plugin, or a ``conftest.py`` that pytest is about to load, has ``--device``."""
    if hasattr(config.known_args_namespace, "device"):
        return True
    start, paths = config.invocation_params.dir, config.known_args_namespace.file_or_dir
    named = [start, *(start / str(path).partition("::")[0] for path in paths)]
    named += [config.rootpath / path for path in config.getini("testpaths")]
    below = [each for path in named if os.path.isdir(path) for each in path.glob("test*")]
    folders = {folder for path in (*named, *below) for folder in (path, *path.parents)}
    return any(_declares_device_flag(folder / "conftest.py") for folder in folders)


def _declares_device_flag(conftest: Path) -> bool:
    with contextlib.suppress(OSError, SyntaxError, ValueError):
        for node in ast.walk(ast.parse(conftest.read_bytes())):
            match node:
                case ast.Call(ast.Attribute(attr="addoption"), flags):
                    if "--device" in (getattr(flag, "value", None) for flag in flags):
                        return True
    return False


def _export_devices(config: "pytest.Config", devices: list[str]) -> None:
    """Some device types exist only when this variable names them."""
    environment = pytest.MonkeyPatch()
    config.add_cleanup(environment.undo)
    environment.setenv(settings.PYTORCH_TESTING_DEVICE_ONLY_FOR_KEY, ",".join(devices))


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


def unchecked_names(config: "pytest.Config", name: str) -> list[str]:
    """Like ``names``, but leave it to ``names`` to refuse an empty list."""
    return [entry for text in _value(config, name) or () for entry in settings.split_names(text)]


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
            from devtest.expectations.table import load_table

            given["expectations"] = load_table(path).path
        if given:
            undo.enter_context(settings.using(settings.run_config()._replace(**given)))
        if devices := names(config, "device"):
            _export_devices(config, devices)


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
