"""Which handler compares which pair of types, for ``assertEqual`` and for ``assert_close``."""

import dataclasses
import functools
import io
from collections.abc import (
    AsyncIterator,
    Callable,
    Coroutine,
    Iterator,
    Mapping,
    Sequence,
    ValuesView,
)
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils.data import Subset

from devtest._compat.cpython import has_handwritten_eq
from devtest.compare import numbers, objects, tensors
from devtest.compare.comparison import Comparison, Handler
from devtest.compare.mismatch import LeafPath, OtherMismatch
from devtest.compare.numbers import NUMBER_TYPES, compare_with_list
from devtest.compare.tolerance import PYTHON_NUMBERS

_TENSOR_LIKE = (torch.Tensor, np.ndarray)
_SEQUENCES = (Sequence, nn.Sequential, nn.ModuleList, nn.ParameterList, torch.ScriptList, Subset)
_MAPPINGS = (Mapping, nn.ModuleDict, nn.ParameterDict, torch.ScriptDict)
_MAX_TYPE_PAIRS = 4096  # Each mock has a class of its own, which the table must not keep forever.


class HandlerTable(dict[tuple[type, type], Handler]):
    """A cache of the handler for each pair of types, which is chosen on first use."""

    def __init__(self, choose: Callable[[type, type], Handler]) -> None:
        self._choose = choose

    def __missing__(self, types: tuple[type, type]) -> Handler:
        if len(self) >= _MAX_TYPE_PAIRS:
            self.clear()
        return self.setdefault(types, self._choose(*types))


def _by_value(first: type, second: type) -> Handler:
    """Choose ``assertEqual``'s handler: any types that can hold the same values are compared."""
    pair = _TypePair(first, second)
    if handler := _structural(pair):
        return handler
    if pair.both(_TENSOR_LIKE):
        return tensors.compare_arrays
    if _is_lazy(first) or _is_lazy(second):
        return objects.compare_lazy_values
    if pair.either(objects.TIME_TYPES):  # NumPy counts a duration among the integers.
        return objects.compare_times
    if {first, second} <= PYTHON_NUMBERS:
        return numbers.compare_numbers
    if pair.both(NUMBER_TYPES + _TENSOR_LIKE):
        return numbers.compare_wrapped_numbers
    if pair.either(_TENSOR_LIKE) and pair.either(_SEQUENCES) and not pair.either(str):
        return compare_with_list
    if pair.both(str) or pair.both(bytes):
        return objects.compare_texts
    if pair.both((set, frozenset)):
        return objects.compare_sets
    if pair.both(torch.storage.TypedStorage):
        return tensors.compare_storages
    return objects.compare_objects


def _by_type(first: type, second: type, allow_subclasses: bool) -> Handler:
    """Choose ``assert_close``'s handler: only numbers, tensors and arrays, of related types."""
    pair = _TypePair(first, second)
    related = first is second or (
        allow_subclasses and (issubclass(first, second) or issubclass(second, first))
    )
    if _is_lazy(first) or _is_lazy(second):
        return _refuse_type
    if pair.both(objects.TIME_TYPES):
        return objects.compare_times
    if pair.either(objects.TIME_TYPES):
        return _report_types
    if pair.both(NUMBER_TYPES):
        return numbers.compare_typed_numbers
    if pair.either(_TENSOR_LIKE) and not related:
        return _report_types
    if pair.both(np.ndarray):
        return tensors.compare_arrays
    if pair.both(type(None)):
        return objects.compare_objects
    return _structural(pair) or (_refuse_type if related else _report_types)


BY_VALUE = HandlerTable(_by_value)
BY_RELATED_TYPE = HandlerTable(functools.partial(_by_type, allow_subclasses=True))
BY_SAME_TYPE = HandlerTable(functools.partial(_by_type, allow_subclasses=False))


class _TypePair:
    def __init__(self, first: type, second: type) -> None:
        self.first, self.second = first, second

    def both(self, kinds: Any) -> bool:
        return issubclass(self.first, kinds) and issubclass(self.second, kinds)

    def either(self, kinds: Any) -> bool:
        return issubclass(self.first, kinds) or issubclass(self.second, kinds)


def _structural(pair: _TypePair) -> Handler | None:
    """Return the handler for two tensors or two containers of one kind, or else None."""
    if pair.both(torch.Tensor):
        return tensors.compare_tensors
    if pair.both(_SEQUENCES) and not pair.either(str) and not pair.both(bytes):
        return objects.compare_sequences
    if pair.both(_MAPPINGS):
        return objects.compare_mappings
    if pair.first is pair.second and _is_plain_dataclass(pair.first):
        return objects.compare_dataclasses
    return None


def _is_plain_dataclass(cls: type) -> bool:
    """Say whether a class is a dataclass that can be compared field by field."""
    has_fields = dataclasses.is_dataclass(cls) and bool(dataclasses.fields(cls))
    return has_fields and not has_handwritten_eq(cls)


def _is_lazy(cls: type) -> bool:
    """Say whether a class yields its values only when it is run, and its ``==`` is identity.

    Files are iterators too, but are left out: tests do compare them by identity.
    """
    is_lazy = issubclass(cls, Iterator | AsyncIterator | Coroutine | ValuesView)
    equality: object = cls.__eq__
    return is_lazy and equality is object.__eq__ and not issubclass(cls, io.IOBase)


def _report_types(comparison: Comparison, actual: Any, expected: Any, path: LeafPath) -> None:
    headline = f"The types do not match: {type(actual)} != {type(expected)}."
    comparison.report(OtherMismatch(path, headline))


def _refuse_type(comparison: Comparison, actual: Any, expected: Any, path: LeafPath) -> None:
    kind = type(expected) if _is_lazy(type(expected)) else type(actual)
    advice = "Use TestCase.assertEqual for other values."
    raise ValueError(
        f"assert_close compares numbers, tensors, arrays and their containers, not {kind}. "
        + (objects.LAZY_VALUE_ADVICE if _is_lazy(kind) else advice)
    )
