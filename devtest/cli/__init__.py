"""The ``devtest`` command.

Each name in ``COMMANDS`` is a module here, with ``declare(parser)`` and ``run(arguments)``. Its
docstring is the command's description in ``--help``. ``script.py`` is the command line of a test
file, and ``options.py`` has what the two share.
"""

import argparse
import importlib
import sys
from collections.abc import Sequence
from typing import NoReturn

from devtest.cli import options

COMMANDS = {
    "run": "run tests on supervised workers",
    "watch": "run tests again whenever a file is saved",
    "list": "show each test, where it comes from, and why it is skipped",
    "check": "check operators on a device, and print a table of operator by dtype",
    "report": "merge the events of a run's shards, and write reports",
    "diff": "name the first tensor at which two runs diverge",
    "migrate": "rewrite imports of torch.testing._internal to devtest",
}


def parser_of(name: str) -> argparse.ArgumentParser:
    """Return a subcommand's parser. The parsed arguments hold the function to call, as ``run``."""
    command = importlib.import_module(f"{__name__}.{name}")
    parser = argparse.ArgumentParser(prog=f"devtest {name}", description=command.__doc__)
    parser.set_defaults(run=command.run)
    command.declare(parser)
    return parser


def main(argv: Sequence[str] | None = None) -> NoReturn:
    """Run the subcommand that ``argv`` names, and exit. ``argv`` lacks the program's name."""
    words = sys.argv[1:] if argv is None else argv
    parser = argparse.ArgumentParser(
        prog="devtest",
        usage="devtest COMMAND [-h] ...",
        description="commands:\n" + "".join(f"  {n:<8} {t}\n" for n, t in COMMANDS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("command", choices=COMMANDS, metavar="COMMAND")
    parser = parser_of(parser.parse_args(words[:1]).command)
    arguments = options.parse(parser, words[1:])
    with options.exiting_on_error(parser):
        sys.exit(arguments.run(arguments))
