"""max_pool(x, size, stride, padding, ceil_mode), for x of (batch, channels, height, width).

NaN propagates. Which of several equal maxima gets the gradient is unspecified.
"""

import math

import numpy as np
import torch
import torch.nn.functional as F

from .kit import Kernel, load, randn, require, strict


def _extent(n, size, stride, padding, ceil_mode, clip=True):
    count = (n + 2 * padding - size + (stride - 1 if ceil_mode else 0)) // stride + 1
    return count - 1 if clip and ceil_mode and (count - 1) * stride >= n + padding else count


def valid(x, size, stride, padding, ceil_mode):
    if x.ndim != 4 or size < 1 or stride < 1 or not 0 <= 2 * padding <= size:
        return False
    return min(x.shape[2:]) >= max(1, size - 2 * padding)


def ref(x, size, stride, padding, ceil_mode):
    require(valid(x, size, stride, padding, ceil_mode), "the window does not fit")
    for axis in (2, 3):
        n = x.shape[axis]
        starts = np.arange(_extent(n, size, stride, padding, ceil_mode)) * stride - padding
        x = x.take((starts[:, None] + np.arange(size)).clip(0, n - 1), axis).max(axis + 1)
    return x


def samples(device, dtype):
    return [
        (randn(2, 3, 8, 8, dtype=dtype), 2, 2, 0, False),
        (randn(1, 4, 12, 12, dtype=dtype), 3, 3, 0, False),
    ]


def _taps(n, size, stride, padding, ceil_mode, clip=True):
    """The coordinates that each window covers along one axis."""
    starts = torch.arange(_extent(n, size, stride, padding, ceil_mode, clip)) * stride - padding
    return starts[:, None] + torch.arange(size)


def _windows(bug, x, *options):
    """Each window's values, and their positions in the flattened image."""
    height, width = x.shape[2:]
    rows, cols = (_taps(n, *options, clip=bug != "ceil_overhang") for n in (height, width))
    rows, cols = rows[:, None, :, None], cols[None, :, None, :]
    pitch = min(height, width) if bug == "square_image" else width
    where = (rows.clamp(0, height - 1) * pitch + cols.clamp(0, width - 1)).flatten(2)
    values = x.flatten(2)[:, :, where]
    if bug == "zero_padding":
        outside = (rows < 0) | (rows >= height) | (cols < 0) | (cols >= width)
        values = values.masked_fill(outside.flatten(2), 0)
    return values, where


def forward(bug, x, *options):
    if bug == "channels_last" and x.is_contiguous(memory_format=torch.channels_last):
        x = load(x)
    values, _ = _windows(bug, x, *options)
    if bug == "drops_nan":
        values = values.masked_fill(values.isnan(), -math.inf)
    return values.amax(-1).contiguous()


def backward(bug, grad, x, *options):
    values, where = _windows(bug if bug == "ceil_overhang" else None, x.detach(), *options)
    winner = where.expand(values.shape).gather(-1, values.argmax(-1, keepdim=True)).flatten(2)
    scatter = torch.scatter if bug == "overlap" else torch.scatter_add
    dx = torch.zeros(x.flatten(2).shape, dtype=torch.float64)
    return [scatter(dx, 2, winner, grad.double().flatten(2)).reshape(x.shape)]


def fake(bug, x, size, stride, padding, ceil_mode):
    options = size, stride, padding, ceil_mode and bug != "fake_floor", bug != "ceil_overhang"
    return x.new_empty(*x.shape[:2], *(_extent(n, *options) for n in x.shape[2:]))


def composite(x, size, stride, padding, ceil_mode):
    """Pools one axis after the other, and shares the gradient among ties."""
    out = x.double()
    for axis in (3, 2):
        taps = _taps(x.shape[axis], size, stride, padding, ceil_mode)
        out = out.movedim(axis, -1)[..., taps.clamp(0, x.shape[axis] - 1)].amax(-1)
        out = out.movedim(-1, axis)
    return out.to(x.dtype)


def last_wins(x, size, stride, padding, ceil_mode):
    height, width = (_extent(n, size, stride, padding, ceil_mode) for n in x.shape[2:])
    padded = F.pad(x.double(), (padding, padding + size) * 2, value=-math.inf)
    windows = padded.unfold(2, size, stride).unfold(3, size, stride)[:, :, :height, :width]
    return windows.flatten(-2).flip(-1).max(-1).values.to(x.dtype)


def _args(x, size=2, stride=2, padding=0, ceil_mode=False):
    return x, size, stride, padding, ceil_mode


SCHEMA = "(Tensor x, int size, int stride, int padding, bool ceil_mode) -> Tensor"
KERNEL = k = Kernel("max_pool", ref, samples, valid, forward, backward, fake, SCHEMA)
k.correct("separable", composite)
k.correct("first_wins")
k.correct("last_wins", strict(last_wins))
k.bug("zero_padding", "pads with 0, not -inf", lambda: _args(-randn(1, 1, 4, 4).abs(), padding=1))
k.bug("drops_nan", "NaN is skipped", lambda: _args(randn(1, 1, 4, 4).log()))
k.bug(
    "square_image",
    "uses the height as the row pitch of a wide image",
    lambda: _args(randn(1, 1, 4, 8)),
)
k.bug(
    "channels_last",
    "reads channels_last as dense",
    lambda: _args(randn(1, 4, 4, 3).permute(0, 3, 1, 2)),
)
k.bug(
    "ceil_overhang",
    "ceil_mode keeps a window that starts in the padding",
    lambda: _args(randn(1, 1, 5, 5), 2, 2, 1, True),
)
k.bug(
    "overlap",
    "overlapping windows overwrite each other's gradient",
    lambda: _args(randn(1, 1, 6, 6), 3, 1),
    "grad",
)
k.bug(
    "fake_floor",
    "the fake ignores ceil_mode",
    lambda: _args(randn(1, 1, 5, 5), ceil_mode=True),
    "fake",
)
