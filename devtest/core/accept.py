"""Accepting new output: writing it to the literal or the file that holds the expectation.

One place can hold one text. If a run gives it two, the place is put back as it was found. The
workers of a run accept one after another, and share what they have seen and changed.
"""

import functools
import hashlib
import marshal
import sys
from pathlib import Path
from types import FrameType
from typing import Any

from devtest._base.fileio import WriteError, remove_bytecode, write_atomically
from devtest.core.literals import CallSite, Source
from devtest.errors import UsageError
from devtest.expectations.table import Table

_UNREADABLE = (UsageError, OSError, SyntaxError, UnicodeError)


class _RunState:
    """Values that last for a run: in the workers' shared folder, or else in this process."""

    def __init__(self) -> None:
        self._values: dict[tuple[object, ...], Any] = {}

    def get(self, key: tuple[object, ...], default: Any) -> Any:
        if file := self._file(key):
            return marshal.loads(file.read_bytes()) if file.exists() else default
        return self._values.get(key, default)

    def set(self, key: tuple[object, ...], value: Any) -> None:
        if file := self._file(key):
            write_atomically(file, marshal.dumps(value))
        else:
            self._values[key] = value

    def _file(self, key: tuple[object, ...]) -> Path | None:
        digest = hashlib.sha256(ascii(key).encode()).hexdigest()
        return Table.shared_folder and Table.shared_folder / f"{digest}.accepted"


_state = _RunState()
_parsed = functools.cache(Source)


def accept_inline(callee: FrameType, expect: str, actual: str, *, matches: bool) -> None:
    """Make ``actual`` the value of the literal that gave ``expect`` to the call of ``callee``."""
    caller = callee.f_back
    assert caller is not None
    site = CallSite.of(caller)
    path, where = Path(site.path).resolve(), f"{site.path}:{caller.f_lineno}"
    try:
        try:
            number = _as_imported(path).literal(site, callee, expect)
        except _UNREADABLE:
            if matches:  # Nothing needs to be written, so any expression will do.
                return
            raise
        if _is_contested((path, number), actual):
            _edit_literal(path, number, None)
            raise UsageError(
                "the call was reached with different outputs. "
                "Give each its own call, or use assertExpected, which has a file per test."
            )
        if matches:
            return
        _edit_literal(path, number, actual)
    except _UNREADABLE as error:
        raise UsageError(f"Cannot accept the output at {where}: {_reason(error)}") from None
    print(f"Accepted new output at {where}", file=sys.stderr)


def accept_file(path: Path, actual: str, *, matches: bool) -> None:
    """Make ``actual`` the text of an expect file."""
    try:
        if _is_contested((path,), actual):
            _restore(path)
            raise UsageError("it was given different outputs. Pass each call its own `subname`.")
        if matches:
            return
        _state.set(("replaced", path), path.read_bytes() if path.exists() else None)
        path.parent.mkdir(exist_ok=True)
        # The reader drops one byte order mark, so a text that starts with one needs another.
        encoding = "utf-8-sig" if actual.startswith("\ufeff") else "utf-8"
        write_atomically(path, actual.encode(encoding, "surrogatepass"))
    except (UsageError, OSError) as error:
        raise UsageError(f"Cannot accept the output for {path}: {_reason(error)}") from None
    print(f"Accepted new output in {path}", file=sys.stderr)


def _reason(error: Exception) -> str:
    return error.reason if isinstance(error, WriteError) else str(error)


def _is_contested(place: tuple[object, ...], output: str) -> bool:
    key = ("outputs", *place)
    outputs = _state.get(key, set())
    if output not in outputs and len(outputs) < 2:
        outputs.add(output)
        _state.set(key, outputs)
    return len(outputs) > 1


def _restore(path: Path) -> None:
    original = _state.get(("replaced", path), False)
    if original is None:
        path.unlink(missing_ok=True)
    elif original is not False:
        write_atomically(path, original)


@functools.cache
def _as_imported(path: Path) -> Source:
    """Return the text to which this process's code refers, whatever it has edited since."""
    return _parsed(path.read_bytes())


def _edit_literal(path: Path, number: int, text: str | None) -> None:
    """Give a literal a new text, or for None the spelling that it had before the run."""
    key, imported = ("edits", path), _as_imported(path).data
    original, on_disk, edits = _state.get(key, (imported, imported, {}))
    if edits.get(number) == text:
        return
    edits = {at: new for at, new in {**edits, number: text}.items() if new is not None}
    data = _parsed(original).rewritten(edits)
    if path.read_bytes() != on_disk:
        raise UsageError("something else changed the file. Run again in one process.")
    write_atomically(path, data)
    remove_bytecode(path)
    _state.set(key, (original, data, edits))
