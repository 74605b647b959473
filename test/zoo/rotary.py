"""rotary(x, cos, sin, interleaved), for x of (batch, seq, heads, dim).

The tables are (at least seq, at most dim / 2). Features that they do not cover pass through.
"""

import numpy as np
import torch

from .kit import Kernel, below, load, randn, require, strict, widen

HEAD_BLOCK = 4


def _fits(x, cos, sin):
    ranks = x.ndim == 4 and cos.ndim == 2 and cos.shape == sin.shape
    return ranks and cos.shape[0] >= x.shape[1] and 2 * cos.shape[1] <= x.shape[3]


def _pairs(half, interleaved):
    if interleaved:
        return slice(0, 2 * half, 2), slice(1, 2 * half, 2)
    return slice(0, half), slice(half, 2 * half)


def ref(x, cos, sin, interleaved):
    require(_fits(x, cos, sin), "the tables do not fit")
    first, second = _pairs(cos.shape[1], interleaved)
    c, s, out = cos[: x.shape[1], None], sin[: x.shape[1], None], np.array(x)
    out[..., first] = x[..., first] * c - x[..., second] * s
    out[..., second] = x[..., first] * s + x[..., second] * c
    return out


def _args(x, interleaved=False, length=None, half=None):
    half = half or x.shape[3] // 2
    angle = torch.arange(length or x.shape[1])[:, None] * 100 ** -(torch.arange(half) / half)
    return x, angle.cos().to(x.dtype), angle.sin().to(x.dtype), interleaved


def samples(device, dtype):
    return [_args(randn(2, 8, 4, 16, dtype=dtype)), _args(randn(1, 16, 2, 32, dtype=dtype), True)]


def valid(x, cos, sin, interleaved):
    return _fits(x, cos, sin) and below(1e15, x, cos, sin)


def forward(bug, x, cos, sin, interleaved):
    source, (_, seq, heads, dim) = x, x.shape
    if bug == "token_stride" and x.stride()[2:] == (dim, 1):
        source = load(x, (x.stride(0), heads * dim, dim, 1))
    if bug == "shared_table_strides":
        sin = load(sin, cos.stride())
    start = len(cos) - seq if bug == "table_end" else 0
    xf, c, s = widen(source, cos[start : start + seq, None], sin[start : start + seq, None])
    first, second = _pairs(cos.shape[1], interleaved)
    out = xf.new_zeros(x.shape) if bug == "partial" else xf.contiguous().clone()
    out[..., first] = xf[..., first] * c - xf[..., second] * s
    out[..., second] = xf[..., first] * s + xf[..., second] * c
    if bug == "leftover_heads" and heads > HEAD_BLOCK:
        done = heads - heads % HEAD_BLOCK
        out[:, :, done:] = xf[:, :, done:]
    return out.to(x.dtype)


def backward(bug, grad, x, cos, sin, interleaved):
    g, xf, c, s = widen(grad, x, cos, sin)
    first, second = _pairs(cos.shape[1], interleaved)
    dcos = g[..., first] * xf[..., first] + g[..., second] * xf[..., second]
    dsin = g[..., second] * xf[..., first] - g[..., first] * xf[..., second]
    unused = c.new_zeros(len(c) - x.shape[1], c.shape[1])
    tables = [torch.cat([d.sum((0, 2)), unused]) for d in (dcos, dsin)]
    return composite(g, c, -s, interleaved), *tables


def fake(bug, x, cos, sin, interleaved):
    return torch.empty_like(x) if bug == "fake_strides" else x.new_empty(x.shape)


def composite(x, cos, sin, interleaved):
    xf, c, s = widen(x, cos[: x.shape[1], None], sin[: x.shape[1], None])
    a, b = (xf[..., part] for part in _pairs(cos.shape[1], interleaved))
    turned = torch.stack([a * c - b * s, b * c + a * s], -1 if interleaved else -2).flatten(-2)
    return torch.cat([turned, xf[..., 2 * cos.shape[1] :]], -1).to(x.dtype)


def rotate_half(x, cos, sin, interleaved):
    half, xf = cos.shape[1], x.double()
    lane = torch.arange(2 * half)
    column = lane // 2 if interleaved else lane % max(half, 1)
    partner = lane ^ 1 if interleaved else lane.roll(half)
    c, s = (t.double()[: x.shape[1], None, column] for t in (cos, sin))
    turned = xf[..., lane] * c + xf[..., partner] * s * (lane - partner).sign()
    return xf.index_copy(3, lane, turned).to(x.dtype)


def _column_major_sin():
    x, cos, sin, interleaved = _args(randn(1, 4, 2, 8))
    return x, cos, sin.T.contiguous().T, interleaved


SCHEMA = "(Tensor x, Tensor cos, Tensor sin, bool interleaved) -> Tensor"
KERNEL = k = Kernel("rotary", ref, samples, valid, forward, backward, fake, SCHEMA)
k.correct("composite", composite)
k.correct("sliced")
k.correct("rotate_half", strict(rotate_half))
k.bug(
    "token_stride",
    "misreads heads sliced from a packed qkv",
    lambda: _args(randn(1, 4, 6, 8)[:, :, :2]),
)
k.bug("shared_table_strides", "reads sin with the strides of cos", _column_major_sin)
k.bug(
    "table_end", "a longer table is read from its end", lambda: _args(randn(1, 4, 2, 8), length=6)
)
k.bug(
    "partial", "features past the tables are not copied", lambda: _args(randn(1, 4, 2, 8), half=2)
)
k.bug("leftover_heads", "heads % 4 past 4 heads are not turned", lambda: _args(randn(1, 4, 6, 8)))
k.bug(
    "fake_strides",
    "the fake keeps the input's strides",
    lambda: _args(randn(1, 2, 4, 8).transpose(1, 2)),
    "fake",
)
