"""Run every check of OpSuite on a list of operators, and print a table of operator by dtype."""

import argparse
import sys

from devtest._base.events import Event
from devtest.cli import options
from devtest.errors import UsageError
from devtest.report.stats import matrix_lines
from devtest.runner.protocol import Loader, TestFile
from devtest.runner.supervisor.run import run_on_workers

_DATABASE = "devtest:op_db"


def declare(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "words",
        nargs="*",
        metavar="[MODULE:OPS] NAME",
        help="your own list of OpInfos in place of op_db; then tests, such as TestOps.test_out",
    )
    options.add_all(parser)


def run(arguments: argparse.Namespace) -> int:
    names: list[str] = arguments.words
    named = [names.pop(0)] if names and ":" in names[0] else []
    if unknown := [name for name in names if not name.startswith("TestOps")]:
        raise UsageError(
            f"{unknown[0]!r} is neither MODULE:OPS nor a test, such as TestOps.test_out. "
            "To pick operators, use --op."
        )
    [target] = named or [_DATABASE]
    command = ("devtest", "check", *named, "")
    file = TestFile(target, tuple(names), command, Loader.OPERATORS)
    log: list[Event] = []
    status = run_on_workers([file], options.make_config(arguments), [log.append])
    sys.stdout.writelines(f"{line}\n" for line in matrix_lines(log))
    sys.stdout.flush()
    return status
