"""Sliding-window causal attention with grouped heads, as in xformers and flash-attn.

Tensors are (batch, heads, length, dim). The last query lines up with the last key.
"""

import torch
from torch.autograd.function import once_differentiable

from ..common import INF, Draw, assert_agrees, family, require, widen

CHUNK = 64


def _hidden(q, k, window):
    keys = torch.arange(k.shape[-2], device=q.device)
    distance = keys[k.shape[-2] - q.shape[-2] :, None] - keys
    return (distance < 0) | (distance >= window)


def reference(q, k, v, window):
    k, v = (widen(t).repeat_interleave(q.shape[1] // t.shape[1], 1) for t in (k, v))
    scores = widen(q) @ k.mT * q.shape[3] ** -0.5
    return (scores.masked_fill(_hidden(q, k, window), -INF).softmax(-1) @ v).to(q.dtype)


def _check(q, k, v, window):
    require(q.dim() == k.dim() == v.dim() == 4, "q, k and v must have four dimensions")
    require(q.is_floating_point() and q.dtype == k.dtype == v.dtype, "expected one float dtype")
    require(k.shape[:3] == v.shape[:3], "k and v must agree in batch, heads and length")
    require(q.shape[0] == k.shape[0] and q.shape[3] == k.shape[3] > 0, "q and k do not match")
    require(0 < k.shape[1] <= q.shape[1] and q.shape[1] % k.shape[1] == 0, "bad head counts")
    require(q.shape[2] <= k.shape[2], "there are more queries than keys")
    require(window >= 1, "the window must hold at least one key")


def make(bug):
    def local_attention(q, k, v, window):
        _check(q, k, v, window)
        heads = torch.arange(q.shape[1], device=q.device)
        source = heads % k.shape[1] if bug == "tiled_heads" else heads // (len(heads) // k.shape[1])
        k, v = widen(k)[:, source], widen(v)[:, source]
        keys = torch.arange(k.shape[2], device=q.device)
        past = 0 if bug == "top_left" else k.shape[2] - q.shape[2]
        fill = -1e4 if bug == "finite_mask" else -INF
        pieces = []
        for number, chunk in enumerate(widen(q).split(CHUNK, 2)):
            local = past + torch.arange(chunk.shape[2], device=q.device)[:, None]
            position = local + number * CHUNK
            expired = (local if bug == "chunk_offset" else position) - window
            scores = chunk @ k.mT * q.shape[3] ** -0.5
            scores = scores.masked_fill((keys > position) | (keys <= expired), fill)
            pieces.append(scores.softmax(-1) @ v)
        return torch.cat(pieces, 2).to(q.dtype)

    return local_attention


def _grouped(q, k, v, window):
    """Give the query heads of one key head a dimension of their own, and find probabilities."""
    q = widen(q).unflatten(1, (k.shape[1], q.shape[1] // k.shape[1]))
    k, v, hidden = widen(k)[:, :, None], widen(v)[:, :, None], _hidden(q, k, window)
    scores = q @ k.mT * q.shape[-1] ** -0.5
    return q, k, v, hidden, scores.masked_fill(hidden, -INF).softmax(-1)


class Recomputed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, q, k, v, window):
        ctx.save_for_backward(q, k, v)
        ctx.window = window
        _, _, v, _, probs = _grouped(q, k, v, window)
        return (probs @ v).flatten(1, 2).to(q.dtype, copy=True)

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        q, k, v, hidden, probs = _grouped(*ctx.saved_tensors, ctx.window)
        g = widen(grad).unflatten(1, q.shape[1:3])
        dp = g @ v.mT
        ds = probs * (dp - (dp * probs).sum(-1, keepdim=True))
        ds = ds.masked_fill(hidden, 0) * q.shape[-1] ** -0.5
        grads = ((ds @ k).flatten(1, 2), (ds.mT @ q).sum(2), (probs.mT @ g).sum(2))
        return *(t.to(grad.dtype) for t in grads), None


def recomputed(q, k, v, window):
    _check(q, k, v, window)
    return Recomputed.apply(q, k, v, window)


def _inputs(draw, batch, heads, key_heads, queries, keys, dim):
    k, v = draw.normal(batch, key_heads, keys, dim), draw.normal(batch, key_heads, keys, dim)
    return draw.normal(batch, heads, queries, dim), k, v


def samples(device, dtype):
    draw = Draw(device, dtype)
    return [(*_inputs(draw, 2, 3, 3, 20, 20, 8), 5), (*_inputs(draw, 3, 4, 1, 37, 37, 16), 12)]


def _sizes(*sizes):
    def witness(op):
        assert_agrees(op, reference, (*_inputs(Draw("cpu"), *sizes), 4))

    return witness


def _very_negative_scores(op):
    q, k, v = _inputs(Draw("cpu"), 1, 1, 1, 6, 6, 4)
    assert_agrees(op, reference, (torch.full_like(q, 100), torch.full_like(k, -100), v, 3))


BUGS = {
    "tiled_heads": ("key heads are tiled instead of interleaved", _sizes(1, 4, 2, 6, 6, 8)),
    "top_left": ("the first query lines up with the first key", _sizes(1, 2, 2, 3, 9, 8)),
    "chunk_offset": ("the window's start omits the chunk's offset", _sizes(1, 1, 1, 80, 80, 8)),
    "finite_mask": ("masking with -1e4 leaks when scores are lower", _very_negative_scores),
}
OTHERS = {"recomputed": recomputed}
CASES = family("local_attention", make, OTHERS, BUGS, samples, torch_ref=reference, device="cpu")
