"""What each format's parser gives."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

DEEPEST = 64
TOO_DEEP = f"it is nested more than {DEEPEST} levels deep. A tensor needs one for each dimension"


class Document(NamedTuple):
    content: Any
    find_lines: Callable[[], Sequence[int]]
    """Gives the line at which each record starts, if it can. Only a complaint needs them."""
