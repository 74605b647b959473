"""The timings file, which records how long each test took so that shards can be balanced."""

import contextlib
import json
import reprlib
from collections import defaultdict
from pathlib import Path
from typing import Any

from devtest._base import parsing
from devtest._base.events import Event, RunFinished, TestFinished
from devtest._base.parsing import ParseError
from devtest.errors import UsageError
from devtest.report.files import EVENTS, ReportKind
from devtest.report.reader import explain_read_errors, is_duration, read_events

VERSION = 1


class TimingsReport:
    """A listener that collects the seconds of each test that ran."""

    def __init__(self) -> None:
        self.files: defaultdict[str, dict[str, float]] = defaultdict(dict)

    def __call__(self, event: Event) -> None:
        if type(event) is TestFinished and event.outcome != "not_run":
            self.files[event.file][event.name] = round(event.seconds, 5)

    def render(self, end: RunFinished) -> bytes:
        text = json.dumps({"version": VERSION, "files": self.files}, indent=0, sort_keys=True)
        return f"{text}\n".encode()


def read_timings(path: Path) -> dict[str, dict[str, float]]:
    """Return ``{file: {test: seconds}}`` from a timings file or from an event stream."""
    with explain_read_errors(path):
        if path.is_file() and EVENTS.recognizes(path):
            timings = TimingsReport()
            for event in read_events(path):
                timings(event)
            return timings.files
        try:
            data = parsing.read_bytes(path)
            return _validate(parsing.parse_json(data)) if data.strip() else {}
        except ParseError as error:
            raise UsageError(
                f"{path} is not a timings file ({error.problem}). "
                "Make one with `devtest report --timings`."
            ) from None


def _validate(stored: Any) -> dict[str, dict[str, float]]:
    if type(stored) is not dict or not stored.keys() >= {"version", "files"}:
        raise ParseError("expected an object with the keys `version` and `files`")
    if stored["version"] != VERSION:
        version = reprlib.repr(stored["version"])
        raise ParseError(f"it has version {version}, and this devtest reads {VERSION}")
    files: dict[str, dict[str, float]] = stored["files"]
    if type(files) is not dict or any(type(tests) is not dict for tests in files.values()):
        raise ParseError("`files` must be {FILE: {TEST: SECONDS}}")
    for tests in files.values():
        for name, seconds in tests.items():
            if not is_duration(seconds):
                raise ParseError(f"{name[:200]} takes {reprlib.repr(seconds)} seconds")
    return files


def _is_timings_file(path: Path) -> bool:
    with contextlib.suppress(UsageError):
        return not EVENTS.recognizes(path) and read_timings(path) is not None
    return False


TIMINGS = ReportKind("--timings", "a timings file", _is_timings_file)
