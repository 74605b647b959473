"""The timings file, by which shards are balanced."""

import json
import math
from collections import defaultdict
from pathlib import Path

from devtest.atomic import write_atomically
from devtest.errors import UsageError
from devtest.events import Ended, Event, Result
from devtest.report.stream import read_events

VERSION = 1


class Timings:
    """Listens to a run, and at its end writes the seconds of each test to ``path``."""

    def __init__(self, path: Path | None = None) -> None:
        self._path = path
        self.files: defaultdict[str, dict[str, float]] = defaultdict(dict)

    def __call__(self, event: Event) -> None:
        if type(event) is Result and event.outcome != "not_run":
            self.files[event.file][event.name] = round(event.seconds, 5)
        elif type(event) is Ended and self._path:
            text = json.dumps({"version": VERSION, "files": self.files}, indent=0, sort_keys=True)
            write_atomically(self._path, f"{text}\n".encode())


def read_timings(path: Path) -> dict[str, dict[str, float]]:
    """Read a timings file, or take the timings from a stream of events."""
    try:
        data = path.read_bytes()
        if b'"began"' in data.lstrip().partition(b"\n")[0]:
            timings = Timings()
            for event in read_events(path):
                timings(event)
            return timings.files
        stored = json.loads(data)
        if stored["version"] != VERSION:
            raise UsageError(
                f"{path} has version {stored['version']!r}. This devtest reads {VERSION}."
            )
        files: dict[str, dict[str, float]] = stored["files"]
        for tests in files.values():
            for name, seconds in tests.items():
                if type(seconds) not in (int, float) or not 0 <= seconds < math.inf:
                    raise ValueError(f"{name} takes {seconds!r} seconds")
        return files
    except OSError as error:
        raise UsageError(f"Cannot read the timings in {path}: {error.strerror}.") from None
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise UsageError(
            f"{path} is not a timings file ({error}). Make one with `devtest report --timings`."
        ) from None
