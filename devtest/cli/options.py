"""The options that ``run_tests`` and the commands share."""

import argparse
import contextlib
import errno
import math
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from devtest._base import settings
from devtest._base.events import EXIT_BAD_USAGE, EXIT_FAILED
from devtest.errors import UsageError
from devtest.report.console import ConsoleOptions
from devtest.report.files import EVENTS, JUNIT, PAGE, ReportKind, invalidate_reports
from devtest.report.reporter import ReportOptions
from devtest.runner.protocol import Request, Selection

DEFAULT_TIMEOUT = 900.0
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def add_paths(parser: argparse.ArgumentParser) -> None:
    text = "a folder, a file, or FILE::Class.test (default: the current folder)"
    parser.add_argument("paths", nargs="*", default=["."], metavar="PATH", help=text)


def add_selection(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("choosing tests").add_argument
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
    add("--expectations", metavar="FILE", help="a device's skips, expected failures and tolerances")
    add("--suite", metavar="NAME", help="only the files registered for this suite")
    add("--nightly", action="store_true", help="also the suite's nightly files")
    add("--shard", type=_shard, metavar="I/N", help="only part I, from 1, of N parts")
    add("--timings", type=Path, metavar="FILE", help="balance by these timings, or these events")


def add_workers(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("workers").add_argument
    add("-j", "--jobs", type=_jobs, metavar="N", help="use N workers, or one for each core if auto")
    add(
        "--timeout",
        type=_seconds,
        metavar="SECONDS",
        help=f"kill a test that takes longer (default {DEFAULT_TIMEOUT:g}; 0 for no limit)",
    )


def add_running(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("running").add_argument
    add("--last-failed", "--lf", action="store_true", help="only the tests that last failed")
    add("--update-expectations", action="store_true", help="bring that file in line with this run")
    add("-f", "--failfast", action="store_true", help="stop at the first failure")
    add("-c", "--catch", action="store_true", help="on Ctrl-C, finish the test and sum up")
    add("--locals", action="store_true", help="show local variables in tracebacks")


def add_reporting(parser: argparse.ArgumentParser, events: ReportKind = EVENTS) -> None:
    parser.set_defaults(report_kinds=(events, JUNIT, PAGE))
    add = parser.add_argument_group("reporting").add_argument
    for flags, level, text in (
        (("-v", "--verbose"), 2, "a line for each test"),
        (("-q", "--quiet"), 0, "only failures and the summary"),
    ):
        add(*flags, dest="verbosity", action="store_const", const=level, default=1, help=text)
    add("-b", "--buffer", action="store_true", help="show a test's output only if it fails")
    add("--durations", type=_count, metavar="N", help="list the N slowest tests, or all for 0")
    add(events.flag, type=events.at, metavar="FILE", help="write every event, as JSON Lines")
    add(JUNIT.flag, type=JUNIT.at, metavar="FILE", help="write JUnit XML")
    add(PAGE.flag, type=PAGE.at, metavar="FILE", help="write a page that needs no other file")
    add(
        "--baseline",
        type=Path,
        action="append",
        default=[],
        metavar="EVENTS",
        help="show on that page what has changed since this earlier run",
    )


def add_all(parser: argparse.ArgumentParser) -> None:
    add_selection(parser)
    add_workers(parser)
    add_running(parser)
    add_reporting(parser)


def parse(parser: argparse.ArgumentParser, words: Sequence[str]) -> argparse.Namespace:
    """Parse a command line, and invalidate the reports that it names even if it is wrong.

    The parser's default for ``report_kinds`` says which options name reports.
    """
    kinds = parser.get_default("report_kinds") or ()
    try:
        arguments = parser.parse_intermixed_args(words)
    except SystemExit as stop:
        if stop.code:  # After --help, the reports are still current.
            invalidate_reports(words, kinds)
        raise
    invalidate_reports(words, kinds)
    arguments.command_line = list(words)
    return arguments


@contextlib.contextmanager
def exiting_on_error(parser: argparse.ArgumentParser) -> Iterator[None]:
    """End the program with one line, and no traceback, on a misuse or a full disk."""
    try:
        yield
    except UsageError as error:
        parser.exit(EXIT_BAD_USAGE, f"{parser.prog}: error: {error}\n")
    except BrokenPipeError:  # As after `| head`.
        _discard_stdout()
        parser.exit(EXIT_FAILED)
    except OSError as error:
        if error.errno not in _NO_ROOM:
            raise
        _discard_stdout()
        target = error.filename or "the output or a temporary file"
        parser.exit(
            EXIT_FAILED, f"{parser.prog}: error: Cannot write {target}: {error.strerror}.\n"
        )


def _discard_stdout() -> None:
    """Keep Python from failing again when it flushes stdout at exit."""
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def request_from(arguments: argparse.Namespace) -> Request:
    """Return what the environment asks for, as the flags override it."""
    given: dict[str, Any] = {
        name: settings.parse_number(value, f"--{name}")
        for name in ("seed", "sample")
        if (value := getattr(arguments, name)) is not None
    }
    options = settings.run_config()._replace(**given)
    lists = arguments.keywords, arguments.device, arguments.dtype, arguments.op
    return Request(
        Selection(*map(tuple, lists), needs_op=arguments.sample is not None),  # type: ignore[misc, arg-type]
        options._replace(expectations=arguments.expectations or options.expectations),
        failfast=getattr(arguments, "failfast", False),
        updates_expectations=getattr(arguments, "update_expectations", False),
        show_locals=getattr(arguments, "locals", False),
    )


def outputs_from(arguments: argparse.Namespace) -> ReportOptions:
    display = ConsoleOptions(arguments.verbosity, arguments.buffer, arguments.durations)
    if arguments.baseline and not arguments.html:
        raise UsageError("--baseline is for the page. Add --html FILE.")
    files = arguments.events, arguments.junit, arguments.html
    return ReportOptions(display, *files, tuple(arguments.baseline))


def lacks_sample(request: Request, samples: Mapping[str, int]) -> bool:
    """Say whether one sample was asked for, and no test had it."""
    return request.options.sample is not None and samples.keys() == {"unmet"}


def _names(text: str) -> list[str]:
    if names := settings.split_names(text):
        return names
    raise argparse.ArgumentTypeError("expected a comma-separated list of names")


def _count(text: str) -> int:
    if text.isdecimal():
        return int(text)
    raise argparse.ArgumentTypeError(f"expected a whole number, not {text!r}")


def _jobs(text: str) -> int:
    if text == "auto":
        from devtest.runner.resources import default_jobs

        return default_jobs()
    if text.isdecimal() and int(text):
        return int(text)
    raise argparse.ArgumentTypeError(f"expected auto or a number from 1, not {text!r}")


def _shard(text: str) -> tuple[int, int]:
    from devtest.report.reader import MAX_SHARDS

    index, _, count = (part.strip() for part in text.partition("/"))
    if index.isdecimal() and count.isdecimal() and 1 <= int(index) <= int(count) <= MAX_SHARDS:
        return int(index), int(count)
    raise argparse.ArgumentTypeError(
        f"expected I/N, with I from 1 to N and N at most {MAX_SHARDS}, not {text!r}"
    )


def _seconds(text: str) -> float:
    try:
        if 0 <= float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"expected a number of seconds, not {text!r}")
