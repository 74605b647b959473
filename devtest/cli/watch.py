"""Run tests, and run them again, failures first, whenever a file that they read is saved."""

import argparse
import contextlib
import os
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from devtest._base import events
from devtest._base.fileio import display_path, remove_bytecode
from devtest.cli import options
from devtest.errors import UsageError
from devtest.report.files import invalidate_reports
from devtest.runner.supervisor.run import discover, start_supervisor

_POLL_SECONDS = 0.02
_SEARCH_SECONDS = 0.5

_Stamp = tuple[int, int, int] | None
"""A file's modification time, size and inode, or None if it is missing."""


def declare(parser: argparse.ArgumentParser) -> None:
    options.add_paths(parser)
    options.add_all(parser)


def run(arguments: argparse.Namespace) -> int:
    """Return the status of the last run, once Ctrl-C has been pressed."""
    watcher, config = FileWatcher(arguments.paths), options.make_config(arguments)
    with start_supervisor(watcher.test_files, config._replace(watches=True)) as supervisor:
        supervisor.watcher = watcher
        status = supervisor.run(watcher.test_files)
        while not supervisor.is_interrupted:
            watcher.refresh_data_files()  # First, so that no save after the next line is missed.
            print("Watching for changes. Ctrl-C ends it.", file=sys.stderr, flush=True)
            changed = watcher.wait(is_interrupted=lambda: supervisor.is_interrupted)
            if supervisor.is_interrupted:
                break
            names = ", ".join(map(display_path, changed[:5]))
            print(f"\nChanged: {names}", file=sys.stderr, flush=True)
            invalidate_reports(arguments.command_line, arguments.report_kinds)
            try:
                status = supervisor.run(watcher.test_files)
            except UsageError as error:  # Such as a renamed test, which the next save may fix.
                status = events.EXIT_BAD_USAGE
                print(f"error: {error}", file=sys.stderr)
        return status


class FileWatcher:
    """Polls the test files, and every file of the user's that a worker has read."""

    def __init__(self, targets: Sequence[str]) -> None:
        self._targets, self.test_files = targets, discover(targets)
        self._stamps: dict[str, _Stamp] = {}
        self._test_paths: set[str] = set()
        self._code: set[str] = set()
        self._changed: set[str] = set()
        self._run_started = time.time_ns()
        self._next_search = self._next_poll = 0.0
        self._search()
        self._changed.clear()

    def add(self, path: str) -> None:
        """Watch a file. One that is newer than the run counts as data: a test may have made it."""
        if path not in self._stamps and os.path.isfile(path) and (stamp := _stamp(path)):
            self._stamps[path] = stamp
            if path.endswith(".py") and stamp[0] < self._run_started:
                self._code.add(path)

    def code_changed(self) -> bool:
        """During a run, say whether code has changed. Data is ignored, since tests may write it."""
        if (start := time.monotonic()) >= self._next_poll:
            self._poll(self._code)
            self._next_poll = start + max(_POLL_SECONDS, 20 * (time.monotonic() - start))
        return bool(self._changed)

    def refresh_data_files(self) -> None:
        """After a run, ignore the changes to data files so far, since tests may have made them."""
        for path in self._stamps.keys() - self._code:
            if stamp := _stamp(path):
                self._stamps[path] = stamp
            else:
                del self._stamps[path]

    def wait(self, is_interrupted: Callable[[], object]) -> list[str]:
        """Wait until files have changed and are no longer changing, and return them."""
        while not is_interrupted():
            start = time.monotonic()
            is_changing = self._poll(self._stamps) | self._search()
            if self._changed and not is_changing:
                break
            # In a large project, polling must not take a core.
            time.sleep(max(_POLL_SECONDS, 5 * (time.monotonic() - start)))
        changed, self._changed = sorted(self._changed), set()
        for path in changed:
            remove_bytecode(Path(path))
        self._run_started = time.time_ns()
        return changed

    def _poll(self, paths: Iterable[str]) -> bool:
        changed = {path: stamp for path in paths if (stamp := _stamp(path)) != self._stamps[path]}
        self._stamps.update(changed)
        self._changed.update(changed)
        return bool(changed)

    def _search(self) -> bool:
        """Look for new test files, unless the last search was recent."""
        if (start := time.monotonic()) < self._next_search:
            return False
        with contextlib.suppress(UsageError):  # An editor may remove a file while it saves.
            self.test_files = discover(self._targets)
        new = {os.path.abspath(file.path) for file in self.test_files} - self._test_paths
        self._next_search = start + max(_SEARCH_SECONDS, 20 * (time.monotonic() - start))
        self._test_paths |= new
        self._code |= new
        self._changed |= new
        self._stamps.update({path: _stamp(path) for path in new})
        return bool(new)


def _stamp(path: str) -> _Stamp:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_mtime_ns, status.st_size, status.st_ino
