"""Finding the wrong elements of two dense tensors or arrays of one shape, on the host.

The larger the inputs, the more cheap tests come before NumPy judges a block.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from devtest.compare import host, sieve
from devtest.compare.blocks import is_row_major, paired_blocks
from devtest.compare.deviation import Deviation, judge_singly
from devtest.compare.host import Dense
from devtest.compare.scalars import NanRule, Number
from devtest.compare.screens import same_words, screen_on_host
from devtest.compare.tolerance import Tolerance, is_inexact

_TINY = 8
"""Up to this many elements, Python's own numbers are the quickest."""
SMALL = 2**12
"""Up to this many, a call costs more than a pass, so no pass is spent on a guess."""
_BLOCK = 2**16
"""Two inputs of this many 4-byte elements, and NumPy's temporaries, stay in one core's cache."""
_SPAN = 2**18
"""Likewise for torch, which shares a pass between the cores."""
_STRETCH = 2**23
"""A test for equal memory has no temporaries. This bounds only what a difference wastes."""
_MANY = 64

Search = Callable[[Any, Any, int], Deviation | None]


def find_deviation(
    actual: Dense, expected: Dense, tolerance: Tolerance, nan: NanRule
) -> Deviation | None:
    """Summarise the elements that are not close, or return None if all are."""
    shape = actual.shape
    size = math.prod(shape)
    if size > SMALL:
        return _Search(tolerance, nan).run(actual, expected, size)
    if size > _TINY:
        return sieve.judge(host.read(actual), host.read(expected), tolerance, nan)
    entries = zip(range(size), _numbers(actual, size), _numbers(expected, size), strict=False)
    return judge_singly(entries, shape, tolerance, nan)


def _numbers(values: Dense, size: int) -> list[Number]:
    if size == 1:
        return [values.item()]
    if not isinstance(values, np.ndarray) and values.is_quantized:
        values = values.dequantize()
    numbers: list[Number] = (values if values.ndim == 1 else values.flatten()).tolist()
    return numbers


class _Search:
    """Narrows large inputs down, through ever smaller blocks, to those that need judging."""

    def __init__(self, tolerance: Tolerance, nan: NanRule) -> None:
        self._tolerance, self._nan = tolerance, nan
        self._hopeful = True
        """False while many elements are wrong, when the cheap tests would only be wasted."""

    def run(self, x: Any, y: Any, size: int) -> Deviation | None:
        if x.dtype is y.dtype and _is_on_cpu(x) and _is_on_cpu(y) and _torch_pays(x.dtype, size):
            return _each_block(x, y, size, _STRETCH, self._in_stretch)
        return self._with_numpy(x, y, size)

    def _in_stretch(self, x: torch.Tensor, y: torch.Tensor, size: int) -> Deviation | None:
        equal_bits_match = self._nan or not is_inexact(x.dtype)
        if self._hopeful and equal_bits_match and same_words(x, y):
            return None
        return _each_block(x, y, size, _SPAN, self._in_span)

    def _in_span(self, x: torch.Tensor, y: torch.Tensor, size: int) -> Deviation | None:
        if self._hopeful:
            if is_inexact(x.dtype) and not self._tolerance.is_exact:
                if screen_on_host(x, y, self._tolerance):
                    return None
            elif not y.is_contiguous() and not is_inexact(x.dtype) and torch.equal(x, y):
                return None
        return self._with_numpy(x, y, size)

    def _with_numpy(self, x: Dense, y: Dense, size: int) -> Deviation | None:
        if size > _BLOCK:  # An array is quicker to slice.
            x, y = host.view(x), host.view(y)
        return _each_block(x, y, size, _BLOCK, self._in_block)

    def _in_block(self, x: Dense, y: Dense, size: int) -> Deviation | None:
        by_bits = self._hopeful and self._nan and x.dtype is y.dtype
        first, second = (host.bit_patterns(x), host.bit_patterns(y)) if by_bits else (None, None)
        if first is not None and second is not None:
            if sieve.same(host.read(first), host.read(second)):
                return None
            x, y = host.read(x), host.read(y)
        else:
            x, y = host.read(x), host.read(y)
            if self._hopeful and x.dtype is y.dtype and sieve.same(x, y):
                return None
        found = sieve.judge(x, y, self._tolerance, self._nan)
        self._hopeful = found is None or found.wrong < _MANY
        return found


def _torch_pays(dtype: torch.dtype, size: int) -> bool:
    """It does so soonest for 16-bit floats, which it would have to widen for NumPy anyway."""
    return size > (_BLOCK // 2 if dtype.is_floating_point and dtype.itemsize == 2 else 2 * _BLOCK)


def _is_on_cpu(values: Dense) -> bool:
    return isinstance(values, torch.Tensor) and values.is_cpu and not values.is_quantized


def _each_block(x: Dense, y: Dense, size: int, limit: int, search: Search) -> Deviation | None:
    """Search each block of at most ``limit`` elements, and merge what is found."""
    if size <= limit and is_row_major(x):
        return search(x, y, size)
    total = None
    for first, second, place in paired_blocks(x, y, limit):
        if found := search(first, second, math.prod(first.shape)):
            total = total.merged(found.moved(place)) if total else found.moved(place)
    return total
