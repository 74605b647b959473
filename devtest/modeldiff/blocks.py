"""Two sources of one shape as matching arrays of rows, each small enough for a core's cache."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch

from devtest.compare import host
from devtest.compare.host import Array
from devtest.modeldiff.sources import Source, windows

_BLOCK = 2**16
_SHORTEST_ROW = 64
MASK_FILL = -9984.0
"""The mildest of the values that attention masks are filled with: -10,000 in bfloat16."""


class Block(NamedTuple):
    start: int
    """The position of its first element, in row-major order."""
    reference: Array
    candidate: Array


def blocks(reference: Source, candidate: Source) -> Iterator[Block]:
    """A row is the last dim, or as many of the last as make an average meaningful."""
    start = 0
    for window in windows(reference.shape):
        width = 1
        for cut in reversed(window):
            width *= cut.stop - cut.start if width < _SHORTEST_ROW else 1
        x, y = (host.view(side.read(window).reshape(-1, width)) for side in (reference, candidate))
        step = max(1, _BLOCK // width)
        for row in range(0, len(x), step):
            block = Block(start, host.read(x[row : row + step]), host.read(y[row : row + step]))
            start += block.reference.size
            yield block


class Cleaned(NamedTuple):
    """A block in 64 bits, with zeros in place of the elements that ``kept`` leaves out."""

    reference: Array
    candidate: Array
    kept: Array


def cleaned(block: Block, dtypes: tuple[torch.dtype, torch.dtype]) -> Cleaned:
    """Leave out what is not finite, and a mask's fill, whose size would excuse every error."""
    wide = np.result_type(block.reference, block.candidate, np.float64)
    x, y = block.reference.astype(wide), block.candidate.astype(wide)
    kept = np.isfinite(x) & np.isfinite(y)
    x[~kept] = y[~kept] = 0
    if (fill := _fill(x, y, dtypes)) is not None:
        x[fill] = y[fill] = 0
        kept &= ~fill
    return Cleaned(x, y, kept)


def _fill(x: Array, y: Array, dtypes: tuple[torch.dtype, torch.dtype]) -> Array | None:
    """Mark the values that lie far below all others, and are the same but for their dtypes."""
    if not all(dtype.is_floating_point for dtype in dtypes) or x.min() > MASK_FILL:
        return None
    first, second = map(torch.finfo, dtypes)
    is_rounded = np.abs(x - y) <= max(first.eps, second.eps) * -x
    is_lowest = (x <= 0.99 * first.min) & (y <= 0.99 * second.min)
    fill: Array = (x <= MASK_FILL) & (is_rounded | is_lowest)
    others = np.abs(x[~fill]).max(initial=0)
    return fill if others < -x[fill].max(initial=-math.inf) / 100 else None
