"""What a comparison finds, as data."""

from typing import Any, NamedTuple

from devtest.compare.deviation import Deviation
from devtest.compare.scalars import Number
from devtest.compare.tolerance import Tolerance

Path = tuple["Path", str, Any] | None
"""The way to a leaf, as a chain of (parent, "index" or "key" or "field", which one)."""


class Difference(NamedTuple):
    """A mismatch of anything but numbers: a type, a length, an attribute, a string."""

    path: Path
    headline: str
    detail: str = ""


class ScalarMismatch(NamedTuple):
    path: Path
    actual: Number
    expected: Number
    tolerance: Tolerance
    leaves: tuple[Any, Any]
    """The objects that hold the numbers."""


class TensorMismatch(NamedTuple):
    path: Path
    subject: str
    shape: tuple[int, ...]
    deviation: Deviation
    tolerance: Tolerance
    leaves: tuple[Any, Any]


Mismatch = Difference | ScalarMismatch | TensorMismatch
