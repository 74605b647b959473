"""The ``devtest`` command.

``COMMANDS`` names the function of each subcommand. It returns the exit status, and ``--help`` shows
its docstring. ``add_NAME_arguments``, in the same module, declares the subcommand's options.
``script.py`` handles ``python test_foo.py``, and ``options.py`` has the parsing that all share.
"""

import argparse
import pkgutil
import sys
from collections.abc import Sequence
from typing import NoReturn

from devtest._base import settings, simulation_state
from devtest.cli import options

COMMANDS = {
    "run": ("run:run_command", "run tests on supervised workers"),
    "watch": ("run:watch_command", "run tests again whenever a file is saved"),
    "list": ("run:list_command", "show each test, where it comes from, and why it is skipped"),
    "check": ("run:check_command", "check operators on a device, and print a table by dtype"),
    "verify": ("verify:verify_command", "check a generated kernel against its reference"),
    "simulate": ("simulate:simulate_command", "run any Python program on simulated CUDA"),
    "report": ("report:report_command", "merge the events of a run's shards, and write reports"),
    "diff": ("diff:diff_command", "name the first tensor at which two runs diverge"),
    "migrate": ("migrate:migrate_command", "rewrite imports of torch.testing._internal to devtest"),
    "import": ("disabled_tests:import_command", "turn PyTorch's disabled-tests JSON into skips"),
}
"""The ``module:function`` and the summary of each command. Only the chosen module is imported."""


def parser_of(name: str) -> argparse.ArgumentParser:
    """Return a subcommand's parser. The parsed arguments hold the function to call, as ``run``."""
    command = pkgutil.resolve_name(f"{__name__}.{COMMANDS[name][0]}")
    parser = argparse.ArgumentParser(prog=f"devtest {name}", description=command.__doc__)
    parser.set_defaults(run=command)
    add_arguments = getattr(sys.modules[command.__module__], f"add_{name}_arguments")
    add_arguments(parser)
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
    if settings.SIMULATE_OPTION.field not in arguments:  # The command only reads files.
        simulation_state.cancel()
    with options.exiting_on_error(parser):
        sys.exit(arguments.run(arguments))
