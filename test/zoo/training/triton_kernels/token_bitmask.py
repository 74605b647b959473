"""Set the logits of tokens whose bit is clear to minus infinity, in place.

The mask may have spare words in each row. The operator returns nothing.
"""

import torch
import triton
import triton.language as tl

from ...library.common import (
    INF,
    Draw,
    column_major,
    domain,
    family,
    require,
    require_floats,
    witness,
)

BLOCK = 1024


def check(logits, bitmask):
    require(logits.dim() == bitmask.dim() == 2, "expected matrices")
    require(bitmask.dtype == torch.int32, "expected an int32 mask")
    require(len(bitmask) == len(logits), "expected one mask for each row")
    require(bitmask.shape[1] * 32 >= logits.shape[1], "the mask is too short")


def require_writable(logits):
    require_floats(logits)
    reach = 1
    for stride, size in sorted(zip(logits.stride(), logits.shape, strict=True)):
        require(size <= 1 or stride >= reach or not logits.numel(), "logits must not overlap")
        reach += stride * max(size - 1, 0)


def reference(logits, bitmask):
    check(logits, bitmask)
    token = torch.arange(logits.shape[1], device=logits.device)
    logits.masked_fill_((bitmask[:, token // 32] >> (token % 32)) & 1 == 0, -INF)


@triton.jit
def token_kernel(
    logits,
    bitmask,
    vocab,
    tiles,
    words,
    stride_r,
    stride_v,
    BLOCK: tl.constexpr,
    BUG: tl.constexpr,
):
    pid = tl.program_id(0).to(tl.int64)
    row = pid // tiles
    v = pid % tiles * BLOCK + tl.arange(0, BLOCK)
    word = tl.load(bitmask + row * words + v // 32, v < vocab, other=0)
    bit = (v % 32).to(tl.int32)
    allowed = ((word >> bit) & 1) != 0
    if BUG == "sign_bit":
        allowed = (word & (tl.full([BLOCK], 1, tl.int32) << bit)) > 0
    tl.store(logits + row * stride_r + v * stride_v, float("-inf"), (v < vocab) & ~allowed)


@triton.jit
def word_kernel(logits, bitmask, vocab, stride_r, stride_v, mask_r, mask_w):
    row = tl.program_id(0).to(tl.int64)
    bit = tl.arange(0, 32)[None, :]
    for start in range(0, tl.cdiv(vocab, 32), 32):
        w = (start + tl.arange(0, 32)).to(tl.int64)[:, None]
        word = tl.load(bitmask + row * mask_r + w * mask_w, w * 32 < vocab, other=-1)
        v = w * 32 + bit
        banned = (((word >> bit) & 1) == 0) & (v < vocab)
        tl.store(logits + row * stride_r + v * stride_v, float("-inf"), banned)


def make(bug):
    def apply_bitmask_(logits, bitmask):
        check(logits, bitmask)
        require_writable(logits)
        if not logits.numel():
            return
        torch.autograd.graph.increment_version(logits)
        if bug == "writes_to_copy":
            logits = logits.contiguous()
        rows, vocab = logits.shape
        words = triton.cdiv(vocab, 32) if bug == "words_from_vocab" else bitmask.shape[1]
        tiles = triton.cdiv(vocab, BLOCK)
        token_kernel[(rows * tiles,)](
            logits, bitmask.contiguous(), vocab, tiles, words, *logits.stride(), BLOCK, bug
        )

    return apply_bitmask_


def by_words_(logits, bitmask):
    """Load each word once and spread it over its tokens."""
    check(logits, bitmask)
    require_writable(logits)
    if logits.numel():
        torch.autograd.graph.increment_version(logits)
        word_kernel[(len(logits),)](
            logits, bitmask, logits.shape[1], *logits.stride(), *bitmask.stride()
        )


def mask(draw, rows, words):
    return draw.integers(0, 2**31 - 1, rows, words).int()


def samples(device, dtype):
    draw = Draw(device, dtype)
    return [(draw.normal(3, 128), mask(draw, 3, 4)), (draw.normal(5, 50), mask(draw, 5, 2))]


def written(build):
    def returning(op):
        def run(logits, bitmask):
            op(logits, bitmask)
            return logits

        return run

    return lambda op, device: witness(returning(reference), build)(returning(op), device)


BUGS = {
    "sign_bit": ("integer", written(lambda d: (d.normal(3, 64), ~mask(d, 3, 2)))),
    "words_from_vocab": ("indexing", written(lambda d: (d.normal(3, 50), mask(d, 3, 4)))),
    "writes_to_copy": ("stride", written(lambda d: (column_major(d.normal(3, 50)), mask(d, 3, 2)))),
}
CASES = family(
    "token_bitmask",
    make,
    {"words": by_words_},
    BUGS,
    samples,
    torch_ref=reference,
    device="cuda",
    valid=domain(check, lambda logits, bitmask: True),
    derivatives=0,
)
