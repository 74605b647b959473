"""What earlier runs found: how long each test took, and which tests failed.

The history only orders and selects tests, so a file that cannot be read is treated as missing.
"""

import contextlib
import dataclasses
import hashlib
import json
import os.path
import sys
from collections.abc import Collection
from pathlib import Path

from devtest._base import settings
from devtest._base.events import FAILING_OUTCOMES, TestFinished
from devtest._base.fileio import WriteError, write_atomically, writing
from devtest.report.reader import is_duration

VERSION = 1


@dataclasses.dataclass
class FileHistory:
    """The history of one test file."""

    seconds: dict[str, float] = dataclasses.field(default_factory=dict)
    failed: set[str] = dataclasses.field(default_factory=set)
    had_session_error: bool = False
    """Whether it had an error outside any test. ``--last-failed`` then runs the whole file."""
    lazy_imports: dict[str, bool] = dataclasses.field(default_factory=dict)
    """Whether it needs each of torch's slow optional parts."""

    @property
    def has_failed(self) -> bool:
        return self.had_session_error or bool(self.failed)

    def record(self, result: TestFinished) -> None:
        if result.outcome == "not_run":
            return
        self.seconds[result.name] = result.seconds
        if result.outcome in FAILING_OUTCOMES:
            self.failed.add(result.name)
        else:
            self.failed.discard(result.name)

    def keep_only(self, names: set[str]) -> None:
        """Forget the tests that no longer exist."""
        self.failed &= names
        self.seconds = {name: seconds for name, seconds in self.seconds.items() if name in names}


class History(dict[str, FileHistory]):
    """The histories of test files by path, each read from the cache folder when first used.

    Each has a small JSON file of its own, so that a run reads and writes only those that it needs.
    Runs on simulated CUDA have files of their own.
    """

    def __init__(self, *, is_simulated: bool = False) -> None:
        self._suffix = ".simulated.json" if is_simulated else ".json"
        self._folder = Path(settings.cache_folder())

    def __missing__(self, path: str) -> FileHistory:
        self[path] = FileHistory()
        with contextlib.suppress(Exception):  # The file may be missing, or hold anything.
            stored = json.loads(self._cache_file(path).read_bytes())
            seconds = {name: micros / 1e6 for name, micros in stored["microseconds"].items()}
            if stored["version"] == VERSION and all(map(is_duration, seconds.values())):
                flags = bool(stored["is_broken"]), dict(stored.get("lazy_imports", {}))
                self[path] = FileHistory(seconds, set(map(str, stored["failed"])), *flags)
        return self[path]

    def save(self, paths: Collection[str]) -> None:
        try:
            if paths and not os.path.exists(self._folder):
                with writing(self._folder):
                    self._folder.mkdir(parents=True, exist_ok=True)
                write_atomically(self._folder / ".gitignore", b"*\n")
            for path in paths:
                history = self[path]
                stored = {
                    "version": VERSION,
                    "file": path,
                    "is_broken": history.had_session_error,
                    "lazy_imports": history.lazy_imports,
                    "failed": sorted(history.failed),
                    "microseconds": {name: int(s * 1e6) for name, s in history.seconds.items()},
                }
                write_atomically(self._cache_file(path), json.dumps(stored).encode())
        except WriteError as error:
            print(
                f"Timings and failures are not kept. {error} Set {settings.CACHE_KEY} to a "
                "folder that can be written.",
                file=sys.stderr,
            )

    def _cache_file(self, path: str) -> Path:
        digest = hashlib.sha256(path.encode(errors="surrogateescape")).hexdigest()
        return self._folder / f"{digest[:20]}{self._suffix}"
