"""HandlerTable that walk into sequences, mappings and dataclasses."""

import dataclasses
import reprlib
from collections.abc import Iterable
from typing import Any

from devtest.compare.comparison import Comparison
from devtest.compare.mismatch import LeafPath, OtherMismatch
from devtest.compare.objects import compare_objects
from devtest.compare.tolerance import PYTHON_NUMBERS

MAX_DEPTH = 200


def compare_sequences(comparison: Comparison, actual: Any, expected: Any, path: LeafPath) -> None:
    length = len(actual)
    if length != len(expected):
        headline = f"The length of the sequences mismatch: {length} != {len(expected)}."
        detail = f"{reprlib.repr(actual)} vs {reprlib.repr(expected)}"
        comparison.report(OtherMismatch(path, headline, detail))
        return
    parts = zip(range(length), actual, expected, strict=False)
    _walk(comparison, actual, expected, path, "index", parts)


def compare_mappings(comparison: Comparison, actual: Any, expected: Any, path: LeafPath) -> None:
    keys, expected_keys = list(actual.keys()), list(expected.keys())
    if keys != expected_keys and (unshared := set(keys).symmetric_difference(expected_keys)):
        detail = (
            f"Missing keys in the actual mapping: {[k for k in expected_keys if k in unshared]}\n"
            f"Additional keys in the actual mapping: {[k for k in keys if k in unshared]}"
        )
        comparison.report(OtherMismatch(path, "The keys of the mappings do not match.", detail))
        keys = [key for key in keys if key not in unshared]
    parts = ((key, actual[key], expected[key]) for key in keys)
    _walk(comparison, actual, expected, path, "key", parts)


def compare_dataclasses(comparison: Comparison, actual: Any, expected: Any, path: LeafPath) -> None:
    fields = dataclasses.fields(actual)
    attributes = {name for side in (actual, expected) for name in getattr(side, "__dict__", ())}
    other_state = attributes - {field.name for field in fields}
    if other_state and not hasattr(actual.__eq__, "__code__"):  # As in an nn.Module.
        compare_objects(comparison, actual, expected, path)
        return
    names = [field.name for field in fields if field.compare]
    parts = ((name, getattr(actual, name), getattr(expected, name)) for name in names)
    _walk(comparison, actual, expected, path, "field", parts)


def _walk(
    comparison: Comparison,
    actual: object,
    expected: object,
    path: LeafPath,
    step: str,
    parts: Iterable[tuple[Any, Any, Any]],
) -> None:
    """Compare each ``(key, actual, expected)`` of ``parts``. ``step`` is the word for a key."""
    pair = id(actual), id(expected)
    opened = comparison.open_containers = comparison.open_containers or set()
    if pair in opened:  # A cycle. The outer visit of this pair finds any difference.
        return
    if len(opened) >= MAX_DEPTH:
        raise ValueError(
            f"The values are nested more than {MAX_DEPTH} containers deep. Compare them in parts."
        )
    opened.add(pair)
    handlers = comparison.options.handlers
    for key, x, y in parts:
        kind = type(x)
        if not (kind in PYTHON_NUMBERS and kind is type(y) and x == y):
            handlers[kind, type(y)](comparison, x, y, (path, step, key))
    opened.remove(pair)
