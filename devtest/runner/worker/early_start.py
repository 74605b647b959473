"""Switching sim on when a test script imports devtest, if none of the user's code has run yet.

That spares ``python test_foo.py --device sim`` the second start that ``restart.py`` would give it.
This module imports torch only once it has found that to be so.
"""

import argparse
import ast
import contextlib
import itertools
import os
import sys
from pathlib import Path

from devtest._base import settings
from devtest.runner.worker.early_exit import calls_run_tests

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
