"""Set-up that must happen before a test script's own code runs, and so before ``run_tests``.

Reports: a script that fails on import must not leave the passing reports of an earlier run.

Devices: by the time that ``run_tests`` reads ``--device sim``, the file and its imports have
already asked torch which devices there are. So sim is enabled as devtest is imported if that is
early enough, and otherwise the script is started again. The new process has the same command line,
so a debugger or a coverage tool that started the file starts it again. The same goes for simulated
CUDA, for which ``python -m unittest`` and pytest are started again too.

``devtest/__init__.py`` imports this module if a report, sim or simulated CUDA is asked for. That
includes the supervisor, so torch is imported only inside the functions.
"""

import ast
import atexit
import contextlib
import getopt
import itertools
import os
import runpy
import subprocess
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from types import FrameType
from typing import NoReturn

from devtest._base import PACKAGE_FOLDER, processes, settings, simulation_state
from devtest._base.settings import RunConfig
from devtest._base.simulation import Simulation, parse_simulation
from devtest._compat import cpython
from devtest.errors import UsageError
from devtest.runner import exit_guard

_SAFE_PACKAGES = {*sys.stdlib_module_names, "torch", "numpy", "devtest", "lazy_loader"}
"""The packages that do not ask which devices there are while they are imported."""

_has_started_sim = False
_started_simulation_late = False


def invalidate_reports_at_exit() -> None:
    """If the script exits before ``run_tests``, invalidate the report files of an earlier run."""
    if script := getattr(sys.modules["__main__"], "__file__", None):
        atexit.register(_invalidate_reports, os.path.abspath(script), sys.argv[1:], os.getcwd())


def cancel_invalidation() -> None:
    atexit.unregister(_invalidate_reports)


def writes_reports() -> bool:
    """Return whether this process writes the reports. Under torchrun only rank 0 does."""
    from devtest.distributed import torchrun

    place = torchrun.placement()
    return place is None or place.rank == 0


def _invalidate_reports(script: str, words: Sequence[str], folder: str) -> None:
    import multiprocessing

    from devtest.report.files import RUN_REPORTS, invalidate_reports

    if multiprocessing.parent_process() or not writes_reports():
        return
    with contextlib.suppress(OSError, ValueError), contextlib.chdir(folder):
        # Another kind of program may have options of the same names, for files that it reads.
        if _calls_run_tests(script):
            invalidate_reports(words, RUN_REPORTS)


def start_simulation(flag_values: Sequence[str]) -> None:
    """As devtest is imported, act on ``DEVTEST_SIMULATE`` and on a test script's ``--simulate``."""
    global _started_simulation_late
    is_test_script, text = _main_is_test_script(), settings.env_text(settings.SIMULATE_KEY)
    if is_test_script and flag_values:
        try:
            text = str(parse_simulation(flag_values[-1], settings.SIMULATE_OPTION.flag))
        except UsageError as error:
            simulation_state.exit_with_error(error)
    if not text:
        return
    has_reports = (
        is_test_script or main_is_pytest() or settings.env_text(settings.SERVER_FOLDER_KEY)
    )
    is_first = not simulation_state.is_exported()
    is_unannounced = is_first or bool(settings.env_text(settings.ANNOUNCE_SIMULATION_KEY))
    simulation_state.export(text, announce=is_unannounced and not has_reports)
    if is_test_script:  # Together, the two are an error.
        os.environ.update(sim_variables(settings.devices_in_arguments(sys.argv[1:])))
    if "torch" in sys.modules and not cpython.is_being_imported("torch"):
        _started_simulation_late = not _only_imports_have_run()
    # Another program may already have done things that must not be done twice.
    may_restart = is_test_script or simulation_state.main_module_name() == "unittest"
    if _started_simulation_late and may_restart:
        restart()
    simulation_state.enable_with_torch()


def is_too_late_for(simulation: Simulation) -> bool:
    """Return whether the program may have asked torch about CUDA without this simulation."""
    is_missing = "torch" in sys.modules and simulation_state.enabled() != str(simulation)
    return is_missing or _started_simulation_late


