"""Sliding windows in NumPy, for the references of convolution, pooling and folding."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from devtest.opdb.dim_helpers import require


def per_dim(value: Any, rank: int) -> Any:
    """Return an argument such as ``stride`` as an array with one number for each dim."""
    return np.broadcast_to(value, rank)


def padded(x: Any, before: Any, after: Any, fill: float = 0) -> Any:
    """Pad the last dims with ``fill``. A negative amount crops."""
    sizes = x.shape[x.ndim - len(before) :]
    ends = list(zip(before, sizes, after, strict=True))
    require(all(n + min(left, 0) + min(right, 0) >= 0 for left, n, right in ends))
    result: Any = np.full((*x.shape[: x.ndim - len(ends)], *map(sum, ends)), fill, x.dtype)
    kept = (slice(max(-left, 0), n + min(right, 0)) for left, n, right in ends)
    place = (slice(max(left, 0), left + n + min(right, 0)) for left, n, right in ends)
    result[..., *place] = x[..., *kept]
    return result


def flat_indices(shape: Sequence[int]) -> Any:
    """Return the flat index of each element of an array of this shape."""
    return np.arange(math.prod(shape)).reshape(shape)


class SlidingWindow:
    """A window that slides over the last ``rank`` dims of an array."""

    def __init__(self, rank: int, size: Any, stride: Any = 1, dilation: Any = 1) -> None:
        self.rank = rank
        self.size, self.stride, self.dilation = (per_dim(n, rank) for n in (size, stride, dilation))
        require(min(*self.size, *self.stride, *self.dilation) > 0)
        self.span = self.dilation * (self.size - 1) + 1

    def over(self, x: Any) -> Any:
        """Return the elements under each window position, shaped ``(..., *positions, taps)``."""
        views: Any = sliding_window_view(x, tuple(self.span), tuple(range(-self.rank, 0)))
        views = views[..., *(slice(None, None, step) for step in (*self.stride, *self.dilation))]
        return views.reshape(*views.shape[: -self.rank], math.prod(self.size))

    def overlap_add(self, taps: Any, shape: Sequence[int]) -> Any:
        """Add each tap to its position in an array whose last dims are ``shape``.

        This is the adjoint of ``over``.
        """
        index = self.over(flat_indices((*taps.shape[: -self.rank - 1], *shape)))
        require(index.shape == taps.shape)
        result = np.zeros((*taps.shape[: -self.rank - 1], *shape), taps.dtype)
        np.add.at(result.reshape(-1), index.ravel(), taps.ravel())
        return result
