"""What earlier runs found: how long each test took, and which failed.

It only orders and selects tests, so a record that cannot be read is as good as none.
"""

import dataclasses
import hashlib
import json
import os.path
import sys
from pathlib import Path

from devtest._base import settings
from devtest._base.events import FAILING_OUTCOMES, TestFinished
from devtest._base.fileio import WriteError, write_atomically, writing
from devtest.report.reader import is_duration

VERSION = 1
_UNREADABLE = (
    OSError,
    ValueError,
    LookupError,
    TypeError,
    AttributeError,
    ArithmeticError,
    RecursionError,
)


@dataclasses.dataclass
class FileHistory:
    """The history of one file."""

    seconds: dict[str, float] = dataclasses.field(default_factory=dict)
    failed: set[str] = dataclasses.field(default_factory=set)
    is_broken: bool = False
    """Whether it had a problem that no test stands for, so that all of it is to be run again."""
    uses_dynamo: bool = False

    @property
    def is_red(self) -> bool:
        return self.is_broken or bool(self.failed)

    def note(self, result: TestFinished) -> None:
        if result.outcome == "not_run":
            return
        self.seconds[result.name] = result.seconds
        if result.outcome in FAILING_OUTCOMES:
            self.failed.add(result.name)
        else:
            self.failed.discard(result.name)

    def forget_all_but(self, names: set[str]) -> None:
        """Drop the tests that no longer exist."""
        self.failed &= names
        self.seconds = {name: seconds for name, seconds in self.seconds.items() if name in names}


class History:
    """One small file for each file of tests, so that a run reads and writes only its own."""

    def __init__(self) -> None:
        self._folder = Path(settings.text(settings.CACHE_KEY) or ".devtest_cache").absolute()

    def load(self, file: str) -> FileHistory:
        try:
            stored = json.loads(self._path(file).read_bytes())
            seconds = {name: micros / 1e6 for name, micros in stored["microseconds"].items()}
            if stored["version"] == VERSION and all(map(is_duration, seconds.values())):
                return FileHistory(
                    seconds,
                    set(map(str, stored["failed"])),
                    bool(stored["is_broken"]),
                    bool(stored["uses_dynamo"]),
                )
        except _UNREADABLE:
            pass
        return FileHistory()

    def save(self, records: dict[str, FileHistory]) -> None:
        try:
            if records and not os.path.exists(self._folder):
                with writing(self._folder):
                    self._folder.mkdir(parents=True, exist_ok=True)
                write_atomically(self._folder / ".gitignore", b"*\n")
            for file, record in records.items():
                stored = {
                    "version": VERSION,
                    "file": file,
                    "is_broken": record.is_broken,
                    "uses_dynamo": record.uses_dynamo,
                    "failed": sorted(record.failed),
                    "microseconds": {name: int(s * 1e6) for name, s in record.seconds.items()},
                }
                write_atomically(self._path(file), json.dumps(stored).encode())
        except WriteError as error:
            print(
                f"Timings and failures are not kept. {error} Set {settings.CACHE_KEY} to a "
                "folder that can be written.",
                file=sys.stderr,
            )

    def _path(self, file: str) -> Path:
        digest = hashlib.sha256(file.encode(errors="surrogateescape")).hexdigest()
        return self._folder / f"{digest[:20]}.json"
