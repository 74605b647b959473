"""The command ``devtest report``."""

import argparse
import itertools
import sys
from pathlib import Path

from devtest._base import settings
from devtest._base.events import RunStarted
from devtest.cli import options
from devtest.report.files import JUNIT, MERGED_EVENTS, PAGE, check_files
from devtest.report.reader import TIMINGS, check_timings_file, read_events
from devtest.report.reporter import RunReporter, StreamMerger
from devtest.runner.session import report_files


def add_report_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("streams", nargs="+", type=Path, metavar="EVENTS", help="from --events")
    text = "write timings for --shard"
    parser.add_argument("--timings", dest="new_timings", type=TIMINGS.at, metavar="FILE", help=text)
    options.add_group(parser, "reporting", settings.REPORT_OPTIONS)
    parser.set_defaults(verbosity=0, buffer=True, report_kinds=(MERGED_EVENTS, JUNIT, PAGE))


def report_command(arguments: argparse.Namespace) -> int:
    """Merge the event streams of a run's shards. A failed, missing or repeated shard fails."""
    config = options.make_config(arguments)
    files = report_files(config, MERGED_EVENTS)
    if arguments.new_timings:
        files.append(arguments.new_timings)
    check_files(files, arguments.streams)
    # Each file is read only once, since it may be a pipe.
    streams = [read_events(path) for path in arguments.streams]
    head = list(itertools.islice(streams[0], 1))
    streams[0] = itertools.chain(head, streams[0])
    first = next((event for event in head if type(event) is RunStarted), None)
    seed, simulation = (first.seed, first.simulation) if first else (settings.SEED, "")
    if arguments.new_timings:
        check_timings_file(arguments.new_timings, is_simulated=bool(simulation))
    argv = [sys.argv[0], "report", *arguments.command_line]
    with RunReporter(
        config._replace(seed=seed), files, argv=argv, simulation=simulation
    ) as reports:
        merger = StreamMerger(reports)
        for path, events in zip(arguments.streams, streams, strict=True):
            merger.add(path, events)
        return merger.finish()