def main_is_pytest() -> bool:
    file = os.path.basename(getattr(sys.modules["__main__"], "__file__", None) or "")
    return simulation_state.main_module_name() == "pytest" or file in ("pytest", "py.test")


def _main_is_test_script() -> bool:
    return _calls_run_tests(getattr(sys.modules["__main__"], "__file__", None) or "")


def start_sim_if_safe(devices: Sequence[str]) -> None:
    """Enable sim now if none of the user's code has run, which saves a restart of the script."""
    global _has_started_sim
    if _main_is_test_script() and _only_imports_have_run():
        from devtest.devices.registry import try_load_plugins

        os.environ.update(sim_variables(devices))
        try_load_plugins([settings.SIM])
        _has_started_sim = True


def sim_variables(devices: Sequence[str]) -> dict[str, str]:
    """Return the variable that makes templates generate sim tests, if ``--device`` names sim."""
    key = settings.PYTORCH_TESTING_DEVICE_ONLY_FOR_KEY
    return {key: ",".join(devices)} if settings.SIM in devices else {}


def _only_imports_have_run() -> bool:
    """Return whether the file that imports devtest has only imported safe packages so far.

    That file must be the main module, or one that unittest is loading.
    """
    frame = _importer(sys._getframe())
    is_main = frame.f_globals is vars(sys.modules["__main__"])
    if not (is_main or _importer(frame).f_globals.get("__name__") == "unittest.loader"):
        return False
    # A module that imports torch finishes after it, and so comes after it in sys.modules.
    since_torch = itertools.dropwhile(lambda name: name != "torch", list(sys.modules))
    if not _SAFE_PACKAGES.issuperset(name.partition(".")[0] for name in since_torch):
        return False
    with contextlib.suppress(OSError, SyntaxError, ValueError):
        tree = ast.parse(Path(frame.f_code.co_filename).read_bytes())
        statements = tree.body[1:] if ast.get_docstring(tree) else tree.body
        executed = (node for node in statements if node.lineno <= frame.f_lineno)
        return all(isinstance(node, ast.Import | ast.ImportFrom) for node in executed)
    return False


def _importer(frame: FrameType) -> FrameType:
    """Return the nearest caller of ``frame`` that is neither devtest nor the import system."""
    while frame.f_back:
        frame = frame.f_back
        if not frame.f_globals.get("__name__", "").startswith(("devtest", "importlib")):
            break
    return frame


def _calls_run_tests(script: str) -> bool:
    """Return whether a file calls ``run_tests()`` without arguments, and so uses ``sys.argv``."""
    with contextlib.suppress(OSError, SyntaxError, ValueError):
        source = Path(script).read_bytes() if os.path.isfile(script) else b""
        for node in ast.walk(ast.parse(source)) if b"run_tests" in source else ():
            match node:
                case ast.Call(
                    ast.Name("run_tests") | ast.Attribute(attr="run_tests"),
                    [],
                    [] | [ast.keyword("needs")],
                ):
                    return True
    return False


_BOOTSTRAP = """\
import sys
home, devices, *program = sys.argv[1:]
sys.path[:] = [*sys.path[0 if sys.flags.safe_path else 1 :], home]
from devtest.runner.startup import run_program
run_program(devices.split(","), program)
"""
_PYTHON_OPTIONS = "bBc:dEiIm:OPqRsStuvW:xX:", ["check-hash-based-pycs="]

_has_restarted = False


def restart_if_needed(config: RunConfig) -> None:
    """Replace this process if a requested device had to be enabled before the imports."""
    from devtest.devices import registry

    if _has_restarted:
        return
    late, variables = registry.early_plugins(config.devices), sim_variables(config.devices)
    if config.simulate and is_too_late_for(config.simulate):
        simulation_state.export(config.simulate)
        restart(late)
        if simulation_state.enabled() != str(config.simulate):
            raise _needs_a_file("--simulate", f"{settings.SIMULATE_KEY}={config.simulate}")
    sim_is_ready = _has_started_sim and all(settings.env_text(k) == v for k, v in variables.items())
    if late and not (sim_is_ready and set(late) == {settings.SIM}):
        with settings.with_env(variables):
            restart(late)
        if variables and settings.SIM not in settings.devices_in_environment():
            only_for = settings.PYTORCH_TESTING_DEVICE_ONLY_FOR_KEY
            raise _needs_a_file("--device sim", f"{only_for}=sim")


