"""Merge attention results over two sets of keys by their log-sum-exp, as in vLLM.

Results are (tokens, heads, dim), and log-sum-exps are (heads, tokens). An empty set has -inf.
"""

import torch
import triton
import triton.language as tl

from ..common import INF, Draw, assert_agrees, family, require, require_floats, widen


def reference(prefix, prefix_lse, suffix, suffix_lse):
    lses = torch.stack([widen(prefix_lse), widen(suffix_lse)])
    weights = lses.softmax(0).masked_fill((lses == -INF).all(0), 0).transpose(1, 2)[..., None]
    out = widen(prefix) * weights[0] + widen(suffix) * weights[1]
    return out.to(prefix.dtype), torch.logaddexp(lses[0], lses[1]).to(prefix_lse.dtype)


@triton.jit
def _weights(a, b, BUG: tl.constexpr):
    high = tl.maximum(a, b)
    shift = tl.where(tl.abs(high) == float("inf"), 0.0, high)
    ea = tl.exp(a - shift)
    eb = tl.exp(b - shift)
    total = ea + eb
    divisor = total
    if BUG != "both_empty":
        divisor = tl.where(total == 0, 1.0, total)
    # log1p of the smaller term, with the usual correction for the rounding of the sum.
    small = tl.minimum(ea, eb)
    log = tl.where(total == 1, small, tl.log(total) * (small / (total - 1)))
    log = tl.where((total == 0) | (total == float("inf")), high, log)
    return ea / divisor, eb / divisor, shift + log


@triton.jit
def _per_head(
    A, LA, B, LB, Out, Lse, tokens, heads, dim, a_token, a_head, b_token, b_head,
    BLOCK: tl.constexpr, BUG: tl.constexpr,
):  # fmt: skip
    pid = tl.program_id(0).to(tl.int64)
    token = pid // heads
    head = pid % heads
    slot = head * tokens + token
    wa, wb, lse = _weights(
        tl.load(LA + slot).to(tl.float32), tl.load(LB + slot).to(tl.float32), BUG
    )
    tl.store(Lse + slot, lse)
    cols = tl.arange(0, BLOCK)
    a_offset = token * a_token + head * a_head
    b_offset = token * b_token + head * b_head
    if BUG == "shared_strides":
        b_offset = a_offset
    readable = cols < dim
    if BUG == "unmasked_load":
        readable = cols < BLOCK
    a = tl.load(A + a_offset + cols, mask=readable, other=0.0).to(tl.float32)
    b = tl.load(B + b_offset + cols, mask=readable, other=0.0).to(tl.float32)
    tl.store(Out + pid * dim + cols, a * wa + b * wb, cols < dim)


@triton.jit
def _all_weights(LA, LB, WA, WB, Lse, total, BLOCK: tl.constexpr):
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    live = index < total
    a = tl.load(LA + index, mask=live, other=0.0).to(tl.float32)
    b = tl.load(LB + index, mask=live, other=0.0).to(tl.float32)
    wa, wb, lse = _weights(a, b, "")
    tl.store(WA + index, wa, live)
    tl.store(WB + index, wb, live)
    tl.store(Lse + index, lse, live)


@triton.jit
def _blend(A, WA, B, WB, Out, total, tokens, heads, dim, BLOCK: tl.constexpr):
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    live = index < total
    slot = index // dim % heads * tokens + index // dim // heads
    a = tl.load(A + index, live, 0.0).to(tl.float32) * tl.load(WA + slot, live, 0.0)
    b = tl.load(B + index, live, 0.0).to(tl.float32) * tl.load(WB + slot, live, 0.0)
    tl.store(Out + index, a + b, live)


def _prepare(prefix, prefix_lse, suffix, suffix_lse):
    require_floats(prefix, prefix_lse, suffix, suffix_lse)
    require(prefix.dim() == 3 and prefix.shape == suffix.shape, "results must have one 3D shape")
    tokens, heads, _ = prefix.shape
    require(prefix_lse.shape == suffix_lse.shape == (heads, tokens), "lse must be (heads, tokens)")
    out, lse = prefix.new_empty(prefix.shape), prefix_lse.new_empty(prefix_lse.shape)
    return prefix_lse.contiguous(), suffix_lse.contiguous(), out, lse


def make(bug):
    def merge_states(prefix, prefix_lse, suffix, suffix_lse):
        la, lb, out, lse = _prepare(prefix, prefix_lse, suffix, suffix_lse)
        require(0 < prefix.shape[2] <= 4096, "the head size must be from 1 to 4096")
        a, b = (t if t.stride(2) == 1 else t.contiguous() for t in (prefix, suffix))
        strides = (*a.stride()[:2], *b.stride()[:2])
        block = triton.next_power_of_2(a.shape[2])
        _per_head[(lse.numel(),)](a, la, b, lb, out, lse, *a.shape, *strides, block, bug)
        return out, lse

    return merge_states


def two_pass(prefix, prefix_lse, suffix, suffix_lse):
    la, lb, out, lse = _prepare(prefix, prefix_lse, suffix, suffix_lse)
    wa, wb = (torch.empty_like(lse, dtype=torch.float32) for _ in range(2))
    _all_weights[(triton.cdiv(lse.numel(), 256),)](la, lb, wa, wb, lse, lse.numel(), 256)
    _blend[(triton.cdiv(out.numel(), 1024),)](
        prefix.contiguous(), wa, suffix.contiguous(), wb, out, out.numel(), *out.shape, 1024
    )
    return out, lse


def _inputs(draw, tokens, heads, dim):
    a, b = draw.normal(tokens, heads, dim), draw.normal(tokens, heads, dim)
    return a, draw.normal(heads, tokens).float(), b, draw.normal(heads, tokens).float()


def samples(device, dtype):
    draw = Draw(device, dtype)
    return [_inputs(draw, 5, 2, 32), _inputs(draw, 3, 4, 64)]


def _no_keys(op):
    a, la, b, lb = _inputs(Draw("cuda"), 3, 2, 8)
    la[0, 1] = lb[0, 1] = -INF
    assert_agrees(op, reference, (a, la, b, lb))


def _padded_suffix(op):
    a, la, _, lb = _inputs(Draw("cuda"), 3, 2, 8)
    assert_agrees(op, reference, (a, la, Draw("cuda").normal(3, 2, 12)[..., :8], lb))


def _odd_head_size(op):
    assert_agrees(op, reference, _inputs(Draw("cuda"), 3, 2, 80))


BUGS = {
    "both_empty": ("0 / 0 when both sets of keys are empty", _no_keys),
    "shared_strides": ("the suffix is read with the strides of the prefix", _padded_suffix),
    "unmasked_load": ("reads out of bounds unless the head size is a power of 2", _odd_head_size),
}
OTHERS = {"two_pass": two_pass}
CASES = family(
    "merge_states", make, OTHERS, BUGS, samples, torch_ref=reference, device="cuda", derivatives=0
)
