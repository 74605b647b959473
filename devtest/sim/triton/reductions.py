"""Reductions, scans and ``map_elementwise``, which apply a function of the user's to scalars.

They combine values in a tree, as a GPU does, and round after each step. The function is called once
for each level of the tree, on whole arrays. Triton's interpreter calls it for each element.
"""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import triton.language as tl

from devtest.sim.triton.builder import Value, constant
from devtest.sim.triton.call_cache import Function, KernelTensor, like, unwrap

Arrays = Sequence[np.ndarray]

# NumPy does these at once. It sums a 16-bit float in more bits than a GPU does, so not those.
_UFUNCS = {
    "_sum_combine": np.add,
    "_prod_combine": np.multiply,
    "_xor_combine": np.bitwise_xor,
    "_or_combine": np.bitwise_or,
    "_elementwise_max": np.fmax,
    "_elementwise_min": np.fmin,
}


class AmbiguousCondition(ValueError):
    """The condition of an ``if``, or the bound of a loop, has more than one element."""


def reduce(
    resolve: Function,
    input: Any,
    axis: Any,
    combine_fn: Any,
    keep_dims: Any = False,
    *,
    _semantic: Any,
) -> Any:
    tensors, axis = _as_tuple(input), unwrap(axis)
    shape = unwrap(tensors[0].shape)
    if axis is not None:
        axis = tl.core._wrap_axis(axis, len(shape))
    reduced = [1 if axis in (None, dim) else size for dim, size in enumerate(shape)]
    if not keep_dims:
        reduced = [size for dim, size in enumerate(shape) if axis not in (None, dim)]
    combiner = _Combiner(resolve, unwrap(combine_fn), tensors)
    compute = functools.partial(_reduce, combiner, axis, reduced or [1])
    results = _apply(compute, tensors, reduced, _semantic)
    return results[0] if isinstance(input, tl.tensor) else results


def reduce_with_indices(
    resolve: Function,
    input: Any,
    axis: Any,
    combine_fn: Any,
    keep_dims: Any = False,
    *,
    _semantic: Any,
) -> Any:
    shape = unwrap(input.shape)
    axis = tl.core._wrap_axis(unwrap(axis), len(shape))
    indices = _semantic.arange(0, shape[axis])
    along_axis = [size if dim == axis else 1 for dim, size in enumerate(shape)]
    indices = _semantic.reshape(indices, along_axis, False)
    indices = _semantic.broadcast_impl_shape(indices, list(shape))
    return reduce(resolve, (input, indices), axis, combine_fn, keep_dims, _semantic=_semantic)


def scan(
    resolve: Function,
    input: Any,
    axis: Any,
    combine_fn: Any,
    reverse: Any = False,
    *,
    _semantic: Any,
) -> Any:
    tensors = _as_tuple(input)
    shape = unwrap(tensors[0].shape)
    axis = tl.core._wrap_axis(unwrap(axis), len(shape))
    combiner = _Combiner(resolve, unwrap(combine_fn), tensors)
    compute = functools.partial(_scan, combiner, axis, -1 if reverse else 1)
    results = _apply(compute, tensors, shape, _semantic)
    return results[0] if isinstance(input, tl.tensor) else results


def map_elementwise(
    resolve: Function, scalar_fn: Any, *args: Any, pack: Any = 1, _semantic: Any
) -> Any:
    tensors, pack = _semantic.broadcast_tensors(*args), unwrap(pack)
    dtypes = [tensor.dtype for tensor in tensors for _ in range(pack)]

    def compute(*values: Value) -> tuple[Value, ...]:
        columns = [column for value in values for column in value.data.reshape(-1, pack).T]
        outputs = _call_elementwise(resolve(unwrap(scalar_fn)), dtypes, columns)
        groups = [outputs[start : start + pack] for start in range(0, len(outputs), pack)]
        stacked = [np.stack([each.data for each in group], axis=-1) for group in groups]
        shape = values[0].data.shape
        return tuple(
            Value(data.reshape(shape), group[0].dtype)
            for data, group in zip(stacked, groups, strict=True)
        )

    values = _semantic.builder.apply(compute, *(tensor.handle for tensor in tensors))
    results = tuple(tl.tensor(v, tensors[0].type.with_element_ty(v.dtype)) for v in values)
    return results[0] if len(results) == 1 else results


def _as_tuple(value: Any) -> tuple[Any, ...]:
    return tuple(value) if isinstance(value, tuple | tl.tuple) else (value,)


