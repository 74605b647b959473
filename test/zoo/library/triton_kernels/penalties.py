"""Repetition and frequency penalties applied to logits in place, as in vLLM."""

import torch
import triton
import triton.language as tl

from ..common import (
    INDICES,
    Draw,
    assert_agrees,
    assert_close,
    family,
    require,
    require_floats,
    widen,
)

BLOCK = 256


def reference(logits, counts, repetition, frequency):
    x, factor = widen(logits), widen(repetition)[:, None]
    x = torch.where(counts > 0, torch.where(x > 0, x / factor, x * factor), x)
    return logits.copy_(x - frequency * counts.to(x.dtype))


@triton.jit
def _penalize(x, count, factor, frequency):
    x = x.to(tl.float32)
    x = tl.where(count > 0, tl.where(x > 0, x / factor, x * factor), x)
    return x - frequency * count.to(tl.float32)


@triton.jit
def _tiled(X, Counts, Factors, frequency, vocab, tiles, BLOCK: tl.constexpr, BUG: tl.constexpr):
    pid = tl.program_id(0).to(tl.int64)
    row = pid // tiles
    cols = pid % tiles * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(X + row * vocab + cols, mask=cols < vocab, other=0.0)
    count = tl.load(Counts + row * vocab + cols, mask=cols < vocab, other=0)
    if BUG == "narrow_counts":
        count = count.to(tl.int8)
    x = _penalize(x, count, tl.load(Factors + row), frequency)
    tl.store(X + row * vocab + cols, x, cols < vocab)


@triton.jit
def _strided(X, Counts, Factors, frequency, vocab, row_stride, col_stride, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    factor = tl.load(Factors + row)
    for start in range(0, vocab, BLOCK):
        cols = start + tl.arange(0, BLOCK).to(tl.int64)
        pointers = X + row * row_stride + cols * col_stride
        count = tl.load(Counts + row * vocab + cols, mask=cols < vocab, other=0)
        x = tl.load(pointers, mask=cols < vocab, other=0.0)
        tl.store(pointers, _penalize(x, count, factor, frequency), cols < vocab)


def _prepare(logits, counts, repetition):
    require_floats(logits, repetition)
    require(counts.dtype in INDICES, "counts must be int32 or int64")
    require(logits.dim() == 2 and counts.shape == logits.shape, "expected (batch, vocab) twice")
    require(repetition.shape == logits.shape[:1], "expected one repetition penalty per row")
    span = 1
    for stride, size in sorted(zip(logits.stride(), logits.shape, strict=True)):
        require(size <= 1 or stride >= span or not logits.numel(), "logits overlap in memory")
        span += stride * (size - 1)
    torch.autograd.graph.increment_version(logits)
    return counts.contiguous(), repetition.to(torch.float32, copy=True).contiguous()


def make(bug):
    def apply_penalties(logits, counts, repetition, frequency):
        counts, factors = _prepare(logits, counts, repetition)
        rows, vocab = logits.shape
        tiles = max(vocab // BLOCK, 1) if bug == "floor_grid" else triton.cdiv(vocab, BLOCK)
        work = logits.contiguous()
        _tiled[(rows * tiles,)](work, counts, factors, float(frequency), vocab, tiles, BLOCK, bug)
        if work is logits or bug == "no_write_back":
            return work
        return logits.copy_(work)

    return apply_penalties


def strided(logits, counts, repetition, frequency):
    counts, factors = _prepare(logits, counts, repetition)
    rows, vocab = logits.shape
    _strided[(rows,)](logits, counts, factors, float(frequency), vocab, *logits.stride(), 1024)
    return logits


def _inputs(draw, rows, vocab):
    return draw.normal(rows, vocab), draw.integers(0, 3, rows, vocab), 1 + draw.uniform(rows), 0.2


def samples(device, dtype):
    draw = Draw(device, dtype)
    return [_inputs(draw, 3, 100), _inputs(draw, 2, 512)]


def _ragged_vocabulary(op):
    assert_agrees(op, reference, _inputs(Draw("cuda"), 2, 300))


def _frequent_token(op):
    logits, counts, *rest = _inputs(Draw("cuda"), 2, 20)
    counts[1, 4] = 200
    assert_agrees(op, reference, (logits, counts, *rest))


def _sliced_logits(op):
    _, *rest = _inputs(Draw("cuda"), 2, 20)
    logits = Draw("cuda").normal(2, 32)[:, :20]
    expected = reference(logits.clone(), *rest)
    op(logits, *rest)
    assert_close(logits, expected)


BUGS = {
    "floor_grid": ("the grid rounds down and skips a last partial tile", _ragged_vocabulary),
    "narrow_counts": ("token counts wrap around in int8", _frequent_token),
    "no_write_back": ("only a contiguous copy of strided logits is updated", _sliced_logits),
}
OPTIONS = {"torch_ref": reference, "device": "cuda", "derivatives": 0, "mutates": ["logits"]}
CASES = family("penalties", make, {"strided": strided}, BUGS, samples, **OPTIONS)
