"""The plugin's command-line options.

Many projects define their own ``--device`` or ``--seed``, and pytest refuses a second option of the
same name. So only the long forms, such as ``--devtest-device``, are always declared. A short form
is declared only if it is on the command line and no plugin or ``conftest.py`` has claimed it.
"""

import ast
import contextlib
import itertools
import os.path
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

import pytest

from devtest._base import settings
from devtest.errors import UsageError

_FLAGS = {
    option.flag.removeprefix("--"): option
    for option in settings.OPTIONS
    if option.variable or option.field in ("devices", "dtypes", "ops")
}
WORKER_PLUGIN = "devtest-worker"
"""The name of the plugin with which a worker of ``devtest run`` controls pytest."""

_SIMULATE = settings.SIMULATE_OPTION.field
_SHORT_FLAGS_ATTRIBUTE = "_devtest_short_flags"


def add_options(parser: "pytest.Parser") -> None:
    description = "devtest (each also without 'devtest-', unless your project has such an option)"
    group = parser.getgroup("devtest", description)
    for name, option in _FLAGS.items():
        keywords = {"metavar": option.metavar, "help": option.help}
        group.addoption(f"--devtest-{name}", dest=f"devtest_{name}", action="append", **keywords)


def early_simulation(config: "pytest.Config", args: list[str]) -> tuple[str, str] | None:
    """Before the options are parsed, return what to simulate, and the flag or variable for it."""
    words, flags = _expand_argument_files(args), [f"--devtest-{_SIMULATE}"]
    short = settings.values_in_arguments(words, f"--{_SIMULATE}")
    # Any other value is either for an option of the project's, or is refused once that is known.
    is_for_cuda = short and short[-1].strip().casefold().startswith("cuda")
    if is_for_cuda and not _project_has_flag(config, _SIMULATE):
        flags.append(f"--{_SIMULATE}")
        # pytest has taken the value for a path, and would look for conftest.py files only there.
        paths = config.known_args_namespace.file_or_dir
        for flag, value in itertools.pairwise(words):
            if flag == flags[-1] and value in paths:
                paths.remove(value)
    if values := settings.values_in_arguments(words, *flags):
        return values[-1], f"--{_SIMULATE}"
    text = settings.env_text(settings.SIMULATE_KEY)
    return (text, settings.SIMULATE_KEY) if text else None


def _expand_argument_files(args: list[str]) -> list[str]:
    """Replace each ``@FILE`` by its lines, as pytest will."""
    words = []
    for word in args:
        is_file = word.startswith("@") and os.path.isfile(word[1:])
        words += Path(word[1:]).read_text(errors="replace").splitlines() if is_file else [word]
    return words


def enable_requested_devices(config: "pytest.Config", args: list[str]) -> None:
    """Prepare for the requested devices, before any ``conftest.py`` is imported.

    This enables sim or a plug-in, and adapts torch's framework if the tests go on to import it.
    """
    from_flags = settings.split_names(",".join(_early_values(config, args, "device")).casefold())
    requested = {*from_flags, *settings.devices_in_environment()} - {"cpu", "cuda"}
    installed = metadata.entry_points(group="devtest.devices").names if requested else ()
    has_plugin = not requested.isdisjoint({settings.SIM, *map(str.casefold, installed)})
    if has_plugin:
        if from_flags:  # A conftest.py may instantiate templates before `apply_options` runs.
            _export_devices(config, from_flags)
        from devtest.devices.registry import try_load_plugins

        try_load_plugins(sorted(requested))
    files = _early_values(config, args, "expectations")
    if from_flags or has_plugin or files or settings.env_text(settings.EXPECTATIONS_KEY):
        from devtest import torch_suites

        devices = from_flags or settings.names_in(settings.PYTORCH_TESTING_DEVICE_ONLY_FOR_KEY)
        _until_exit(config).enter_context(torch_suites.adapting(devices))


