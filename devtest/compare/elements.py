"""Finding the wrong elements of two dense tensors or arrays of one shape."""

import math
from collections.abc import Sequence

import numpy as np

from devtest.compare import host, sieve
from devtest.compare.blocks import Block, blocks, memory_order
from devtest.compare.deviation import Deviation, Index, summarise
from devtest.compare.host import Dense
from devtest.compare.scalars import NanRule, Number, is_close
from devtest.compare.tolerance import Tolerance

TINY = 32
"""Up to this many elements, Python's own numbers are the quickest."""
BLOCK = 2**16
"""Elements in a block: two inputs and the temporaries then stay in a core's own cache."""


def find_deviation(
    actual: Dense, expected: Dense, tolerance: Tolerance, nan: NanRule
) -> Deviation | None:
    """Summarise the elements that are not close, or return None if all are."""
    shape = actual.shape
    size = math.prod(shape)
    if size <= TINY:
        return _among_numbers(_numbers(actual), _numbers(expected), shape, tolerance, nan)
    actual, expected = host.view(actual), host.view(expected)
    if size <= BLOCK:
        return _in_block(actual, expected, tolerance, nan)

    order = memory_order(_strides(actual))
    actual, expected = _permuted(actual, order), _permuted(expected, order)
    total = None
    for block in blocks(actual.shape, memory_order(_strides(expected)), BLOCK):
        if found := _in_block(actual[block], expected[block], tolerance, nan):
            found = found.moved(lambda index, block=block: _placed(index, block, order))  # type: ignore[misc]
            total = total.merged(found) if total else found
    return total


def _among_numbers(
    xs: list[Number], ys: list[Number], shape: Sequence[int], tolerance: Tolerance, nan: NanRule
) -> Deviation | None:
    if not xs:
        return None
    pairs = enumerate(zip(xs, ys, strict=True))
    if type(xs[0]) is float is type(ys[0]):
        rtol, atol, _ = tolerance
        if math.dist(xs, ys) < 0.99 * atol:
            return None
        doubtful = [(i, x, y) for i, (x, y) in pairs if not abs(x - y) < atol + rtol * abs(y)]
    else:
        doubtful = [(i, x, y) for i, (x, y) in pairs if x != y]
    wrong = [entry for entry in doubtful if not is_close(entry[1], entry[2], tolerance, nan)]
    return summarise(wrong, shape) if wrong else None


def _in_block(
    actual: Dense, expected: Dense, tolerance: Tolerance, nan: NanRule
) -> Deviation | None:
    alike = actual.dtype == expected.dtype
    if alike and nan:  # Equal bits can be a NaN.
        x, y = host.bits(actual), host.bits(expected)
        if x is not None and y is not None and sieve.same(host.read(x), host.read(y)):
            return None
    x, y = host.read(actual), host.read(expected)
    if alike and sieve.same(x, y):
        return None
    return sieve.judge(x, y, tolerance, nan)


def _numbers(values: Dense) -> list[Number]:
    if not isinstance(values, np.ndarray) and values.is_quantized:
        values = values.dequantize()
    numbers: list[Number] = (values if values.ndim == 1 else values.flatten()).tolist()
    return numbers


def _strides(values: Dense) -> Sequence[int]:
    return values.strides if isinstance(values, np.ndarray) else values.stride()


def _permuted(values: Dense, order: list[int]) -> Dense:
    return values.transpose(order) if isinstance(values, np.ndarray) else values.permute(order)


def _placed(index: Index, block: Block, order: list[int]) -> Index:
    """Turn an index within a block of the permuted tensor into one of the original."""
    placed = [0] * len(index)
    for coordinate, cut, dim in zip(index, block, order, strict=True):
        placed[dim] = coordinate + cut.start
    return tuple(placed)
