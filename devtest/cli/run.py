"""Run tests on workers. If a test crashes, hangs or breaks its device, the others still run."""

import argparse

from devtest.cli import options
from devtest.runner.supervisor.run import discover, run_on_workers


def declare(parser: argparse.ArgumentParser) -> None:
    options.add_paths(parser)
    options.add_all(parser)


def run(arguments: argparse.Namespace) -> int:
    return run_on_workers(discover(arguments.paths), options.make_config(arguments))