def _early_values(config: "pytest.Config", args: list[str], name: str) -> list[str]:
    """Return the values of one of devtest's options, before the options are parsed."""
    values = settings.values_in_arguments(args, f"--devtest-{name}")
    short = settings.values_in_arguments(args, f"--{name}")
    return values + short if short and not _project_has_flag(config, name) else values


def _until_exit(config: "pytest.Config") -> contextlib.ExitStack:
    """Return a stack that is closed when pytest ends."""
    cleanup = contextlib.ExitStack()
    config.add_cleanup(cleanup.close)
    return cleanup


def _project_has_flag(config: "pytest.Config", name: str) -> bool:
    """Return whether a plugin, or a ``conftest.py`` that is yet to load, has ``--NAME``."""
    if hasattr(config.known_args_namespace, name):
        return True
    start, paths = config.invocation_params.dir, config.known_args_namespace.file_or_dir
    named = [start, *(start / str(path).partition("::")[0] for path in paths)]
    named += [config.rootpath / path for path in config.getini("testpaths")]
    below = [each for path in named if os.path.isdir(path) for each in path.glob("test*")]
    folders = {folder for path in (*named, *below) for folder in (path, *path.parents)}
    return any(_declares_flag(folder / "conftest.py", f"--{name}") for folder in folders)


def _declares_flag(conftest: Path, wanted: str) -> bool:
    with contextlib.suppress(OSError, SyntaxError, ValueError):
        for node in ast.walk(ast.parse(conftest.read_bytes())):
            match node:
                case ast.Call(ast.Attribute(attr="addoption"), flags):
                    if wanted in (getattr(flag, "value", None) for flag in flags):
                        return True
    return False


def _export_devices(config: "pytest.Config", devices: Sequence[str]) -> None:
    """Name the devices in the environment, since some types are available only when named there."""
    environment = pytest.MonkeyPatch()
    config.add_cleanup(environment.undo)
    environment.setenv(settings.PYTORCH_TESTING_DEVICE_ONLY_FOR_KEY, ",".join(devices))


def add_short_flags(config: "pytest.Config", parser: "pytest.Parser", args: list[str]) -> None:
    """Declare each short flag on the command line that no plugin or ``conftest.py`` has."""
    if any(word.startswith(("@", *(f"--{name}" for name in _FLAGS))) for word in args):
        unknown = {word.partition("=")[0] for word in parser.parse_known_and_unknown_args(args)[1]}
        unclaimed = [name for name in _FLAGS if f"--{name}" in unknown]
        group = parser.getgroup("devtest")
        for name in unclaimed:
            group.addoption(f"--{name}", dest=f"devtest_{name}", action="append")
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
    """Return the short names of devtest's options on the command line, except --simulate."""
    given = (name for name in _FLAGS if _raw_value(config, name) is not None)
    return [f"--{name}" for name in given if name != _SIMULATE]


def simulations_given(config: "pytest.Config") -> list[str]:
    """Return the values of ``--simulate``. It also applies to tests that do not use devtest."""
    return _raw_value(config, _SIMULATE) or []


def get(config: "pytest.Config", name: str) -> Any:
    """Return the parsed value of a flag, or the default of its field in ``RunConfig``."""
    option, values = _FLAGS[name], _raw_value(config, name)
    return option.read(values) if values else option.default


def apply_options(config: "pytest.Config") -> None:
    """Put the seed, the sample, the expectations and the devices into effect until pytest ends."""
    given = {
        option.field: get(config, name)
        for name, option in _FLAGS.items()
        if option.variable and _raw_value(config, name)
    }
    if path := given.pop("expectations", None):
        from devtest.expectations.table import load_table

        given["expectations"] = load_table(path).path  # This also validates the file.
    if given:
        run_config = settings.run_config()._replace(**given)
        _until_exit(config).enter_context(settings.use_config(run_config))
    if devices := get(config, "device"):
        _export_devices(config, devices)


def _raw_value(config: "pytest.Config", name: str) -> Any:
    return config.getoption(f"devtest_{name}")
