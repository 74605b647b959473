"""The files that reports are written to: which ones may be replaced, and by what.

A report replaces only a report of its own kind, so a file name in the wrong place on a command
line costs nothing. Until a command has finished, each of its files holds a failing placeholder.
"""

import argparse
import contextlib
import json
import os
import re
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import BinaryIO, NamedTuple

from devtest._base import settings
from devtest._base.events import RunStarted, to_json
from devtest._base.fileio import WriteError, is_stream, open_for_writing, write_atomically, writing
from devtest.errors import UsageError

_HEAD_BYTES = 2**16
_UNFINISHED = "The run has not ended, or it stopped before it could write its report."


class ReportKind(NamedTuple):
    """A format, and the option that asks for it."""

    flag: str
    description: str
    recognizes: Callable[[Path], bool]
    """Says whether a file holds such a report, from this release or an earlier one."""
    placeholder: Callable[[], str] | None = None
    """Returns a report that does not pass. A kind that has no verdict needs none."""

    def at(self, name: str) -> "ReportFile":
        # The path is absolute because a test may change the directory.
        return ReportFile(self, Path(name).absolute())


class ReportFile(NamedTuple):
    """Where one report goes. Each method raises ``WriteError`` if it cannot go there."""

    kind: ReportKind
    path: Path

    @property
    def is_stream(self) -> bool:
        with writing(self.path):
            return is_stream(self.path)

    def holds_report(self) -> bool:
        with writing(self.path):
            return not self.is_stream and self.path.is_file() and self.kind.recognizes(self.path)

    def check(self) -> None:
        """Refuse a path that holds anything but a report of this kind, or nothing."""
        path, kind = self.path, self.kind
        if self.is_stream or self.holds_report():
            return
        if path.is_dir():
            problem = "it is a folder"
        elif path.suffix == ".py":  # Even an empty one matters, such as __init__.py.
            problem = "it is a Python file"
        elif path.exists() and not (path.is_file() and _is_blank(path)):
            problem = f"it exists and is not {kind.description}, so it is not replaced"
        else:
            return
        raise WriteError(path, f"{problem}. Put the report's own file name after {kind.flag}.")

    def write(self, data: bytes) -> None:
        self._prepare()
        write_atomically(self.path, data)

    def open(self) -> BinaryIO:
        """Return the emptied file, for a report that is written bit by bit."""
        self._prepare()
        with writing(self.path):
            return open_for_writing(self.path)

    def invalidate(self) -> None:
        """Replace the report by the placeholder, or by nothing if there is no room for that."""
        if self.is_stream or not self.kind.placeholder:
            return
        try:
            self.write(f"{self.kind.placeholder()}\n".encode())
        except WriteError:
            if self.holds_report():
                with contextlib.suppress(OSError):
                    os.truncate(self.path, 0)
            raise

    def _prepare(self) -> None:
        self.check()
        with writing(self.path):
            if not self.path.parent.exists():
                self.path.parent.mkdir(parents=True, exist_ok=True)


def check_files(files: Iterable[ReportFile], inputs: Iterable[str | Path] = ()) -> None:
    """Refuse files that are in use: by another report, as an input, or by anything else."""
    taken: dict[object, ReportFile] = {}
    for file in files:
        if not file.is_stream and (other := taken.setdefault(identity(file.path), file)) != file:
            raise UsageError(
                f"{other.kind.flag} and {file.kind.flag} both name {file.path}. "
                "Give each a file of its own."
            )
    for path in inputs:
        if identity(path) in taken:
            raise UsageError(f"{path} is an input, and would be overwritten. Choose another name.")
    for file in taken.values():
        file.check()


def identity(path: str | Path) -> object:
    """Return a value that is equal for all names of one file, whether or not it exists."""
    try:
        status = os.stat(path)
    except OSError:
        return os.path.realpath(path)
    return status.st_dev, status.st_ino


def _head(path: Path) -> str:
    with path.open("rb") as file:
        return file.read(_HEAD_BYTES).decode("utf-8-sig", "replace").lstrip()


def _is_blank(path: Path) -> bool:
    return path.stat().st_size <= _HEAD_BYTES and not _head(path)


def _starts_with(pattern: str) -> Callable[[Path], bool]:
    return lambda path: bool(re.match(pattern, _head(path)))


def _is_junit(path: Path) -> bool:
    """The XML of other tools counts too, since a project may write it with pytest as well."""
    from xml.etree import ElementTree

    with path.open("rb") as file, contextlib.suppress(SyntaxError, ValueError, LookupError):
        _, root = next(ElementTree.iterparse(file, ["start"]))
        return root.tag in ("testsuites", "testsuite")
    return False


def _is_timings(path: Path) -> bool:
    from devtest.report.timings import read_timings

    with contextlib.suppress(UsageError):
        return not EVENTS.recognizes(path) and read_timings(path) is not None
    return False


