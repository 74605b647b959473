"""Set-up that must happen before a test script's own code runs, and so before ``run_tests``.

Reports: a script that fails on import must not leave the passing reports of an earlier run.

Devices: by the time that ``run_tests`` reads ``--device sim``, the file and its imports have
already asked torch which devices there are. So sim is enabled as devtest is imported if that is
early enough, and otherwise the script is started again. The new process has the same command line,
so a debugger or a coverage tool that started the file starts it again.

``devtest/__init__.py`` imports this module if the command line names a report or sim. That includes
the supervisor's command line, so torch is imported only inside the functions.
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
from collections.abc import Sequence
from pathlib import Path

from devtest._base import PACKAGE_FOLDER, processes, settings
from devtest._compat import cpython
from devtest.errors import UsageError
from devtest.runner import exit_guard

_SAFE_PACKAGES = {*sys.stdlib_module_names, "torch", "numpy", "devtest", "lazy_loader"}
"""The packages that do not ask which devices there are while they are imported."""

_has_started_sim = False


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
    with contextlib.suppress(OSError, SyntaxError, ValueError), contextlib.chdir(folder):
        # Another kind of program may have options of the same names, for files that it reads.
        if _calls_run_tests(ast.parse(Path(script).read_bytes())):
            invalidate_reports(words, RUN_REPORTS)


def start_sim_if_safe(devices: Sequence[str]) -> None:
    """Enable sim now if none of the user's code has run, which saves a restart of the script."""
    global _has_started_sim
    if _only_imports_have_run():
        from devtest.devices.registry import try_load_plugins

        os.environ.update(sim_variables(devices))
        try_load_plugins([settings.SIM])
        _has_started_sim = True


def sim_variables(devices: Sequence[str]) -> dict[str, str]:
    """Return the variable that makes templates generate sim tests, if ``--device`` names sim."""
    key = settings.PYTORCH_TESTING_DEVICE_ONLY_FOR_KEY
    return {key: ",".join(devices)} if settings.SIM in devices else {}


def _only_imports_have_run() -> bool:
    """Return whether the main module is a test script that has only imported safe packages."""
    frame = sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(("devtest", "importlib")):
        frame = frame.f_back
    if frame.f_globals is not vars(sys.modules["__main__"]):
        return False
    # A module that imports torch finishes after it, and so comes after it in sys.modules.
    since_torch = itertools.dropwhile(lambda name: name != "torch", list(sys.modules))
    if not _SAFE_PACKAGES.issuperset(name.partition(".")[0] for name in since_torch):
        return False
    with contextlib.suppress(OSError, SyntaxError, ValueError):
        tree = ast.parse(Path(frame.f_code.co_filename).read_bytes())
        statements = tree.body[1:] if ast.get_docstring(tree) else tree.body
        executed = (node for node in statements if node.lineno <= frame.f_lineno)
        only_imports = all(isinstance(node, ast.Import | ast.ImportFrom) for node in executed)
        return only_imports and _calls_run_tests(tree)
    return False


def _calls_run_tests(script: ast.Module) -> bool:
    """Return whether a script calls ``run_tests()`` without arguments, and so uses ``sys.argv``."""
    for node in ast.walk(script):
        match node:
            case ast.Call(ast.Name("run_tests") | ast.Attribute(attr="run_tests"), [], []):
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


def restart_if_needed(devices: Sequence[str]) -> None:
    """Replace this process if a requested device had to be enabled before the imports."""
    from devtest.devices import registry

    late, variables = registry.early_plugins(devices), sim_variables(devices)
    sim_is_ready = _has_started_sim and all(settings.env_text(k) == v for k, v in variables.items())
    if _has_restarted or not late or (sim_is_ready and set(late) == {settings.SIM}):
        return
    options, program = _split_command_line(sys.orig_argv[1:])
    if not _starts_main_module(program):
        if variables and settings.SIM not in settings.devices_in_environment():
            raise UsageError(
                "--device sim has to restart the script, so the tests must be in a file. Otherwise "
                f"set {settings.PYTORCH_TESTING_DEVICE_ONLY_FOR_KEY}=sim before they are defined."
            )
        return
    home, to_enable = os.path.dirname(PACKAGE_FOLDER), ",".join(late)
    command = [sys.executable, *options, "-c", _BOOTSTRAP, home, to_enable, *program]
    environment = settings.child_environment(**variables)
    _restore_working_directory(program[0])
    with exit_guard.failing_on_exit():
        atexit.unregister(exit_guard.REAL_EXIT)
        cpython.run_exit_handlers(join_threads=False)  # They remove the file's temporary folders.
    processes.flush_standard_streams()
    if sys.platform == "win32":  # There, exec returns to the shell at once, with status 0.
        sys.exit(subprocess.call(command, env=environment))
    os.execve(sys.executable, command, environment)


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


def _split_command_line(words: Sequence[str]) -> tuple[list[str], list[str]]:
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
    main = sys.modules["__main__"]
    file = getattr(main, "__file__", "")
    module = getattr(getattr(main, "__spec__", None), "name", "").removesuffix(".__main__")
    names = {os.path.basename(word) for word in program}
    is_rerunnable = os.path.isfile(file) and "-c" not in program[:1]
    return is_rerunnable and (os.path.basename(file) in names or module in program)


def _restore_working_directory(script: str) -> None:
    """Undo any ``chdir`` of the script. ``__file__`` still shows the original directory."""
    file = str(sys.modules["__main__"].__file__)
    if not os.path.isabs(script) and file.endswith(os.sep + script):
        os.chdir(file.removesuffix(script))
