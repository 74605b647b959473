"""The ``devtest`` command.

A command NAME is two functions in the module that ``COMMANDS`` gives: ``add_NAME_arguments``, and
``NAME_command``, which returns the exit status and whose docstring is shown by ``--help``.
``script.py`` is the command line of a test file, and ``options.py`` has what the two share.
"""

import argparse
import importlib
import sys
from collections.abc import Sequence
from typing import NoReturn

from devtest.cli import options

COMMANDS = {
    "run": ("run", "run tests on supervised workers"),
    "watch": ("run", "run tests again whenever a file is saved"),
    "list": ("run", "show each test, where it comes from, and why it is skipped"),
    "check": ("run", "check operators on a device, and print a table of operator by dtype"),
    "report": ("report", "merge the events of a run's shards, and write reports"),
    "diff": ("diff", "name the first tensor at which two runs diverge"),
    "migrate": ("migrate", "rewrite imports of torch.testing._internal to devtest"),
}
"""The module and the summary of each command."""


def parser_of(name: str) -> argparse.ArgumentParser:
    """Return a subcommand's parser. The parsed arguments hold the function to call, as ``run``."""
    module = importlib.import_module(f"{__name__}.{COMMANDS[name][0]}")
    command = getattr(module, f"{name}_command")
    parser = argparse.ArgumentParser(prog=f"devtest {name}", description=command.__doc__)
    parser.set_defaults(run=command)
    getattr(module, f"add_{name}_arguments")(parser)
    return parser


def main(argv: Sequence[str] | None = None) -> NoReturn:
    """Run the subcommand that ``argv`` names, and exit. ``argv`` lacks the program's name."""
    words = sys.argv[1:] if argv is None else argv
    summaries = "".join(f"  {name:<8} {summary}\n" for name, (_, summary) in COMMANDS.items())
    parser = argparse.ArgumentParser(
        prog="devtest",
        usage="devtest COMMAND [-h] ...",
        description=f"commands:\n{summaries}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("command", choices=COMMANDS, metavar="COMMAND")
    parser = parser_of(parser.parse_args(words[:1]).command)
    arguments = options.parse(parser, words[1:])
    with options.exiting_on_error(parser):
        sys.exit(arguments.run(arguments))
