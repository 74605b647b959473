"""What a test script needs done when it imports devtest, long before it calls ``run_tests``.

``devtest/__init__.py`` imports this module only if the command line names a report or sim. It must
stay cheap to import, so each hook imports what it needs once it has work to do.
"""

import ast
import atexit
import contextlib
import itertools
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from devtest._base import settings

_NEUTRAL_PACKAGES = {*sys.stdlib_module_names, "torch", "numpy", "devtest", "lazy_loader"}
"""Importing these does not look at which devices there are."""

has_started_sim = False


def invalidate_reports_at_exit() -> None:
    """Keep an earlier run's reports from passing if the script exits before ``run_tests``."""
    if script := getattr(sys.modules["__main__"], "__file__", None):
        atexit.register(_invalidate_reports, os.path.abspath(script), sys.argv[1:], os.getcwd())


def cancel_invalidation() -> None:
    atexit.unregister(_invalidate_reports)


def writes_reports() -> bool:
    """Say whether this process writes the reports. Under torchrun only rank 0 does."""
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
    global has_started_sim
    if _only_imports_have_run():
        from devtest.devices.registry import switch_on

        os.environ.update(sim_variables(devices))
        switch_on([settings.SIM])
        has_started_sim = True


def sim_variables(devices: Sequence[str]) -> dict[str, str]:
    """Return the variable that makes templates generate sim tests, if ``--device`` names sim."""
    key = settings.PYTORCH_TESTING_DEVICE_ONLY_FOR_KEY
    return {key: ",".join(devices)} if settings.SIM in devices else {}


def _only_imports_have_run() -> bool:
    """Say whether the main module is a test script that is still at its first, neutral imports."""
    frame = sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(("devtest", "importlib")):
        frame = frame.f_back
    if frame.f_globals is not vars(sys.modules["__main__"]):
        return False
    # A module that imports torch finishes after it, and so comes after it in sys.modules.
    since_torch = itertools.dropwhile(lambda name: name != "torch", list(sys.modules))
    if not _NEUTRAL_PACKAGES.issuperset(name.partition(".")[0] for name in since_torch):
        return False
    with contextlib.suppress(OSError, SyntaxError, ValueError):
        tree = ast.parse(Path(frame.f_code.co_filename).read_bytes())
        statements = tree.body[1:] if ast.get_docstring(tree) else tree.body
        executed = (node for node in statements if node.lineno <= frame.f_lineno)
        only_imports = all(isinstance(node, ast.Import | ast.ImportFrom) for node in executed)
        return only_imports and _calls_run_tests(tree)
    return False


def _calls_run_tests(script: ast.Module) -> bool:
    """Look for ``run_tests()`` without arguments, which takes its options from the command line."""
    for node in ast.walk(script):
        match node:
            case ast.Call(ast.Name("run_tests") | ast.Attribute(attr="run_tests"), [], []):
                return True
    return False
