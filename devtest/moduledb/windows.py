"""Padding and sliding windows by indexing, for the formulas of convolutions and pooling."""

from collections.abc import Sequence
from typing import Any

import torch

from devtest.moduledb.shorthand import per_dim

Tensor = torch.Tensor


def pad_dim(x: Tensor, dim: int, before: int, after: int, mode: str, fill: float = 0) -> Tensor:
    """Pad one dim. A negative amount crops it."""
    if before == after == 0:
        return x
    size = x.shape[dim]
    index = torch.arange(-before, size + after, device=x.device)
    if mode == "reflect":
        index = size - 1 - (size - 1 - index.abs()).abs()
    elif mode == "replicate":
        index = index.clamp(0, size - 1)
    elif mode == "circular":
        index = index % size
    else:
        shape = list(x.shape)
        shape[dim] = 1
        x = torch.cat([x, x.new_full(shape, fill)], dim)
        index = torch.where((index < 0) | (index >= size), size, index)
    return x.index_select(dim, index)


def pad(x: Tensor, amounts: Sequence[tuple[int, int]], mode: str, fill: float = 0) -> Tensor:
    """Pad the last dims, with a pair of amounts for each."""
    for dim, (before, after) in enumerate(amounts, -len(amounts)):
        x = pad_dim(x, dim, before, after, mode, fill)
    return x


def windows(
    x: Tensor,
    dims: int,
    kernel: Any,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    fills: tuple[float, float] = (0, 0),
) -> Tensor:
    """Slide a window over the last dims, and return its elements along one more dim.

    ``fills`` holds the value of the padding, and that of what ``ceil_mode`` adds beyond it.
    """
    padded = pad(x, [(amount, amount) for amount in per_dim(padding, dims)], "constant", fills[0])
    settings = zip(*(per_dim(x, dims) for x in (kernel, stride, padding, dilation)), strict=True)
    for dim, (size, step, amount, gap) in enumerate(settings, x.ndim - dims):
        span = (size - 1) * gap + 1
        overhang = (span - padded.shape[dim]) % step
        # The last window must start inside the input.
        if ceil_mode and padded.shape[dim] + overhang - span < x.shape[dim] + amount:
            padded = pad_dim(padded, dim, 0, overhang, "constant", fills[1])
        padded = padded.unfold(dim, span, step)[..., ::gap]
    return padded.flatten(-dims)
