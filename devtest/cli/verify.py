"""The command ``devtest verify``."""

import argparse
import math
import os
import signal
import sys
from typing import Any

from devtest._base import settings, simulation_state
from devtest.cli import options
from devtest.errors import UsageError
from devtest.verify.protocol import VerifyRequest
from devtest.verify.supervisor import verify_candidate

_DEFAULT_TIMEOUT = 300.0
_EXIT_INTERRUPTED = 128 + signal.SIGINT  # Status 1 would say that the candidate is wrong.


def add_verify_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "The exit status is 0 if the candidate is right, 1 if it is not, and 2 if it cannot run "
        "here or the reference is broken. This is no security sandbox: both files run with your "
        "rights."
    )
    text = "a file that defines Model, get_inputs and get_init_inputs"
    parser.add_argument("reference", metavar="REFERENCE.py", help=text)
    parser.add_argument("candidate", metavar="CANDIDATE.py", help="a file that defines ModelNew")

    add = parser.add_argument_group("checking").add_argument
    text = "how many derivatives to check (default 0: only the forward pass)"
    add("--derivatives", type=int, choices=(0, 1, 2), default=0, help=text)
    text = "how far to search: 0 for only the problem's own inputs, 1 (the default), 2 or more"
    add("--depth", type=_depth, metavar="N", help=text)
    text = "a factor on the allowed rounding error (default 1)"
    add("--slack", type=_positive, default=1.0, metavar="FACTOR", help=text)
    text = "accept the findings with this key, and go on; it can be repeated"
    add("--known", action="append", default=[], metavar="KEY", help=text)
    text = f"the seed of the parameters, the inputs and the search (default {settings.SEED})"
    add("--seed", action="append", metavar="N", help=text)
    text = f"the limit for the import and for each call (default {_DEFAULT_TIMEOUT:g}; 0 for none)"
    limit: dict[str, Any] = {"dest": "call_timeout", "default": _DEFAULT_TIMEOUT}
    add("--timeout", type=_non_negative, metavar="SECONDS", help=text, **limit)

    options.add_group(parser, "simulation", [settings.SIMULATE_OPTION])
    add = parser.add_argument_group("output").add_argument
    add("--json", action="store_true", help="print the result as JSON")


def _depth(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not an integer of at least 0")
    return int(text)


def _non_negative(text: str) -> float:
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not 0 <= value < math.inf:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of at least 0")
    return value


def _positive(text: str) -> float:
    if not (value := _non_negative(text)):
        raise argparse.ArgumentTypeError("it must be more than 0")
    return value


def verify_command(arguments: argparse.Namespace) -> int:
    """Check a generated kernel against its reference, both in KernelBench's format.

    It shrinks the problem, and runs check_op's search on a GPU, or else on simulated CUDA.
    """
    for path in (arguments.reference, arguments.candidate):
        if not os.path.isfile(path):
            raise UsageError(f"There is no file {path!r}.")
        if not os.access(path, os.R_OK):
            raise UsageError(f"{path} cannot be read.")
    config = options.make_config(arguments)
    if config.simulate:
        simulation_state.export(config.simulate)
    request = VerifyRequest(
        arguments.reference,
        arguments.candidate,
        arguments.derivatives,
        arguments.depth,
        arguments.slack,
        arguments.known,
        config.seed,
        arguments.call_timeout,
    )
    try:
        verdict = verify_candidate(request)
    except KeyboardInterrupt:
        print("devtest verify: interrupted", file=sys.stderr)
        return _EXIT_INTERRUPTED
    report = verdict.to_json() if arguments.json else verdict.to_text()
    print(report.encode("ascii", "backslashreplace").decode(), flush=True)
    return verdict.exit_status
