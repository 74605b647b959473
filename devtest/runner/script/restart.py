"""Starting ``python test_foo.py`` again, with a device enabled before any of its code runs.

By the time that ``run_tests`` reads ``--device sim``, the file and its imports have already asked
torch which devices there are. The new process has the same command line, so a debugger or a
coverage tool that started the file starts it again.
"""

import atexit
import contextlib
import getopt
import os
import runpy
import subprocess
import sys
from collections.abc import Sequence

from devtest._base import PACKAGE_FOLDER, settings
from devtest._compat import cpython
from devtest.devices import registry
from devtest.errors import UsageError
from devtest.runner import exit_guard
from devtest.runner.script import early_hooks

_BOOTSTRAP = """\
import sys
home, devices, *program = sys.argv[1:]
sys.path[:] = [*sys.path[0 if sys.flags.safe_path else 1 :], home]
from devtest.runner.script.restart import run_program
run_program(devices.split(","), program)
"""
_PYTHON_OPTIONS = "bBc:dEiIm:OPqRsStuvW:xX:", ["check-hash-based-pycs="]

_has_restarted = False


def restart_if_needed(devices: Sequence[str]) -> None:
    """Replace this process if a requested device had to be enabled before the imports."""
    late, variables = registry.started_late(devices), early_hooks.sim_variables(devices)
    if early_hooks.has_started_sim and all(settings.text(k) == v for k, v in variables.items()):
        late = [name for name in late if name != settings.SIM]
    if _has_restarted or not late:
        return
    options, program = _split_command_line(sys.orig_argv[1:])
    if not _starts_main_module(program):
        if variables and settings.SIM not in settings.devices_in_environment():
            raise UsageError(
                "--device sim needs the tests in a file that Python can start again. Otherwise "
                f"set {settings.PYTORCH_TESTING_DEVICE_ONLY_FOR_KEY}=sim before they are defined."
            )
        return
    home, to_enable = os.path.dirname(PACKAGE_FOLDER), ",".join(registry.started_late(devices))
    command = [sys.executable, *options, "-c", _BOOTSTRAP, home, to_enable, *program]
    environment = settings.child_environment(**variables)
    _restore_working_directory(program[0])
    with exit_guard.failing_on_exit():
        atexit.unregister(exit_guard.REAL_EXIT)
        cpython.run_atexit_handlers()  # They remove the file's temporary folders.
    sys.stdout.flush()
    sys.stderr.flush()
    if sys.platform == "win32":  # There, exec returns to the shell at once, with status 0.
        sys.exit(subprocess.call(command, env=environment))
    os.execve(sys.executable, command, environment)


def run_program(devices: Sequence[str], program: Sequence[str]) -> None:
    """Enable the devices, and run ``SCRIPT ARG...`` or ``-m MODULE ARG...`` as Python would."""
    global _has_restarted
    _has_restarted = True
    registry.switch_on(devices)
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
    """Say whether the command line would run the tests again. That of a notebook would not."""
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