def _apply(compute: Function, tensors: Any, shape: Sequence[int], semantic: Any) -> tuple[Any, ...]:
    if any(tensor.shape != tensors[0].shape for tensor in tensors):
        raise ValueError("all inputs of a reduction or a scan must have the same shape")
    dtypes = [tensor.dtype for tensor in tensors]

    def on_values(*values: Value) -> tuple[Value, ...]:
        return tuple(map(Value, compute([value.data for value in values]), dtypes))

    values = semantic.builder.apply(on_values, *(tensor.handle for tensor in tensors))
    return tuple(semantic.wrap_tensor(value, value.dtype, list(shape)) for value in values)


class _Combiner:
    """The ``combine_fn`` of a reduction or a scan, as a function of arrays."""

    def __init__(self, resolve: Function, function: Any, tensors: Sequence[Any]) -> None:
        self._function, self._dtypes = resolve(function), [tensor.dtype for tensor in tensors]
        is_standard = function.fn.__module__ == "triton.language.standard"
        is_wide = self._dtypes[0].primitive_bitwidth >= 32
        self.ufunc = _UFUNCS.get(function.fn.__name__) if is_standard and is_wide else None

    def __call__(self, lhs: Arrays, rhs: Arrays) -> Arrays:
        flat = [array.reshape(-1) for array in (*lhs, *rhs)]
        results = _call_elementwise(self._function, self._dtypes * 2, flat)
        if (found := [each.dtype for each in results]) != self._dtypes:
            raise TypeError(f"combine_fn must return the types {self._dtypes}, not {found}")
        return [each.data.reshape(rhs[0].shape) for each in results]


def _reduce(combine: _Combiner, axis: int | None, shape: list[int], arrays: Arrays) -> Arrays:
    if combine.ufunc:
        return [
            combine.ufunc.reduce(arrays[0], axis, arrays[0].dtype, keepdims=True).reshape(shape)
        ]
    arrays = [each.reshape(-1) if axis is None else np.moveaxis(each, axis, 0) for each in arrays]
    while len(arrays[0]) > 1:
        arrays = combine([each[::2] for each in arrays], [each[1::2] for each in arrays])
    return [each.reshape(shape) for each in arrays]


def _scan(combine: _Combiner, axis: int, direction: int, arrays: Arrays) -> Arrays:
    arrays = [each.swapaxes(0, axis)[::direction].copy() for each in arrays]
    if combine.ufunc:
        arrays = [combine.ufunc.accumulate(arrays[0], 0, arrays[0].dtype)]
    else:
        # In each run, combine the last value of the first half with all of the second half.
        length = len(arrays[0])
        for half in (2**level for level in range(length.bit_length() - 1)):
            runs = [each.reshape(length // half // 2, 2, half, -1) for each in arrays]
            totals = [np.repeat(run[:, 0, -1:], half, axis=1) for run in runs]
            for run, result in zip(runs, combine(totals, [r[:, 1] for r in runs]), strict=True):
                run[:, 1] = result
    return [each[::direction].swapaxes(0, axis) for each in arrays]


def _call_elementwise(function: Function, dtypes: Sequence[Any], arrays: Arrays) -> list[Value]:
    """Call a function of scalars on flat arrays. If it branches, call it for each element."""
    size = len(arrays[0])
    templates = [_template(dtype, size) for dtype in dtypes]
    try:
        results = _as_tuple(function(*map(like, templates, map(Value, arrays, dtypes))))
    except AmbiguousCondition:
        if size == 1:
            raise
        elements = ([array[n : n + 1] for array in arrays] for n in range(size))
        rows = [_call_elementwise(function, dtypes, element) for element in elements]
        columns = zip(*rows, strict=True)
        return [Value(np.concatenate([v.data for v in each]), each[0].dtype) for each in columns]
    return [_as_flat_value(result, size) for result in results]


def _as_flat_value(result: Any, size: int) -> Value:
    if isinstance(result, tl.tensor):
        value = Value(result.handle.data, result.dtype)
    else:
        value = constant(result, {bool: tl.int1, int: tl.int32, float: tl.float32}[type(result)])
    return value if value.data.size == size else Value(value.data.repeat(size), value.dtype)


_templates: dict[tuple[str, int], KernelTensor] = {}


def _template(dtype: tl.dtype, size: int) -> KernelTensor:
    if (key := (dtype.name, size)) not in _templates:
        _templates[key] = KernelTensor(None, dtype if size == 1 else tl.block_type(dtype, [size]))
    return _templates[key]
