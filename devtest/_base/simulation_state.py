"""Whether this process and its descendants simulate CUDA, and enabling that when torch is imported.

Every way of asking for simulated CUDA ends in ``export``, which sets two variables.
``DEVTEST_SIMULATE`` makes ``import devtest`` call ``enable_with_torch``. ``PYTHONPATH`` gets the
folder ``python_startup``, which makes any Python process import devtest right after torch.
"""

import os
import pkgutil
import sys
from collections.abc import Callable
from os import _exit  # Bound here, since a runner intercepts it.
from typing import NoReturn

from devtest._base import PACKAGE_FOLDER, settings
from devtest._base.events import EXIT_BAD_USAGE
from devtest._base.import_hooks import after_import
from devtest._base.simulation import Simulation, parse_simulation
from devtest._compat import cpython
from devtest.errors import UsageError

_STARTUP_FOLDER = os.path.join(PACKAGE_FOLDER, "_base", "python_startup")
_ENABLE_SIM = "devtest.sim.activation:enable_sim"
# The simulator imports modules of these packages. If one of those modules were the first to import
# torch, it would be incomplete when the simulator needs it. So importing its package enables it.
_PACKAGES = ("compare", "core", "devices", "numerics", "sim", "tensors")

_enabled = ""
_has_hooks = _is_enabling = False


def print_to_stderr(message: str) -> None:
    if sys.__stderr__:
        print(f"devtest: {message}", file=sys.__stderr__, flush=True)


_report_error: Callable[[str], object] = print_to_stderr


def enabled() -> str:
    """Return what this process simulates, as ``--simulate`` takes it, or ``""``."""
    return _enabled


def export(simulation: Simulation | str, *, announce: bool = False) -> None:
    """Make the Python processes that start from now on simulate CUDA.

    Args:
        simulation: What to simulate.
        announce: Whether the process that enables it says so on stderr, as no report will.
    """
    os.environ[settings.SIMULATE_KEY] = str(simulation)
    if not is_exported():
        entries = _STARTUP_FOLDER, os.environ.get("PYTHONPATH")
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, entries))
    if announce:
        os.environ[settings.ANNOUNCE_SIMULATION_KEY] = "1"
    else:
        os.environ.pop(settings.ANNOUNCE_SIMULATION_KEY, None)


def is_exported() -> bool:
    """Return whether this process, or one that started it, has called ``export``."""
    return os.environ.get("PYTHONPATH", "").split(os.pathsep)[0] == _STARTUP_FOLDER


def cancel() -> None:
    """Ignore ``DEVTEST_SIMULATE``. Call this before torch is imported."""
    os.environ.pop(settings.SIMULATE_KEY, None)


def enable_with_torch(report_error: Callable[[str], object] = print_to_stderr) -> None:
    """Call ``enable_or_exit`` as soon as torch has been imported, which may be now.

    Args:
        report_error: Shows the reason if the simulator cannot start.
    """
    global _has_hooks, _report_error
    _report_error = report_error
    if "torch" in sys.modules:
        enable_or_exit()
    elif not _has_hooks:
        _has_hooks = True
        for name in ("torch", *(f"devtest.{package}" for package in _PACKAGES)):
            after_import(name, lambda module: enable_or_exit())


def enable_or_exit() -> None:
    """Call ``enable``. If it fails, call ``exit_with_error``."""
    try:
        enable()
    except UsageError as error:
        # A fork server's children call `enable` again, and report the error to their parent.
        if not settings.env_text(settings.SERVER_FOLDER_KEY):
            exit_with_error(error)


def exit_with_error(error: UsageError) -> NoReturn:
    """Say why the simulator cannot start, and end the process with status 2.

    An exception would not do: a test loader would catch it, and report it for each file.
    """
    _report_error(f"error: {error}")
    cpython.run_exit_handlers(join_threads=False)
    if sys.stdout:
        sys.stdout.flush()
    _exit(EXIT_BAD_USAGE)


def enable() -> None:
    """Enable what ``DEVTEST_SIMULATE`` asks for, if anything, or raise ``UsageError``."""
    global _is_enabling
    text = settings.env_text(settings.SIMULATE_KEY)
    if _is_enabling or text in ("", _enabled):
        return
    simulation = parse_simulation(text, settings.SIMULATE_KEY)
    require_no_sim_device(settings.devices_in_environment())
    _is_enabling = True  # The simulator's own imports call the hooks.
    try:
        pkgutil.resolve_name(_ENABLE_SIM)(str(simulation))
    finally:
        _is_enabling = False


def require_no_sim_device(devices: list[str]) -> None:
    """Raise if a run on simulated CUDA also asks for the sim device."""
    if settings.SIM in devices:
        raise UsageError(
            "Simulated CUDA cannot start: the run also asks for the device sim, and a process has "
            "room for one simulation. Use either --simulate cuda or --device sim."
        )


def record_enabled(simulation: Simulation) -> None:
    """Record that the simulator has started, and pass it on to this process's children."""
    global _enabled
    _enabled = str(simulation)
    if settings.env_text(settings.ANNOUNCE_SIMULATION_KEY) or main_module_name() == "unittest":
        print_to_stderr(simulation.summary())
    export(simulation)


def main_module_name() -> str:
    """Return the name after ``python -m``, or ``""`` if the program is a script."""
    spec = getattr(sys.modules["__main__"], "__spec__", None)
    return str(getattr(spec, "name", "")).removesuffix(".__main__")
