"""Show each test under its template, with its parameters and why it is skipped. None is run."""

import argparse
import sys

from devtest._base.events import Event, TestDescription, TestFinished, to_json
from devtest.cli import options
from devtest.report.console import Display
from devtest.report.listing import format_listing
from devtest.report.reports import Outputs
from devtest.runner.supervisor.discovery import discover
from devtest.runner.supervisor.run import Supervisor


def declare(parser: argparse.ArgumentParser) -> None:
    options.add_paths(parser)
    parser.add_argument("--json", action="store_true", help="print one JSON object for each test")
    options.add_selection(parser)
    options.add_workers(parser)


def run(arguments: argparse.Namespace) -> int:
    tests: list[TestDescription] = []

    def keep(event: Event) -> None:
        if type(event) is TestDescription:
            tests.append(event)
        elif type(event) is TestFinished and event.outcome == "skipped":  # A whole file.
            file, name = event.file, event.name
            tests.append(TestDescription(file, name, name, file, {}, event.outcome, event.reason))

    sources = discover(arguments.paths)
    with Supervisor(sources, arguments) as runner:
        runner.request = runner.request._replace(only_describes=True)
        status = runner.run(sources, Outputs(Display(0, buffer=True, sums_up=False)), [keep])
    order = {source.file: number for number, source in enumerate(sources)}
    tests.sort(key=lambda test: (order[test.file], test.name))
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    lines = map(to_json, tests) if arguments.json else format_listing(tests)
    sys.stdout.writelines(f"{line}\n" for line in lines)
    sys.stdout.flush()
    return status
