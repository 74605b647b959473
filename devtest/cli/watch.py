"""Run tests, and run them again, failures first, whenever a file that they read is saved."""

import argparse
import contextlib
import sys

from devtest._base import events
from devtest._base.fileio import display_path
from devtest.cli import options
from devtest.errors import UsageError
from devtest.report.files import invalidate_reports
from devtest.runner.supervisor.run import Supervisor, discover
from devtest.runner.supervisor.watcher import FileWatcher


def declare(parser: argparse.ArgumentParser) -> None:
    options.add_paths(parser)
    options.add_all(parser)


def run(arguments: argparse.Namespace) -> int:
    """Return the status of the last run, once Ctrl-C has been pressed."""
    files, config = discover(arguments.paths), options.make_config(arguments)

    def find_tests() -> list[str]:
        nonlocal files
        with contextlib.suppress(UsageError):  # An editor may remove a file while it saves.
            files = discover(arguments.paths)
        return [file.path for file in files]

    watcher = FileWatcher(find_tests)
    with Supervisor(files, config._replace(watches=True)) as supervisor:
        status = supervisor.run(files, watcher=watcher)
        while not supervisor.interrupts.count:
            watcher.refresh_data_files()  # First, so that no save after the next line is missed.
            print("Watching for changes. Ctrl-C ends it.", file=sys.stderr, flush=True)
            changed = watcher.wait(is_interrupted=lambda: supervisor.interrupts.count)
            if supervisor.interrupts.count:
                break
            print(
                f"\nChanged: {', '.join(map(display_path, changed[:5]))}",
                file=sys.stderr,
                flush=True,
            )
            invalidate_reports(arguments.command_line, arguments.report_kinds)
            try:
                status = supervisor.run(files, watcher=watcher)
            except UsageError as error:  # Such as a renamed test, which the next save may fix.
                status = events.EXIT_BAD_USAGE
                print(f"error: {error}", file=sys.stderr)
        return status
