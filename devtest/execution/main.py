"""``run_tests``."""

import os.path
import sys
from collections.abc import Sequence
from typing import NoReturn

from devtest import settings
from devtest.errors import UsageError
from devtest.execution.arguments import filter_from, make_parser, options_from
from devtest.execution.collection import collect
from devtest.execution.console import BAD_USAGE, run_suite


def run_tests(argv: Sequence[str] | None = None) -> NoReturn:
    """Run the tests of the main module as the command line asks, and exit.

    ``argv`` starts with the program's name, as ``sys.argv`` does. The exit status is 0 if the
    tests passed, 1 if any failed, 2 for a bad option or name, and 5 if no test ran.
    """
    program, *words = argv or sys.argv
    parser = make_parser(os.path.basename(program))
    arguments = parser.parse_intermixed_args(words)
    try:
        options, wanted = options_from(arguments), filter_from(arguments)
        suite = collect(sys.modules["__main__"], arguments.names, wanted)
        if wanted.ops and suite.countTestCases():
            wanted.check_ops()
    except UsageError as error:
        parser.exit(BAD_USAGE, f"{parser.prog}: error: {error}\n")
    with settings.using(options):
        sys.exit(run_suite(suite, arguments))
