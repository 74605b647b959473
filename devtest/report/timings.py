"""The timings file, by which shards are balanced."""

import json
import reprlib
from collections import defaultdict
from pathlib import Path
from typing import Any

from devtest._base.events import Event, RunFinished, TestFinished
from devtest.errors import UsageError
from devtest.report.files import EVENTS
from devtest.report.reader import is_duration, read_events, reading

VERSION = 1
_LARGEST_FILE = 2**27


class Timings:
    """Listens to a run, and notes the seconds of each test."""

    def __init__(self) -> None:
        self.files: defaultdict[str, dict[str, float]] = defaultdict(dict)

    def __call__(self, event: Event) -> None:
        if type(event) is TestFinished and event.outcome != "not_run":
            self.files[event.file][event.name] = round(event.seconds, 5)

    def render(self, end: RunFinished) -> bytes:
        text = json.dumps({"version": VERSION, "files": self.files}, indent=0, sort_keys=True)
        return f"{text}\n".encode()


def read_timings(path: Path) -> dict[str, dict[str, float]]:
    """Read a timings file, or take the timings from a file of events."""
    with reading(path):
        if path.is_file() and EVENTS.recognizes(path):
            timings = Timings()
            for event in read_events(path):
                timings(event)
            return timings.files
        with path.open("rb") as file:
            data = file.read(_LARGEST_FILE + 1)
    try:
        if len(data) > _LARGEST_FILE:
            raise ValueError("it is larger than 128 MiB")
        return _files_of(json.loads(data)) if data.strip() else {}
    except (ValueError, RecursionError) as error:
        raise UsageError(
            f"{path} is not a timings file ({error}). Make one with `devtest report --timings`."
        ) from None


def _files_of(stored: Any) -> dict[str, dict[str, float]]:
    if type(stored) is not dict or not stored.keys() >= {"version", "files"}:
        raise ValueError("expected an object with the keys `version` and `files`")
    if stored["version"] != VERSION:
        version = reprlib.repr(stored["version"])
        raise ValueError(f"it has version {version}, and this devtest reads {VERSION}")
    files: dict[str, dict[str, float]] = stored["files"]
    if type(files) is not dict or any(type(tests) is not dict for tests in files.values()):
        raise ValueError("`files` must be {FILE: {TEST: SECONDS}}")
    for tests in files.values():
        for name, seconds in tests.items():
            if not is_duration(seconds):
                raise ValueError(f"{name[:200]} takes {reprlib.repr(seconds)} seconds")
    return files
