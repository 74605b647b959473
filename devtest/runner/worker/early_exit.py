"""Invalidating the reports of a test file that exits before it reaches ``run_tests``.

Such a file has failed to import, or has called ``sys.exit``. Nothing has read its options yet.
"""

import ast
import atexit
import contextlib
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from devtest.distributed import torchrun
from devtest.report.files import RUN_REPORTS
from devtest.report.stale import invalidate_reports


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
