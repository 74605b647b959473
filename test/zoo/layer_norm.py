"""layer_norm(x, weight, bias, eps), over the last dim."""

import math

import numpy as np
import torch

from .kit import Kernel, below, function, lanes, load, randn, require, spread, strict, widen

PROGRAMS = 64


def ref(x, weight, bias, eps):
    require(x.ndim and weight.shape == bias.shape == x.shape[-1:], "shapes differ")
    n = max(x.shape[-1], 1)
    centred = x - x.sum(-1, keepdims=True) / n
    return centred / np.sqrt((centred**2).sum(-1, keepdims=True) / n + eps) * weight + bias


def _args(x, eps=1e-5):
    return x, *(randn(x.shape[-1], dtype=x.dtype, seed=seed) for seed in (1, 2)), eps


def samples(device, dtype):
    return [_args(randn(*shape, dtype=dtype)) for shape in [(8, 64), (2, 4, 128)]]


def valid(x, weight, bias, eps):
    fits = x.dim() > 0 and weight.shape == bias.shape == x.shape[-1:]
    return fits and 1e-20 < eps < 1e15 and below(1e15, x, weight, bias)


def _centre(x):
    x = x - x.mean(-1, keepdim=True)
    return x - x.mean(-1, keepdim=True)  # Removes the rounding error of the first mean.


def forward(bug, x, weight, bias, eps):
    xf, weight, bias = widen(x, load(weight) if bug == "weight_stride" else weight, bias)
    n, mean, centred = x.shape[-1], xf.mean(-1, keepdim=True), _centre(xf)
    var = centred.square().mean(-1, keepdim=True)
    if bug == "padded_variance":
        var = var + (lanes(n) - n) * mean.square() / n
    if bug == "one_pass":
        var = (xf.square().mean(-1, keepdim=True) - mean.square()).clamp(min=0)
    return (centred * (var + eps).rsqrt() * weight + bias).to(x.dtype).contiguous()


def backward(bug, grad, x, weight, bias, eps):
    shape = math.prod(x.shape[:-1]), x.shape[-1]
    g, xf, w = widen(grad.reshape(shape), x.reshape(shape), weight)
    centred = _centre(xf)
    eps = 1e-5 if bug == "backward_eps" else eps
    rstd = (centred.square().mean(-1, keepdim=True) + eps).rsqrt()
    if bug == "saved_statistics":
        rstd = rstd.detach()
    unit = centred * rstd
    gw = g * w
    dx = (gw - gw.mean(-1, keepdim=True) - unit * (gw * unit).mean(-1, keepdim=True)) * rstd
    rows = len(g)
    if bug == "leftover_rows" and rows > PROGRAMS:
        rows -= rows % PROGRAMS
    return dx.reshape(x.shape), (g * unit)[:rows].sum(0), g[:rows].sum(0)


def fake(bug, x, weight, bias, eps):
    return x.new_empty(x.shape)


def composite(x, weight, bias, eps):
    centred = x.double() - x.double().mean(-1, keepdim=True)
    std = (centred.square().mean(-1, keepdim=True) + eps).sqrt()
    return (centred / std * weight.double() + bias.double()).to(x.dtype)


def merged_halves(x, weight, bias, eps):
    """Merges the moments of the two halves of a row, as a parallel Welford does."""
    xf, n = x.double(), x.shape[-1]
    mean, squares = xf.mean(-1, keepdim=True), 0
    xf = xf - mean
    for half in xf.tensor_split(2, -1):
        own = half.sum(-1, keepdim=True) / max(half.shape[-1], 1)
        squares = squares + (half - own).square().sum(-1, keepdim=True) + half.shape[-1] * own**2
    unit = xf * (squares / n + eps).rsqrt()
    return torch.addcmul(bias.double(), unit, weight.double()).to(x.dtype)


SCHEMA = "(Tensor x, Tensor weight, Tensor bias, float eps) -> Tensor"
KERNEL = k = Kernel("layer_norm", ref, samples, valid, forward, backward, fake, SCHEMA)
k.correct("composite", composite)
k.correct("two_pass")
k.correct("merged", strict(function(merged_halves, lambda *a: backward(None, *a), once=True)))
k.bug("padded_variance", "padding lanes add to the variance", lambda: _args(randn(4, 17) + 1))
k.bug("one_pass", "E[x^2] - E[x]^2 cancels", lambda: _args(randn(4, 64) + 3000))
k.bug(
    "weight_stride",
    "reads the weight as dense",
    lambda: (randn(4, 8), spread(randn(8)), randn(8), 1e-5),
)
k.bug(
    "backward_eps",
    "the backward has the default eps built in",
    lambda: _args(randn(4, 8), 0.1),
    "grad",
)
k.bug("leftover_rows", "dweight drops rows % 64 past 64 rows", lambda: _args(randn(70, 8)), "grad")
k.bug(
    "saved_statistics",
    "the backward treats the saved 1 / std as a constant",
    lambda: _args(randn(4, 8)),
    "gradgrad",
)
