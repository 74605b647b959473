"""A Python file as bytes, text and tree, so that an edit leaves every other byte as it was."""

import ast
import io
import itertools
import re
import tokenize
import warnings
from collections.abc import Iterable
from typing import NamedTuple

from devtest.errors import UsageError

NEWLINE = re.compile(r"\r\n|\r|\n")
Located = ast.stmt | ast.expr | ast.alias


class Edit(NamedTuple):
    start: int
    end: int
    text: str


class Source:
    """Raises ``UsageError`` for bytes that this Python could not import."""

    def __init__(self, data: bytes) -> None:
        self.data = data
        try:
            self._encoding, _ = tokenize.detect_encoding(iter(data.splitlines(True)).__next__)
            self.text = data.decode(self._encoding)
            with warnings.catch_warnings(action="ignore"):  # The file's own, such as "\d".
                self.tree = ast.parse(NEWLINE.sub("\n", self.text))
        except SyntaxError as error:
            place = f"line {error.lineno}: " if error.lineno else ""
            raise UsageError(
                f"{place}{error.msg}. Correct it, or migrate with the Python that it needs."
            ) from None
        except (ValueError, LookupError, RecursionError, MemoryError) as error:
            raise UsageError(f"Python cannot read it: {error}.") from None
        # Unlike str.splitlines, Python ends no line at a form feed.
        self._lines = io.StringIO(self.text, newline="").readlines()
        self._starts = [0, *itertools.accumulate(map(len, self._lines))]

    def span(self, node: Located) -> tuple[int, int]:
        """Return where a node starts and ends in ``text``."""
        return (
            self._offset(node.lineno, node.col_offset),
            self._offset(node.end_lineno or 0, node.end_col_offset or 0),
        )

    def text_of(self, node: Located) -> str:
        return self.text[slice(*self.span(node))]

    def surroundings(self, node: Located) -> tuple[str, str]:
        """Return what stands before a node and after it, on lines that backslashes may join."""
        start, end = self.span(node)
        first, last = node.lineno - 1, node.end_lineno or 0
        if first and self._lines[first - 1].rstrip("\r\n").endswith("\\"):
            first -= 1
        after = self.text[end : self._starts[last]]
        return self.text[self._starts[first] : start], after.rstrip("\r\n")

    def newline_at(self, node: Located) -> str:
        """Return the line ending in use where a node starts."""
        found = NEWLINE.search(self._lines[node.lineno - 1]) or NEWLINE.search(self.text)
        return found[0] if found else "\n"

    def edited(self, edits: Iterable[Edit]) -> bytes:
        """Return the file's bytes after edits that do not overlap."""
        pieces, done = [], 0
        for start, end, text in sorted(edits):
            pieces += [self.text[done:start], text]
            done = end
        if not pieces:
            return self.data
        if self.text.encode(self._encoding) != self.data:
            raise UsageError(f"writing it as {self._encoding} would change it. Save it as UTF-8.")
        return "".join([*pieces, self.text[done:]]).encode(self._encoding)

    def _offset(self, line: int, utf8_column: int) -> int:
        before = self._lines[line - 1].encode()[:utf8_column]
        return self._starts[line - 1] + len(before.decode(errors="ignore"))
