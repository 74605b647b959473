"""Run tests on workers. A test that crashes, hangs or poisons its device costs only itself."""

import argparse

from devtest.cli import options
from devtest.runner.supervisor.discovery import discover
from devtest.runner.supervisor.run import run as run_sources


def declare(parser: argparse.ArgumentParser) -> None:
    options.add_paths(parser)
    options.add_all(parser)


def run(arguments: argparse.Namespace) -> int:
    return run_sources(discover(arguments.paths), arguments)