def _needs_a_file(option: str, assignment: str) -> UsageError:
    return UsageError(
        f"{option} has to restart the script, so the tests must be in a file. Otherwise "
        f"set {assignment} before they are defined."
    )


def restart(plugins: Sequence[str] = (), before: Callable[[], object] = bool) -> None:
    """Start the program again, with devtest and these device plug-ins imported first.

    Return only if the command line would not do that, or if this process is already the second.
    Otherwise call ``before``, so that a runner can stop capturing the output.
    """
    options, program = split_command_line(sys.orig_argv[1:])
    if _has_restarted or not _starts_main_module(program):
        return
    before()
    home, to_enable = os.path.dirname(PACKAGE_FOLDER), ",".join(plugins)
    command = [sys.executable, *options, "-c", _BOOTSTRAP, home, to_enable, *program]
    environment = settings.child_environment()
    _restore_working_directory(program[0])
    with exit_guard.failing_on_exit():
        atexit.unregister(exit_guard.REAL_EXIT)
        cpython.run_exit_handlers(join_threads=False)  # They remove the file's temporary folders.
    replace_process(command, environment)


def replace_process(command: list[str], environment: dict[str, str]) -> NoReturn:
    """Run a command in place of this process."""
    processes.flush_standard_streams()
    if sys.platform == "win32":  # There, exec returns to the shell at once, with status 0.
        sys.exit(subprocess.call(command, env=environment))
    os.execve(command[0], command, environment)


def run_program(devices: Sequence[str], program: Sequence[str]) -> None:
    """Enable the devices, and run ``SCRIPT ARG...`` or ``-m MODULE ARG...`` as Python would."""
    from devtest.devices import registry

    global _has_restarted
    _has_restarted = True
    registry.try_load_plugins(devices)
    is_module = program[0] == "-m"
    sys.argv = list(program[1:] if is_module else program)
    if not sys.flags.safe_path:
        folder = os.getcwd() if is_module else os.path.dirname(os.path.realpath(program[0]))
        sys.path.insert(0, folder)
    if is_module:
        runpy.run_module(program[1], run_name="__main__", alter_sys=True)
    else:
        runpy.run_path(os.path.abspath(program[0]), run_name="__main__")


def split_command_line(words: Sequence[str]) -> tuple[list[str], list[str]]:
    """Split Python's command line into its own options, and the program with its arguments."""
    for count in range(1, len(words) + 1):  # Python's options end at -m, and getopt's do not.
        with contextlib.suppress(getopt.GetoptError):
            pairs, script = getopt.getopt(list(words[:count]), *_PYTHON_OPTIONS)
            options = [word for pair in pairs for word in pair if word]
            if script:
                return options, list(words[count - 1 :])
            if pairs and pairs[-1][0] in ("-m", "-c"):
                return options[:-2], [*pairs[-1], *words[count:]]
    return [], []


def _starts_main_module(program: Sequence[str]) -> bool:
    """Return whether the command line would run the tests again. In a notebook it would not."""
    file = getattr(sys.modules["__main__"], "__file__", "")
    module = simulation_state.main_module_name()
    names = {os.path.basename(word) for word in program}
    is_rerunnable = os.path.isfile(file) and "-c" not in program[:1]
    return is_rerunnable and (os.path.basename(file) in names or module in program)


def _restore_working_directory(script: str) -> None:
    """Undo any ``chdir`` of the script. ``__file__`` still shows the original directory."""
    file = str(sys.modules["__main__"].__file__)
    if not os.path.isabs(script) and file.endswith(os.sep + script):
        os.chdir(file.removesuffix(script))
