"""Merge the event streams of a run's shards. It fails if one is red, missing or doubled."""

import argparse
from pathlib import Path

from devtest import settings
from devtest.report.merging import Merger
from devtest.report.reports import Reports
from devtest.report.stream import read_events
from devtest.runner import options


def declare(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("streams", nargs="+", type=Path, metavar="EVENTS", help="from --events")
    parser.add_argument(
        "--timings", dest="new_timings", type=Path, metavar="FILE", help="write timings for --shard"
    )
    options.add_reporting(parser)
    parser.set_defaults(verbosity=0, buffer=True)


def run(arguments: argparse.Namespace) -> int:
    outputs = options.outputs_from(arguments)._replace(timings=arguments.new_timings)
    options.refuse_overwriting(outputs, arguments.streams)
    seed = getattr(next(read_events(arguments.streams[0]), None), "seed", settings.SEED)
    with Reports(outputs, seed=seed, jobs=0) as reports:
        merger = Merger(reports)
        for path in arguments.streams:
            merger.add(path)
        return merger.conclude()
