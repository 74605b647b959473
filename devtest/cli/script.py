"""``run_tests``."""

import argparse
import os.path
import sys
from collections.abc import Sequence
from typing import NoReturn

from devtest._base.paths import display_path
from devtest.cli import options
from devtest.errors import UsageError
from devtest.runner import exit_guard
from devtest.runner.protocol import TestFile
from devtest.runner.script import early_hooks, in_process, restart
from devtest.runner.worker import loading, main_block

__unittest = True


def run_tests(argv: Sequence[str] | None = None) -> NoReturn:
    """Run the tests of the main module as the command line asks, and exit.

    ``argv`` starts with the program's name, as ``sys.argv`` does. The exit status is 0 if the
    tests passed, 1 if any failed, 2 for a bad option or name, and 5 if no test ran.
    """
    early_hooks.cancel()
    if serve := main_block.take_replacement():
        serve()
        sys.exit(0)
    program, *words = argv or sys.argv
    parser = argparse.ArgumentParser(
        prog=os.path.basename(program),
        description="Run the tests of this file: in this process, unless -j, --timeout, "
        "--last-failed or --suite asks for workers.",
    )
    parser.add_argument(
        "names", nargs="*", metavar="NAME", help="Class or Class.test, as generated or as written"
    )
    options.add_all(parser)
    with options.exiting_on_error(parser):
        if not early_hooks.writes_reports():
            parser.set_defaults(report_kinds=())
        arguments = options.parse(parser, words)
        if status := _run(_main_source(program, arguments.names), arguments):
            exit_guard.keep_failing_status()
        sys.exit(status)


def _main_source(program: str, names: Sequence[str]) -> TestFile:
    main = sys.modules["__main__"]
    file = display_path(getattr(main, "__file__", None) or program)
    module = getattr(getattr(main, "__spec__", None), "name", "")
    command = ("python", *(("-m", module) if module else (file,)), "")
    loader = f"{loading.__name__}:{loading.run_script.__name__}"
    return TestFile(file, tuple(names), loader, (module, *sys.argv), command)


def _run(source: TestFile, arguments: argparse.Namespace) -> int:
    needs_workers = ("jobs", "timeout", "last_failed", "suite", "nightly")
    if not any(getattr(arguments, option) for option in needs_workers):
        restart.restart_if_needed(arguments.device)
        return in_process.run(sys.modules["__main__"], source, arguments)
    if not os.path.isfile(source.file):
        raise UsageError("Workers need the tests in a file. Save them in one, or run without -j.")
    from devtest.runner.supervisor.run import run

    arguments.jobs = arguments.jobs or 1
    return run([source], arguments)
