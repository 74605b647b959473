"""``run_tests``: the command line of ``python test_foo.py``."""

import argparse
import os.path
import sys
from collections.abc import Sequence
from typing import NoReturn

from devtest._base import settings
from devtest._base.fileio import display_path
from devtest._base.settings import RunConfig
from devtest.cli import options
from devtest.errors import UsageError
from devtest.runner import exit_guard, startup
from devtest.runner.in_process import run_in_process
from devtest.runner.protocol import Loader, TestFile
from devtest.runner.worker.main_block import take_replacement

__unittest = True


def run_tests(argv: Sequence[str] | None = None) -> NoReturn:
    """Run the tests of the main module as the command line asks, and exit.

    Call it at the end of a test file, under ``if __name__ == "__main__":``. It takes unittest's
    options and devtest's own, which ``python test_foo.py --help`` lists. The tests run in this
    process, unless ``-j``, ``--timeout``, ``--last-failed`` or ``--suite`` asks for workers.

    Args:
        argv: The command line, starting with the program's name. The default is ``sys.argv``.

    Raises:
        SystemExit: Always. The status is 0 if the tests passed, 1 if any failed, 2 for a bad
            option or name, and 5 if no test ran.

    Example:
        >>> import subprocess, sys
        >>> script = '''
        ... from devtest import TestCase, run_tests
        ...
        ... class TestSum(TestCase):
        ...     def test_empty(self):
        ...         self.assertEqual(sum([]), 0)
        ...
        ... if __name__ == "__main__":
        ...     run_tests()
        ... '''
        >>> command = [sys.executable, "-c", script, "-k", "empty"]
        >>> done = subprocess.run(command, capture_output=True, text=True)
        >>> done.returncode, done.stderr.splitlines()[-1]
        (0, 'OK')
    """
    startup.cancel_invalidation()
    if replacement := take_replacement():
        replacement()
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
        if not startup.writes_reports():
            parser.set_defaults(report_kinds=())
        arguments = options.parse(parser, words)
        if status := _run(_main_file(program, arguments.names), options.make_config(arguments)):
            exit_guard.keep_failing_status()
        sys.exit(status)


def _main_file(program: str, names: Sequence[str]) -> TestFile:
    main = sys.modules["__main__"]
    path = display_path(getattr(main, "__file__", None) or program)
    module = getattr(getattr(main, "__spec__", None), "name", "")
    command = ("python", "-m", module, "") if module else ("python", path, "")
    return TestFile(path, tuple(names), command, Loader.SCRIPT, (module, *sys.argv))


def _run(file: TestFile, config: RunConfig) -> int:
    if not any(getattr(config, o.field) for o in settings.OPTIONS if o.needs_workers):
        startup.restart_if_needed(config.devices)
        return run_in_process(sys.modules["__main__"], file, config)
    if not os.path.isfile(file.path):
        raise UsageError("Workers need the tests in a file. Save them in one, or run without -j.")
    from devtest.runner.supervisor.run import run_on_workers

    return run_on_workers([file], config._replace(jobs=config.jobs or 1))
