"""The files that reports are written to, and two safety rules for them.

A report overwrites only a report of the same kind, so that a file name in the wrong place on a
command line destroys nothing. And until a command has finished, each of its files holds a failing
placeholder, so that CI cannot mistake an earlier run's report for this one's.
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

_HEAD_SIZE = 2**16
_INPUT_FLAGS = ("--baseline", "--timings")
_UNFINISHED = "The run has not ended, or it stopped before it could write its report."


class ReportKind(NamedTuple):
    """A report format, and the option that asks for it."""

    flag: str
    description: str
    recognizes: Callable[[Path], bool]
    """Returns whether a file holds such a report, written by this release or an earlier one."""
    placeholder: Callable[[], str] | None = None
    """Returns a failing report. A format that cannot pass or fail needs none."""

    def at(self, name: str) -> "ReportFile":
        # The path is absolute because a test may change the directory.
        return ReportFile(self, Path(name).absolute())


class ReportFile(NamedTuple):
    """The file of one report. Each method raises ``WriteError`` if the path cannot be used."""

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
        """Raise unless the path is new, an empty file, a stream, or a report of this kind."""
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
        """Empty the file and open it, for a report that is written incrementally."""
        self._prepare()
        with writing(self.path):
            return open_for_writing(self.path)

    def invalidate(self) -> None:
        """Replace the report with the placeholder. If the disk is full, empty the file."""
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
    """Raise ``UsageError`` if a report would overwrite another, an input, or an unrelated file."""
    taken: dict[object, ReportFile] = {}
    for file in files:
        other = file if file.is_stream else taken.setdefault(_file_identity(file.path), file)
        if other != file:
            raise UsageError(
                f"{other.kind.flag} and {file.kind.flag} both name {file.path}. "
                "Give each a file of its own."
            )
    for path in inputs:
        if _file_identity(path) in taken:
            raise UsageError(f"{path} is an input, and would be overwritten. Choose another name.")
    for file in taken.values():
        file.check()


def invalidate_reports(words: Sequence[str], kinds: Iterable[ReportKind]) -> None:
    """Put a placeholder in each existing report that the command line ``words`` names.

    This runs before the options are parsed, so it accepts invalid ones and never raises. A file
    that cannot be written is reported later, when the command opens it.
    """
    outputs = {kind.flag: kind for kind in kinds if kind.placeholder}
    parser = argparse.ArgumentParser(add_help=False)
    for flag in (*outputs, *_INPUT_FLAGS):
        parser.add_argument(flag, dest=flag, nargs="?", action="append", default=[])
    parsed, other_words = parser.parse_known_args(words)
    names = {flag: list(filter(None, values)) for flag, values in vars(parsed).items()}
    inputs = [name for flag in _INPUT_FLAGS for name in names[flag]]
    for file in (kind.at(names[flag][-1]) for flag, kind in outputs.items() if names[flag]):
        with contextlib.suppress(WriteError):
            if not file.holds_report():
                continue
            if file.kind is MERGED_EVENTS and _is_one_of(file, other_words):
                continue  # It is also an input, which the command refuses to overwrite.
            if file.kind in (EVENTS, MERGED_EVENTS) and _is_one_of(file, inputs):
                _remove_last_event(file)
            else:
                file.invalidate()


def _is_one_of(file: ReportFile, names: Iterable[str]) -> bool:
    return _file_identity(file.path) in map(_file_identity, names)


def _remove_last_event(file: ReportFile) -> None:
    """Remove ``RunFinished``, so that the events no longer pass but still serve as an input."""
    with writing(file.path):
        lines = file.path.read_bytes().splitlines(keepends=True)
    file.write(b"".join(line for line in lines if not line.startswith(b'{"event": "ended"')))


def _file_identity(path: str | Path) -> object:
    """Return a value that is equal for all names of one file, whether or not it exists."""
    try:
        status = os.stat(path)
    except OSError:
        return os.path.realpath(path)
    return status.st_dev, status.st_ino


# The kinds of report: how each is recognized, and its placeholder.


def _read_head(path: Path) -> str:
    with path.open("rb") as file:
        return file.read(_HEAD_SIZE).decode("utf-8-sig", "replace").lstrip()


def _is_blank(path: Path) -> bool:
    return path.stat().st_size <= _HEAD_SIZE and not _read_head(path)


def _starts_with(pattern: str) -> Callable[[Path], bool]:
    return lambda path: bool(re.match(pattern, _read_head(path)))


def _is_junit(path: Path) -> bool:
    """Accept any tool's JUnit XML, since a project may write the same file with pytest too."""
    from xml.etree import ElementTree

    with path.open("rb") as file, contextlib.suppress(SyntaxError, ValueError, LookupError):
        _, root = next(ElementTree.iterparse(file, ["start"]))
        return root.tag in ("testsuites", "testsuite")
    return False


def _junit_placeholder() -> str:
    counts = 'name="devtest" tests="1" failures="0" errors="1"'
    return (
        f'<?xml version="1.0" encoding="utf-8"?>\n<testsuites {counts}>'
        f'<testsuite {counts} skipped="0"><testcase classname="devtest" name="run">'
        f'<error message="{_UNFINISHED}" type="RuntimeError" /></testcase></testsuite></testsuites>'
    )


def _events_placeholder(argv: list[str] | None = None) -> str:
    return to_json(RunStarted(time.time(), argv or sys.argv, settings.SEED, jobs=0))


def _diff_placeholder() -> str:
    names = {"version": 1, "reference": "", "candidate": ""}
    verdict = {"passed": False, "is_ordered": False, "notes": [_UNFINISHED]}
    return json.dumps({**names, **verdict, "first_divergence": None, "tensors": []})


def _page_kind(description: str, title: str, pattern: str) -> ReportKind:
    """Describe an HTML report. ``pattern`` matches the end of its title, and what follows."""
    head = r'<!doctype html>\s*<html lang="en">\s*(<head>\s*)?(<meta [^>]*>\s*)+<title>[^<]*'
    placeholder = f"<!doctype html><title>{title}</title>The run has not ended"
    recognizes = _starts_with(f"{head}{pattern}|{placeholder}")
    return ReportKind("--html", description, recognizes, lambda: f"{placeholder}.")


_FIRST_EVENT = r'\{(.*,)? *"event" *: *"began"'

JUNIT = ReportKind("--junit", "a JUnit report", _is_junit, _junit_placeholder)
EVENTS = ReportKind("--events", "a file of events", _starts_with(_FIRST_EVENT), _events_placeholder)
MERGED_EVENTS = ReportKind(
    "--events",
    "a file of events that `devtest report` wrote",
    # A run's own event stream is an input of this command, and must never be overwritten.
    _starts_with(rf'{_FIRST_EVENT}.*?"argv": \["[^"]*", "report"'),
    lambda: _events_placeholder(["devtest", "report"]),
)
PAGE = _page_kind("the page of a devtest run", "devtest", " &middot; devtest</title>")
RUN_REPORTS = (EVENTS, JUNIT, PAGE)
DIFF_JSON = ReportKind(
    "--json",
    "the JSON of `devtest diff`",
    _starts_with(r'\{\s*"version": \d+,\s*"reference": ".*",\s*"candidate": ".*",\s*"passed"'),
    _diff_placeholder,
)
_DIFF_PAGE_PATTERN = r" against [^<]*</title>\s*<style>\s*:root [^}]*--lone:"
DIFF_PAGE = _page_kind("the page of `devtest diff`", "devtest diff", _DIFF_PAGE_PATTERN)