def _unfinished_junit() -> str:
    counts = 'name="devtest" tests="1" failures="0" errors="1"'
    return (
        f'<?xml version="1.0" encoding="utf-8"?>\n<testsuites {counts}>'
        f'<testsuite {counts} skipped="0"><testcase classname="devtest" name="run">'
        f'<error message="{_UNFINISHED}" type="RuntimeError" /></testcase></testsuite></testsuites>'
    )


def _unfinished_events() -> str:
    return to_json(RunStarted(time.time(), sys.argv, settings.SEED, jobs=0))


def _unfinished_merge() -> str:
    return to_json(RunStarted(time.time(), ["devtest", "report"], settings.SEED, jobs=0))


def _unfinished_diff() -> str:
    names = {"version": 1, "reference": "", "candidate": ""}
    verdict = {"passed": False, "is_ordered": False, "notes": [_UNFINISHED]}
    return json.dumps({**names, **verdict, "first_divergence": None, "tensors": []})


_BEGAN = r'\{(.*,)? *"event" *: *"began"'
_PAGE_HEAD = r'<!doctype html>\s*<html lang="en">\s*(<head>\s*)?(<meta [^>]*>\s*)+<title>[^<]*'
_BARE_PAGE = "<!doctype html><title>{}</title>The run has not ended"

JUNIT = ReportKind("--junit", "a JUnit report", _is_junit, _unfinished_junit)
EVENTS = ReportKind("--events", "a file of events", _starts_with(_BEGAN), _unfinished_events)
MERGED_EVENTS = ReportKind(
    "--events",
    "a file of events that `devtest report` wrote",
    # The events of a run are what this command reads, so they are never its earlier output.
    _starts_with(rf'{_BEGAN}.*?"argv": \["[^"]*", "report"'),
    _unfinished_merge,
)
PAGE = ReportKind(
    "--html",
    "the page of a devtest run",
    _starts_with(rf"{_PAGE_HEAD} &middot; devtest</title>|{_BARE_PAGE.format('devtest')}"),
    lambda: _BARE_PAGE.format("devtest") + ".",
)
RUN_REPORTS = (EVENTS, JUNIT, PAGE)
TIMINGS = ReportKind("--timings", "a timings file", _is_timings)
DIFF_JSON = ReportKind(
    "--json",
    "the JSON of `devtest diff`",
    _starts_with(r'\{\s*"version": \d+,\s*"reference": ".*",\s*"candidate": ".*",\s*"passed"'),
    _unfinished_diff,
)
DIFF_PAGE = ReportKind(
    "--html",
    "the page of `devtest diff`",
    _starts_with(
        rf"{_PAGE_HEAD} against [^<]*</title>\s*<style>\s*:root [^}}]*--lone:"
        rf"|{_BARE_PAGE.format('devtest diff')}"
    ),
    lambda: _BARE_PAGE.format("devtest diff") + ".",
)


_EARLIER_RUN_FLAGS = ("--baseline", "--timings")


def invalidate_reports(words: Sequence[str], kinds: Iterable[ReportKind]) -> None:
    """Put a placeholder in each existing report that a command line names, even a wrong one.

    Nothing is raised. A file that cannot be written is reported when the command opens it.
    """
    if not any(word.startswith("--") for word in words):
        return
    outputs = {kind.flag: kind for kind in kinds if kind.placeholder}
    parser = argparse.ArgumentParser(add_help=False)
    for flag in (*outputs, *_EARLIER_RUN_FLAGS):
        parser.add_argument(flag, dest=flag, nargs="?", action="append", default=[])
    parsed, other_words = parser.parse_known_args(words)
    names = {flag: list(filter(None, values)) for flag, values in vars(parsed).items()}
    earlier_runs = [name for flag in _EARLIER_RUN_FLAGS for name in names[flag]]
    for file in (kind.at(names[flag][-1]) for flag, kind in outputs.items() if names[flag]):
        with contextlib.suppress(WriteError):
            if not file.holds_report():
                continue
            if file.kind is MERGED_EVENTS and _is_among(file, other_words):
                continue  # It is also an input, which the command refuses to overwrite.
            if file.kind in (EVENTS, MERGED_EVENTS) and _is_among(file, earlier_runs):
                _remove_verdict(file)
            else:
                file.invalidate()


def _is_among(file: ReportFile, names: Iterable[str]) -> bool:
    return identity(file.path) in map(identity, names)


def _remove_verdict(file: ReportFile) -> None:
    """Keep the results, which this run has yet to read. Without its end, a stream is red."""
    with writing(file.path):
        lines = file.path.read_bytes().splitlines(keepends=True)
    file.write(b"".join(line for line in lines if not line.startswith(b'{"event": "ended"')))
