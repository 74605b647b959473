"""The plugin's command-line options.

Many projects define their own ``--device`` or ``--seed``, and pytest refuses a second option of the
same name. So only the long forms, such as ``--devtest-device``, are always declared. A short form
is declared only if it is on the command line and no plugin or ``conftest.py`` has claimed it.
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
_LIST_FLAGS = ("device", "dtype", "op")
WORKER_PLUGIN = "devtest-worker"
"""The name of the plugin with which a worker of ``devtest run`` controls pytest."""

_SHORT_FLAGS_ATTRIBUTE = "_devtest_short_flags"


def add_options(parser: "pytest.Parser") -> None:
    description = "devtest (each also without 'devtest-', unless your project has such an option)"
    group = parser.getgroup("devtest", description)
    for name, (metavar, text) in _FLAGS.items():
        group.addoption(f"--devtest-{name}", metavar=metavar, help=text, **_argparse_keywords(name))


def enable_requested_devices(config: "pytest.Config", args: list[str]) -> None:
    """Enable sim or a plug-in device if it is requested, before any ``conftest.py`` is imported."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    for flag in ("--device", "--devtest-device"):
        parser.add_argument(flag, action="append", default=[], nargs="?", const="")
    parsed = parser.parse_known_args(args)[0]
    from_flags = settings.split_names(",".join(parsed.devtest_device))
    if parsed.device and not _project_has_device_flag(config):
        from_flags += settings.split_names(",".join(parsed.device))
    requested = {*map(str.casefold, from_flags), *settings.devices_in_environment()} - {
        "cpu",
        "cuda",
    }
    installed = metadata.entry_points(group="devtest.devices").names if requested else ()
    if not requested.isdisjoint({settings.SIM, *map(str.casefold, installed)}):
        from devtest.devices.selection import switch_on

        if from_flags:  # A conftest.py may instantiate templates before `apply_options` runs.
            _export_devices(config, from_flags)
        switch_on(sorted(requested))


def _project_has_device_flag(config: "pytest.Config") -> bool:
    """Return whether a plugin, or a ``conftest.py`` that is yet to load, has ``--device``."""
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
    """Name the devices in the environment, since some types are available only when named there."""
    environment = pytest.MonkeyPatch()
    config.add_cleanup(environment.undo)
    environment.setenv(settings.PYTORCH_TESTING_DEVICE_ONLY_FOR_KEY, ",".join(devices))


def add_short_flags(config: "pytest.Config", parser: "pytest.Parser", args: list[str]) -> None:
    """Declare each short flag on the command line that no plugin or ``conftest.py`` has."""
    if any(word.startswith(("@", *(f"--{name}" for name in _FLAGS))) for word in args):
        unknown = {word.partition("=")[0] for word in parser.parse_known_and_unknown_args(args)[1]}
        unclaimed = [name for name in _FLAGS if f"--{name}" in unknown]
        for name in unclaimed:
            parser.getgroup("devtest").addoption(f"--{name}", **_argparse_keywords(name))
        setattr(config, _SHORT_FLAGS_ATTRIBUTE, unclaimed)


def check_short_flags(config: "pytest.Config") -> None:
    """Raise if a ``conftest.py`` found during collection defines one of the added short flags."""
    for name in getattr(config, _SHORT_FLAGS_ATTRIBUTE, ()):
        if config.getoption(f"--{name}") is not _raw_value(config, name):
            raise UsageError(
                f"--{name} is also an option of a conftest.py that pytest found too late. "
                f"Name that folder on the command line, or write --devtest-{name}."
            )


def flags_given(config: "pytest.Config") -> list[str]:
    """Return the short names of devtest's options that are on the command line."""
    return [f"--{name}" for name in _FLAGS if _raw_value(config, name) is not None]


def get_list(config: "pytest.Config", name: str) -> list[str]:
    """Return the entries of a comma-separated flag, which may have been given many times."""
    lists = [settings.split_names(text) for text in _raw_value(config, name) or ()]
    if not all(lists):
        raise UsageError(f"--{name} needs a comma-separated list of names.")
    return [entry for entries in lists for entry in entries]


def get_number(config: "pytest.Config", name: str) -> int | None:
    text = _raw_value(config, name)
    return None if text is None else settings.parse_number(text, f"--{name}")


def apply_options(config: "pytest.Config") -> None:
    """Put the seed, the sample, the expectations and the devices into effect until pytest ends."""
    cleanup = contextlib.ExitStack()
    config.add_cleanup(cleanup.close)
    with convert_usage_errors():
        given: dict[str, Any] = {
            n: get_number(config, n)
            for n in ("seed", "sample")
            if _raw_value(config, n) is not None
        }
        if path := _raw_value(config, "expectations"):
            from devtest.expectations.table import load_table

            given["expectations"] = load_table(path).path
        if given:
            cleanup.enter_context(settings.using(settings.run_config()._replace(**given)))
        if devices := get_list(config, "device"):
            _export_devices(config, devices)


@contextlib.contextmanager
def convert_usage_errors() -> Iterator[None]:
    """Turn devtest's ``UsageError`` into pytest's, which ends the run with status 4."""
    try:
        yield
    except UsageError as error:
        raise pytest.UsageError(str(error)) from None


def _argparse_keywords(name: str) -> dict[str, Any]:
    return {"dest": f"devtest_{name}", "action": "append" if name in _LIST_FLAGS else "store"}


def _raw_value(config: "pytest.Config", name: str) -> Any:
    return config.getoption(f"devtest_{name}")
