"""What each format's parser gives, and how it objects."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from devtest._base.parsing import excerpt

DEEPEST = 64
TOO_DEEP = f"it is nested more than {DEEPEST} levels deep. A tensor needs one for each dimension"


class Document(NamedTuple):
    content: Any
    find_lines: Callable[[], Sequence[int]]
    """Gives the line at which each record starts, if it can. Only a complaint needs them."""


class Malformed(Exception):
    """A fault in a case file, with its line if that is known."""

    def __init__(self, complaint: str, line: int | None = None) -> None:
        super().__init__(complaint)
        self.line = line


def repeated(key: str) -> str:
    return f"the key {excerpt(key)} comes twice, so one value would be lost. Remove or rename one"
