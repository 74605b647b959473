"""Noticing that a file which the tests depend on has been saved."""

import os
import time
from collections.abc import Callable, Iterable
from pathlib import Path

from devtest._base.fileio import remove_bytecode

_POLL_SECONDS = 0.02
_SEARCH_SECONDS = 0.5

_Stamp = tuple[int, int, int] | None


class FileWatcher:
    """Polls the test files, and every file of the user's that a worker has read."""

    def __init__(self, find_tests: Callable[[], Iterable[str]]) -> None:
        self._find_tests = find_tests
        self._stamps: dict[str, _Stamp] = {}
        self._test_files: set[str] = set()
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
        new = {os.path.abspath(path) for path in self._find_tests()} - self._test_files
        self._next_search = start + max(_SEARCH_SECONDS, 20 * (time.monotonic() - start))
        self._test_files |= new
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
