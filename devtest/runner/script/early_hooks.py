"""Invalidating the reports of a test file that exits before it reaches ``run_tests``.

Such a file has failed to import, or has called ``sys.exit``. Nothing has read its options yet.
"""

import argparse
import ast
import atexit
import contextlib
import itertools
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from devtest._base import settings
from devtest.distributed import torchrun
from devtest.report.files import RUN_REPORTS, invalidate_reports


def watch() -> None:
    """If the command line names a report, have it invalidated at exit, unless ``cancel`` runs."""
    flags = {word.partition("=")[0] for word in sys.argv[1:]}
    script = getattr(sys.modules["__main__"], "__file__", None)
    if script and any(kind.flag in flags for kind in RUN_REPORTS):
        atexit.register(_invalidate, os.path.abspath(script), sys.argv[1:], os.getcwd())


def cancel() -> None:
    atexit.unregister(_invalidate)


def writes_reports() -> bool:
    """Say whether the reports are this process's to write. Under torchrun they are rank 0's."""
    place = torchrun.placement()
    return place is None or place.rank == 0


def _invalidate(script: str, words: Sequence[str], folder: str) -> None:
    import multiprocessing

    if multiprocessing.parent_process() or not writes_reports():
        return
    with contextlib.suppress(OSError, SyntaxError, ValueError), contextlib.chdir(folder):
        # Any other program may have options of the same names, for files that it reads.
        if calls_run_tests(ast.parse(Path(script).read_bytes())):
            invalidate_reports(words, RUN_REPORTS)


def calls_run_tests(script: ast.Module) -> bool:
    return any(map(_is_plain_call, ast.walk(script)))


def _is_plain_call(node: ast.AST) -> bool:
    """Recognize ``run_tests()``, which takes its options from the command line."""
    match node:
        case ast.Call(ast.Name("run_tests") | ast.Attribute(attr="run_tests"), [], []):
            return True
    return False


_NEUTRAL_PACKAGES = {*sys.stdlib_module_names, "torch", "numpy", "devtest", "lazy_loader"}
"""Importing these records nothing about the devices."""

has_started_sim = False


def start_sim_if_first() -> None:
    global has_started_sim
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--device", action="append", default=[], nargs="?", const="")
    flagged = settings.split_names(",".join(parser.parse_known_args()[0].device).casefold())
    if settings.SIM in (*flagged, *settings.devices_in_environment()) and _only_imports_have_run():
        from devtest.devices.selection import switch_on

        os.environ.update(variables_for(flagged))
        switch_on([settings.SIM])
        has_started_sim = True


def variables_for(flagged: list[str]) -> dict[str, str]:
    """Return the variable by which templates opt in to sim, if ``--device`` names it."""
    names = [name.casefold() for name in flagged]
    key = settings.PYTORCH_TESTING_DEVICE_ONLY_FOR_KEY
    return {key: ",".join(names)} if settings.SIM in names else {}


def _only_imports_have_run() -> bool:
    """Say whether the main module is a test script that is still at its first, neutral imports."""
    frame = sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(("devtest", "importlib")):
        frame = frame.f_back
    if frame.f_globals is not vars(sys.modules["__main__"]):
        return False
    # A module that imported torch was completed, and so entered in sys.modules, after it.
    since_torch = itertools.dropwhile(lambda name: name != "torch", list(sys.modules))
    if not _NEUTRAL_PACKAGES.issuperset(name.partition(".")[0] for name in since_torch):
        return False
    with contextlib.suppress(OSError, SyntaxError, ValueError):
        tree = ast.parse(Path(frame.f_code.co_filename).read_bytes())
        statements = tree.body[1:] if ast.get_docstring(tree) else tree.body
        done = (node for node in statements if node.lineno <= frame.f_lineno)
        return calls_run_tests(tree) and all(
            isinstance(n, ast.Import | ast.ImportFrom) for n in done
        )
    return False
