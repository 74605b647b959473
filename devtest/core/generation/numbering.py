"""Making a test's name stand for the same case in every process.

A value such as a tuple is named by its position, as in ``test_add_shape1``. If two processes have
the values in different orders, and each runs a part of the names, one case runs twice and another
never. A set is therefore put in order. A list that was made from a set cannot be recognised, so
the processes compare fingerprints of their orders.
"""

import enum
import hashlib
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import torch

from devtest.errors import UsageError

_DEEPEST = 4
_LONGEST = 64

_numbered: dict[tuple[str, object], Sequence[Any]] = {}


def in_fixed_order(values: Collection[Any], *, must_differ: bool) -> Collection[Any]:
    """Return a set's values in an order that is the same in every process, and others as they are.

    With ``must_differ``, raise if two values cannot be told apart.
    """
    # The order of such a set does not vary, and torch's framework names the tests by it.
    if not isinstance(values, set | frozenset) or all(map(_has_fixed_hash, values)):
        return values
    if must_differ and len(set(map(describe, values))) < len(values):
        raise UsageError(
            "has a set in @parametrize, whose order differs between processes.\nPass a list."
        )
    return sorted(values, key=describe)


def note_numbered(test: str, owner: object, values: Sequence[Any]) -> None:
    """Record the ``values`` that ``owner``, an axis, names by position in ``test``."""
    _numbered[test, owner] = values


def fingerprints(others: Iterable[tuple[str, Any]] = ()) -> dict[str, str]:
    """Return ``"CASES/ORDER"``, two hashes, for each test of this process with numbered values.

    ``others`` has more pairs of a test and one of its values, in order.
    """
    cases: dict[str, list[str]] = {}
    for (test, _), values in _numbered.items():
        cases.setdefault(test, []).extend(map(describe, values))
    for test, value in others:
        cases.setdefault(test, []).append(describe(value))
    return {test: f"{_hash(sorted(each))}/{_hash(each)}" for test, each in cases.items()}


def describe(value: Any, depth: int = 0) -> str:
    """Return a text for a value that does not depend on addresses or on the seed of ``hash``."""
    try:
        return _describe(value, depth)
    except Exception:  # A lazy object may refuse any question.
        return type(value).__name__


def _describe(value: Any, depth: int) -> str:
    kind = type(value)
    if value is None or issubclass(kind, int | float | complex | str | bytes | enum.Enum):
        return repr(value)
    if kind in (torch.dtype, torch.device, torch.layout, torch.memory_format, range, slice):
        return repr(value)
    if issubclass(kind, torch.Tensor):  # Its values may be random, and may be on a device.
        return f"tensor({value.dtype}, {() if value.is_nested else tuple(value.shape)})"
    if depth == _DEEPEST:
        return kind.__name__
    if issubclass(kind, tuple | list):
        return f"({', '.join([describe(each, depth + 1) for each in value[:_LONGEST]])})"
    if issubclass(kind, set | frozenset):
        return f"{{{', '.join(sorted(describe(each, depth + 1) for each in value))}}}"
    if issubclass(kind, dict):
        return describe(sorted(describe(item, depth) for item in value.items()), depth)
    if code := getattr(value, "__code__", None):
        return f"{getattr(value, '__qualname__', '')}:{getattr(code, 'co_firstlineno', 0)}"
    if isinstance(name := getattr(value, "__name__", None), str):
        return name
    fields = getattr(value, "__dict__", None)
    public = {k: v for k, v in fields.items() if k[0] != "_"} if isinstance(fields, Mapping) else {}
    return f"{kind.__name__}{describe(public, depth + 1)}"


def _has_fixed_hash(value: object) -> bool:
    if isinstance(value, tuple):
        return all(map(_has_fixed_hash, value))
    return type(value) in (int, float, bool) and value == value


def _hash(texts: list[str]) -> str:
    return hashlib.sha256(ascii(texts).encode()).hexdigest()[:8]
