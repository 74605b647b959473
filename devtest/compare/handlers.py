"""Which handler compares which pair of types, for ``assertEqual`` and for ``assert_close``."""

import dataclasses
import functools
import io
from collections import abc
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils.data import Subset

from devtest._compat.cpython import has_handwritten_eq
from devtest.compare import numbers, objects, tensors
from devtest.compare.comparison import Comparison, Handler
from devtest.compare.mismatch import LeafPath
from devtest.compare.tolerance import PYTHON_NUMBERS

_NUMBERS = (bool, int, float, complex, np.bool_, np.number)
_TENSOR_LIKE = (torch.Tensor, np.ndarray)
_MODULE_LISTS = (nn.Sequential, nn.ModuleList, nn.ParameterList)
_SEQUENCES = (abc.Sequence, *_MODULE_LISTS, torch.ScriptList, Subset)
_MAPPINGS = (abc.Mapping, nn.ModuleDict, nn.ParameterDict, torch.ScriptDict)


def _by_value(*pair: type) -> Handler:
    """Choose ``assertEqual``'s handler: any types that can hold the same values are compared."""
    if handler := _structural(pair):
        return handler
    if _both(pair, _TENSOR_LIKE):
        return tensors.compare_arrays
    if any(map(_is_lazy, pair)):
        return objects.compare_lazy_values
    if _either(pair, objects.TIME_TYPES):  # NumPy counts a duration among the integers.
        return objects.compare_times
    if PYTHON_NUMBERS.issuperset(pair):
        return numbers.compare_numbers
    if _both(pair, _NUMBERS + _TENSOR_LIKE):
        return numbers.compare_wrapped_numbers
    if _either(pair, _TENSOR_LIKE) and _either(pair, _SEQUENCES) and not _either(pair, str):
        return numbers.compare_with_list
    if _both(pair, str) or _both(pair, bytes):
        return objects.compare_texts
    if _both(pair, (set, frozenset)):
        return objects.compare_sets
    if _both(pair, torch.storage.TypedStorage):
        return tensors.compare_storages
    return objects.compare_objects


def _by_type(*pair: type, allow_subclasses: bool) -> Handler:
    """Choose ``assert_close``'s handler: only numbers, tensors and arrays, of related types."""
    first, second = pair
    related = first is second or (
        allow_subclasses and (issubclass(first, second) or issubclass(second, first))
    )
    if any(map(_is_lazy, pair)):
        return _refuse_type
    if _both(pair, objects.TIME_TYPES):
        return objects.compare_times
    if _either(pair, objects.TIME_TYPES):
        return _report_types
    if _both(pair, _NUMBERS):
        return numbers.compare_typed_numbers
    if _either(pair, _TENSOR_LIKE) and not related:
        return _report_types
    if _both(pair, np.ndarray):
        return tensors.compare_arrays
    if _both(pair, type(None)):
        return objects.compare_objects
    return _structural(pair) or (_refuse_type if related else _report_types)


class _HandlerTable(dict[tuple[type, type], Handler]):
    """A cache of the handler for each pair of types. It is faster than ``functools.lru_cache``."""

    def __init__(self, choose: abc.Callable[..., Handler]) -> None:
        self._choose = choose

    def __missing__(self, pair: tuple[type, type]) -> Handler:
        if len(self) >= 4096:  # Each mock has a class of its own, which must not be kept forever.
            self.clear()
        return self.setdefault(pair, self._choose(*pair))


BY_VALUE = _HandlerTable(_by_value)
BY_RELATED_TYPE = _HandlerTable(functools.partial(_by_type, allow_subclasses=True))
BY_SAME_TYPE = _HandlerTable(functools.partial(_by_type, allow_subclasses=False))


def _both(pair: tuple[type, ...], kinds: Any) -> bool:
    return all(issubclass(cls, kinds) for cls in pair)


def _either(pair: tuple[type, ...], kinds: Any) -> bool:
    return any(issubclass(cls, kinds) for cls in pair)


def _structural(pair: tuple[type, ...]) -> Handler | None:
    """Return the handler for two tensors or two containers of one kind, or else None."""
    if _both(pair, torch.Tensor):
        return tensors.compare_tensors
    if _both(pair, _SEQUENCES) and not _either(pair, str) and not _both(pair, bytes):
        return objects.compare_sequences
    if _both(pair, _MAPPINGS):
        return objects.compare_mappings
    if pair[0] is pair[1] and _is_plain_dataclass(pair[0]):
        return objects.compare_dataclasses
    return None


def _is_plain_dataclass(cls: type) -> bool:
    """Return whether a class is a dataclass that can be compared field by field."""
    has_fields = dataclasses.is_dataclass(cls) and bool(dataclasses.fields(cls))
    return has_fields and not has_handwritten_eq(cls)


def _is_lazy(cls: type) -> bool:
    """Return whether a class yields its values only when it is run, and its ``==`` is identity.

    Files are iterators too, but are left out: tests do compare them by identity.
    """
    is_lazy = issubclass(cls, abc.Iterator | abc.AsyncIterator | abc.Coroutine | abc.ValuesView)
    equality: object = cls.__eq__
    return is_lazy and equality is object.__eq__ and not issubclass(cls, io.IOBase)


def _report_types(comparison: Comparison, actual: Any, expected: Any, path: LeafPath) -> None:
    comparison.report_other(path, f"The types do not match: {type(actual)} != {type(expected)}.")


def _refuse_type(comparison: Comparison, actual: Any, expected: Any, path: LeafPath) -> None:
    kind = type(expected) if _is_lazy(type(expected)) else type(actual)
    advice = "Use TestCase.assertEqual for other values."
    raise ValueError(
        f"assert_close compares numbers, tensors, arrays and their containers, not {kind}. "
        + (objects.LAZY_VALUE_ADVICE if _is_lazy(kind) else advice)
    )
