"""Factory functions for tensors that are filled with one value, or are uninitialized."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from devtest.opdb.creation.defaults import factory, is_small_enough, like_factory
from devtest.opdb.shorthand import Make, errors, samples
from devtest.opdb.ufunc_helpers import coefficient
from devtest.opinfo.info import Function, OpInfo, SampleGenerator
from devtest.opinfo.sample_input import SampleInput

_SIZES = ((3, 5), (19,), (), (2, 0, 3))


def _can_allocate(*sizes: int) -> bool:
    return is_small_enough(*sizes) and all(size >= 0 for size in sizes)


@samples
def _from_sizes(make: Make) -> Iterator[Any]:
    return (SampleInput(size, **make.factory_kwargs) for size in _SIZES)


@samples
def _from_tensors(make: Make) -> Iterator[Any]:
    yield from (make.constant(*size) for size in _SIZES)
    yield SampleInput(make.constant(4, 7), dtype=torch.float32)


@samples
def _new_samples(make: Make) -> Iterator[Any]:
    yield from ((make.constant(*size[::-1]), size) for size in _SIZES)
    yield SampleInput(make.constant(2), (4, 7), dtype=torch.float32)


def _with_fill_value(maker: SampleGenerator) -> SampleGenerator:
    def filled(op: OpInfo, device: Any, dtype: Any, *args: Any, **kwargs: Any) -> Iterator[Any]:
        for sample in maker(op, device, dtype, *args, **kwargs):
            value = coefficient(sample.kwargs.get("dtype", dtype))
            yield SampleInput(sample.input, *sample.args, value, **sample.kwargs)

    return filled


def _full(size: Any, fill_value: Any, *, dtype: Any, device: Any = None) -> Any:
    return np.full(size, fill_value, dtype)


def _full_like(x: Any, fill_value: Any, *, dtype: Any = None) -> Any:
    return np.full_like(x, fill_value, dtype)


def _new_full(x: Any, size: Any, fill_value: Any, *, dtype: Any = None) -> Any:
    return np.full_like(x, fill_value, dtype, shape=size)


def _filled_with(value: int, ref: Function) -> Function:
    return lambda *args, **options: ref(*args, value, **options)


@errors
def _size_errors(make: Make) -> Iterator[Any]:
    yield SampleInput((2, -1), **make.factory_kwargs), "negative"


def _uninitialized(shape_of: Function) -> dict[str, Any]:
    def verify(result: Any, *args: Any, **options: Any) -> None:
        assert result.shape == tuple(shape_of(*args)), f"The shape is {result.shape}."

    return {"verify": verify, "has_nondeterministic_output": True}


_STRIDED = (((3, 5), (5, 1)), ((4, 7), (1, 6)), ((), ()), ((0, 2), (2, 1)))
_PERMUTED = (((3, 5), (1, 0)), ((2, 3, 4, 5), (0, 2, 3, 1)), ((), ()), ((0, 2), (0, 1)))

_SIZED: dict[str, Any] = {"valid": lambda size, *args, **options: _can_allocate(*size)}
_NEW: dict[str, Any] = {"valid": lambda x, size, *args, **options: _can_allocate(*size)}


OPS = [
    factory("zeros", _filled_with(0, _full), _from_sizes, error_inputs_func=_size_errors, **_SIZED),
    factory("ones", _filled_with(1, _full), _from_sizes, error_inputs_func=_size_errors, **_SIZED),
    factory("full", _full, _with_fill_value(_from_sizes), **_SIZED),
    like_factory("zeros_like", _filled_with(0, _full_like), _from_tensors),
    like_factory("ones_like", _filled_with(1, _full_like), _from_tensors),
    like_factory("full_like", _full_like, _with_fill_value(_from_tensors)),
    like_factory("new_zeros", _filled_with(0, _new_full), _new_samples, **_NEW),
    like_factory("new_ones", _filled_with(1, _new_full), _new_samples, **_NEW),
    like_factory("new_full", _new_full, _with_fill_value(_new_samples), **_NEW),
    factory(
        "scalar_tensor",
        lambda value, **factory_kwargs: _full((), value, **factory_kwargs),
        samples(
            lambda make: (
                SampleInput(x, **make.factory_kwargs) for x in (coefficient(make.dtype), 0)
            )
        ),
        supports_out=False,
    ),
    factory(
        "empty",
        None,
        _from_sizes,
        error_inputs_func=_size_errors,
        **_uninitialized(lambda size: size),
        **_SIZED,
    ),
    like_factory("empty_like", None, _from_tensors, **_uninitialized(np.shape)),
    like_factory("new_empty", None, _new_samples, **_uninitialized(lambda x, size: size), **_NEW),
    factory(
        "empty_strided",
        None,
        samples(lambda make: (SampleInput(*layout, **make.factory_kwargs) for layout in _STRIDED)),
        supports_out=False,
        valid=lambda size, stride, **factory_kwargs: _can_allocate(*size, *stride),
        **_uninitialized(lambda size, stride: size),
    ),
    factory(
        "empty_permuted",
        None,
        samples(lambda make: (SampleInput(*layout, **make.factory_kwargs) for layout in _PERMUTED)),
        error_inputs_func=errors(
            lambda make: [(SampleInput((2, 3), (0, 0), **make.factory_kwargs), "Duplicate dim")]
        ),
        supports_out=False,
        valid=lambda size, order, **factory_kwargs: (
            _can_allocate(*size) and sorted(order) == [*range(len(size))]
        ),
        **_uninitialized(lambda size, order: size),
    ),
    like_factory(
        "new_empty_strided",
        None,
        samples(lambda make: ((make.constant(2), *layout) for layout in _STRIDED)),
        valid=lambda x, size, stride: _can_allocate(*size, *stride),
        **_uninitialized(lambda x, size, stride: size),
    ),
]
