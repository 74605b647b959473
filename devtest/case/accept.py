"""Accepting new output: writing it to the literal or the file that holds the expectation.

One place can hold one text. If a run gives it two, the place is put back as it was found.
"""

import ast
import sys
from collections import defaultdict
from collections.abc import Hashable
from pathlib import Path
from types import FrameType

from devtest.atomic import write_atomically
from devtest.case.literals import CallSite, Source
from devtest.errors import UsageError

_outputs: defaultdict[Hashable, set[str]] = defaultdict(set)
_sources: dict[Path, "_EditedSource"] = {}
_replaced_files: dict[Path, bytes | None] = {}


def accept_inline(callee: FrameType, expect: str, actual: str, *, matches: bool) -> None:
    """Make ``actual`` the value of the literal that gave ``expect`` to the call of ``callee``."""
    caller = callee.f_back
    assert caller is not None
    site = CallSite.of(caller)
    path, where = Path(site.path).resolve(), f"{site.path}:{caller.f_lineno}"
    place = (site, expect)
    try:
        if _is_contested(place, actual):
            if path in _sources:
                _sources[path].undo(place)
            raise UsageError(
                "the call was reached with different outputs. "
                "Give each its own call, or use assertExpected, which has a file per test."
            )
        if matches:
            return
        if path not in _sources:
            _sources[path] = _EditedSource(path)
        _sources[path].replace(place, callee, actual)
    except (UsageError, OSError, SyntaxError, UnicodeError) as error:
        raise UsageError(f"Cannot accept the output at {where}: {error}") from None
    print(f"Accepted new output at {where}", file=sys.stderr)


def accept_file(path: Path, actual: str, *, matches: bool) -> None:
    """Make ``actual`` the text of an expect file."""
    try:
        if _is_contested(path, actual):
            _restore(path)
            raise UsageError("it was given different outputs. Pass each call its own `subname`.")
        if matches:
            return
        _replaced_files[path] = path.read_bytes() if path.exists() else None
        path.parent.mkdir(exist_ok=True)
        # The reader drops one byte order mark, so a text that starts with one needs another.
        encoding = "utf-8-sig" if actual.startswith("\ufeff") else "utf-8"
        write_atomically(path, actual.encode(encoding, "surrogatepass"))
    except (UsageError, OSError) as error:
        raise UsageError(f"Cannot accept the output for {path}: {error}") from None
    print(f"Accepted new output in {path}", file=sys.stderr)


def _is_contested(place: Hashable, output: str) -> bool:
    _outputs[place].add(output)
    return len(_outputs[place]) > 1


def _restore(path: Path) -> None:
    if path not in _replaced_files:
        return
    if (original := _replaced_files.pop(path)) is None:
        path.unlink()
    else:
        write_atomically(path, original)


_Place = tuple[CallSite, str]


class _EditedSource:
    """A source file and this run's edits, all made to the text to which running code refers."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._on_disk = path.read_bytes()
        self._source = Source(self._on_disk)
        self._edits: dict[_Place, tuple[ast.Constant, str]] = {}

    def replace(self, place: _Place, callee: FrameType, text: str) -> None:
        if place not in self._edits:
            site, expect = place
            self._save({**self._edits, place: (self._source.literal(site, callee, expect), text)})

    def undo(self, place: _Place) -> None:
        if place in self._edits:
            self._save({other: edit for other, edit in self._edits.items() if other != place})

    def _save(self, edits: dict[_Place, tuple[ast.Constant, str]]) -> None:
        data = self._source.rewritten(dict(edits.values()))
        if self._path.read_bytes() != self._on_disk:
            raise UsageError("something else changed the file. Run again in one process.")
        write_atomically(self._path, data)
        self._on_disk, self._edits = data, edits
