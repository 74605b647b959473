"""linear(a, b, bias) = a @ b + bias, in tiles."""

import torch

from .kit import Kernel, below, function, load, randn, require, strict, widen

TILE, GROUP = 32, 8


def _fits(a, b, bias):
    return a.ndim == b.ndim == 2 and a.shape[1] == b.shape[0] and bias.shape == b.shape[1:]


def ref(a, b, bias):
    require(_fits(a, b, bias), "shapes differ")
    return a @ b + bias


def _args(m, inner, n, dtype=torch.float32):
    return randn(m, inner, dtype=dtype), randn(inner, n, dtype=dtype, seed=1), randn(n, dtype=dtype)


def samples(device, dtype):
    return [_args(16, 32, 16, dtype), _args(32, 64, 48, dtype)]


def valid(a, b, bias):
    return _fits(a, b, bias) and below(1e15, a, b, bias)


def tiled(bug, a, b, bias):
    (m, inner), n, dtype = a.shape, b.shape[1], a.dtype
    if bug == "empty_inner" and a.numel() == 0:
        return a.new_zeros(m, n)
    if bug == "misaligned" and a.is_contiguous():
        a = load(a, offset=a.storage_offset() - a.storage_offset() % (16 // a.element_size()))
    if bug == "leading_dimension" and b.stride(1) == 1:
        b = load(b)
    a, b, bias = widen(a, b, bias)
    if bug == "silent_tf32" and a.dtype == torch.float32 and min(m, inner, n) >= 64:
        a, b = ((t.contiguous().view(torch.int32) & -8192).view(t.dtype) for t in (a, b))
    splits = 4 if inner >= 1024 else 1
    out = a.new_zeros(m, n)
    for left, right in zip(a.tensor_split(splits, 1), b.tensor_split(splits), strict=True):
        out += left @ right
    out += bias * (splits if bug == "split_bias" else 1)
    if bug == "last_group" and m > TILE * GROUP:
        out[m - m % (TILE * GROUP) :, TILE:] = 0
    return out.to(dtype)


def backward(bug, grad, a, b, bias):
    g, af, bf = widen(grad, a, b)
    dbias = g.sum(0)
    if bug == "atomic_dbias" and grad.element_size() == 2:
        dbias = grad.new_zeros(bias.shape)
        for rows in g.split(max(4, len(g) // 2048)):
            dbias = dbias + rows.sum(0).to(grad.dtype)
    return g @ bf.T, af.T @ g, dbias


def fake(bug, a, b, bias):
    return a.new_empty(a.shape[0], b.shape[1])


def composite(a, b, bias):
    left, right, shift = widen(a, b, bias)
    return (left @ right + shift).to(a.dtype)


def even_and_odd(a, b, bias):
    left, right, shift = widen(a, b, bias)
    return (shift + left[:, 1::2] @ right[1::2] + left[:, ::2] @ right[::2]).to(a.dtype)


SCHEMA = "(Tensor a, Tensor b, Tensor bias) -> Tensor"
KERNEL = k = Kernel("linear", ref, samples, valid, tiled, backward, fake, SCHEMA)
k.correct("composite", composite)
k.correct("split")
k.correct("interleaved", strict(function(even_and_odd, lambda *a: backward(None, *a), once=True)))
k.bug("empty_inner", "an empty inner dim skips the bias", lambda: _args(4, 0, 4))
k.bug(
    "misaligned",
    "vector loads round the address down to 16 bytes",
    lambda: (randn(33)[1:].view(4, 8), randn(8, 4), randn(4)),
)
k.bug(
    "leading_dimension",
    "takes b's row stride to be its width",
    lambda: (randn(4, 8), randn(8, 6)[:, :4], randn(4)),
)
k.bug("silent_tf32", "float32 drops to TF32 once every dim reaches 64", lambda: _args(64, 64, 64))
k.bug("split_bias", "every split of a long inner dim adds the bias", lambda: _args(2, 1024, 4))
k.bug("last_group", "a partial last group of row tiles skips columns", lambda: _args(260, 4, 40))
k.bug(
    "atomic_dbias",
    "dbias is accumulated in 16 bits",
    lambda: _args(8192, 2, 8, torch.bfloat16),
    "grad",
)
