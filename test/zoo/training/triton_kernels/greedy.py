"""Greedy decoding: the first token with the largest logit in each row."""

import torch
import triton
import triton.language as tl

from ...library.common import Draw, domain, family, require, require_floats, witness

BLOCK = 1024


def check(logits):
    require(logits.dim() == 2 and logits.shape[1] > 0, "expected rows of logits")


def reference(logits):
    check(logits)
    return logits.argmax(1)


@triton.jit
def online_kernel(logits, out, vocab, stride_r, stride_v, BLOCK: tl.constexpr, BUG: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    best = tl.full([], float("-inf"), tl.float32)
    token = tl.full([], 0, tl.int64)
    for start in range(0, vocab, BLOCK):
        v = (start + tl.arange(0, BLOCK)).to(tl.int64)
        x = tl.load(logits + row * stride_r + v * stride_v, v < vocab, other=0.0).to(tl.float32)
        if BUG != "zero_padding":
            x = tl.where(v < vocab, x, float("-inf"))
        peak = tl.max(x, 0)
        first = tl.min(tl.where(x == peak, v, vocab), 0)
        if BUG == "index_in_logit_dtype":
            packed = first.to(tl.float32).to(logits.dtype.element_ty)
            first = packed.to(tl.float32).to(tl.int64)
        better = peak > best
        if BUG == "later_block_wins":
            better = peak >= best
        token = tl.where(better, first, token)
        best = tl.maximum(best, peak)
    tl.store(out + row, token)


@triton.jit
def lanes_kernel(logits, out, vocab, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    best = tl.full([BLOCK], float("-inf"), tl.float32)
    tokens = tl.arange(0, BLOCK)
    for start in range(0, vocab, BLOCK):
        v = start + tl.arange(0, BLOCK)
        x = tl.load(logits + row * vocab + v, v < vocab, other=float("-inf")).to(tl.float32)
        tokens = tl.where(x > best, v, tokens)
        best = tl.maximum(best, x)
    tl.store(out + row, tl.min(tl.where(best == tl.max(best, 0), tokens, vocab), 0))


def make(bug):
    def greedy(logits):
        check(logits)
        require_floats(logits)
        rows, vocab = logits.shape
        out = logits.new_empty(rows, dtype=torch.int64)
        if rows:
            online_kernel[(rows,)](logits, out, vocab, *logits.stride(), BLOCK, bug)
        return out

    return greedy


def by_lanes(logits):
    """Keep a winner for each lane, and compare the lanes at the end."""
    check(logits)
    require_floats(logits)
    rows, vocab = logits.shape
    out = logits.new_empty(rows, dtype=torch.int64)
    if rows:
        lanes_kernel[(rows,)](logits.contiguous(), out, vocab, 512)
    return out


def samples(device, dtype):
    draw = Draw(device, dtype)
    return [(draw.normal(4, 50),), (draw.normal(3, 200),)]


BUGS = {
    "zero_padding": ("mask", witness(reference, lambda d: (d.normal(4, 50).log_softmax(1),))),
    "later_block_wins": ("ties", witness(reference, lambda d: (d.normal(2, 1500).clamp(max=2),))),
    "index_in_logit_dtype": (
        "dtype",
        witness(reference, lambda d: (d.normal(6, 3000),), dtype=torch.bfloat16),
    ),
}
CASES = family(
    "greedy",
    make,
    {"lanes": by_lanes},
    BUGS,
    samples,
    torch_ref=reference,
    device="cuda",
    valid=domain(check, lambda x: not x.isnan().any()),
    derivatives=0,
)
