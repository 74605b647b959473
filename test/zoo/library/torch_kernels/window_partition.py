"""Pad, shift and cut (batch, height, width, channels) maps into windows, as in Swin.

An axis that fits in one window is not shifted.
"""

import torch
import torch.nn.functional as F
from torch.autograd.function import once_differentiable

from ..common import Draw, assert_agrees, family, require


def reference(x, window, shift):
    batch, height, width, channels = x.shape
    x = F.pad(x, (0, 0, 0, -width % window, 0, -height % window))
    x = x.roll([-shift if size > window else 0 for size in (height, width)], (1, 2))
    rows, cols = x.shape[1] // window, x.shape[2] // window
    x = x.reshape(batch, rows, window, cols, window, channels).transpose(2, 3)
    return x.reshape(batch * rows * cols, window * window, channels)


class Partition(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, window, shift, bug):
        batch, height, width, channels = x.shape
        rows, cols = -(-height // window), -(-width // window)
        shifts = [shift if count > 1 else 0 for count in (rows, cols)]
        if bug == "joint_shift" and min(rows, cols) <= 1:
            shifts = [0, 0]
        shape = (batch, rows, cols, window, window, channels)
        ctx.settings = (shape, height, width, shifts, bug)
        if height % window or width % window:
            x = F.pad(x, (0, 0, 0, -width % window, 0, -height % window))
        if any(shifts):
            x = x.roll([-s for s in shifts], (1, 2))
        sb, sh, sw, sc = x.stride()
        offset = 0 if bug == "storage_offset" else None
        tiles = x.as_strided(shape, (sb, sh * window, sw * window, sh, sw, sc), offset)
        out = x.new_empty((batch * rows * cols, window * window, channels))
        out.view(shape).copy_(tiles)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        shape, height, width, shifts, bug = ctx.settings
        grad = grad.reshape(shape).transpose(2, 3).flatten(3, 4).flatten(1, 2)
        if bug == "crop_first":
            grad = grad[:, :height, :width]
        return grad.roll(shifts, (1, 2))[:, :height, :width], None, None, None


def _check(x, window):
    require(x.dim() == 4, "expected (batch, height, width, channels)")
    require(window >= 1, "the window must be positive")


def make(bug):
    def window_partition(x, window, shift):
        _check(x, window)
        return Partition.apply(x, window, shift, bug)

    return window_partition


def gathered(x, window, shift):
    _check(x, window)

    def sources(size):
        """Positions by window. All padding is read from one extra position at the end."""
        count = -(-size // window)
        index = torch.arange(count * window, device=x.device)
        if count > 1:
            index = index.roll(-shift)
        return index.clamp(max=size).view(count, window)

    rows, cols = sources(x.shape[1]), sources(x.shape[2])
    tiles = F.pad(x, (0, 0, 0, 1, 0, 1))[:, rows[:, None, :, None], cols[None, :, None, :]]
    return tiles.flatten(3, 4).flatten(0, 2)


def samples(device, dtype):
    draw = Draw(device, dtype)
    return [
        (draw.normal(2, 8, 12, 5), 4, 2),
        (draw.normal(3, 6, 9, 4), 3, 0),
        (draw.normal(1, 7, 10, 6), 4, 0),
    ]


def _flat_map(op):
    assert_agrees(op, reference, (Draw("cpu").normal(1, 4, 12, 2), 4, 2))


def _slice_of_a_batch(op):
    assert_agrees(op, reference, (Draw("cpu").normal(3, 4, 8, 2)[1:], 4, 0))


def _padded_and_shifted(op):
    assert_agrees(op, reference, (Draw("cpu").normal(1, 7, 10, 2), 4, 2), [0])


BUGS = {
    "joint_shift": ("neither axis is shifted when just one fits in a window", _flat_map),
    "storage_offset": ("as_strided drops the storage offset of the input", _slice_of_a_batch),
    "crop_first": ("backward crops the padding before it undoes the shift", _padded_and_shifted),
}
OTHERS = {"gathered": gathered}
CASES = family("window_partition", make, OTHERS, BUGS, samples, torch_ref=reference, device="cpu")
