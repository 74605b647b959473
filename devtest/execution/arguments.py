"""The command line of ``run_tests``."""

import argparse

from devtest import settings
from devtest.devices import selection
from devtest.execution.filters import Filter, parse_dtypes
from devtest.execution.keywords import compile_keywords


def make_parser(program: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog=program, description="Run the tests of this file.")
    add = parser.add_argument
    add("names", nargs="*", metavar="NAME", help="Class or Class.test, as generated or as written")
    add(
        "-k",
        dest="keywords",
        action="append",
        default=[],
        metavar="EXPR",
        help="substrings or globs of the test's name, with and, or, not",
    )
    for flag, what in (("device", "device types"), ("dtype", "dtypes"), ("op", "operators")):
        add(
            f"--{flag}",
            action="extend",
            type=_names,
            default=[],
            help=f"only these {what}, comma-separated",
        )
    add("--sample", metavar="INDEX", help="only this sample of each operator")
    add("--seed", help=f"the seed that each test starts from (default {settings.SEED})")
    add(
        "-v",
        "--verbose",
        dest="verbosity",
        action="store_const",
        const=2,
        default=1,
        help="a line for each test",
    )
    add("-q", "--quiet", dest="verbosity", action="store_const", const=0, help="only the summary")
    add("-f", "--failfast", action="store_true", help="stop at the first failure")
    add("-c", "--catch", action="store_true", help="on Ctrl-C, finish the test and sum up")
    add("-b", "--buffer", action="store_true", help="show a test's output only if it fails")
    add("--locals", action="store_true", help="show local variables in tracebacks")
    add("--durations", type=int, metavar="N", help="list the N slowest tests, or all for 0")
    return parser


def options_from(arguments: argparse.Namespace) -> settings.RunOptions:
    """Return the options of the environment, as the flags override them."""
    given = {
        name: settings.parse_number(value, f"--{name}")
        for name in ("seed", "sample")
        if (value := getattr(arguments, name)) is not None
    }
    return settings.run_options()._replace(takes_flags=True, **given)


def filter_from(arguments: argparse.Namespace) -> Filter:
    selection.requested_by_environment()  # A bad variable is an error even with no template here.
    return Filter(
        keywords=[compile_keywords(expression) for expression in arguments.keywords],
        devices=selection.parse_required(arguments.device, "--device"),
        dtypes=parse_dtypes(arguments.dtype),
        ops=arguments.op,
        needs_op=arguments.sample is not None,
    )


def _names(text: str) -> list[str]:
    if names := settings.split_names(text):
        return names
    raise argparse.ArgumentTypeError("expected a comma-separated list of names")
