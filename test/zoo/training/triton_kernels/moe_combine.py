"""Sum the weighted expert outputs of each token. A slot of -1 is dropped, and slots may repeat."""

import torch
import triton
import triton.language as tl
from torch.autograd.function import once_differentiable

from ...library.common import (
    INDICES,
    Draw,
    bounded,
    domain,
    family,
    require,
    require_floats,
    widen,
    witness,
)

BLOCK = 128


def check(rows, slots, weights):
    require(rows.dim() == slots.dim() == 2, "expected matrices")
    require(slots.shape == weights.shape, "expected one weight for each slot")
    require(slots.dtype in INDICES, "expected integer slots")
    require(((slots >= -1) & (slots < len(rows))).all(), "a slot is out of range")


def reference(rows, slots, weights):
    check(rows, slots, weights)
    table = widen(torch.cat([rows, rows.new_zeros(1, rows.shape[1])]))
    return (table[slots.long()] * widen(weights)[..., None]).sum(1).to(rows.dtype)


@triton.jit
def gather_kernel(
    rows,
    slots,
    weights,
    out,
    top,
    width,
    stride_r,
    stride_c,
    BLOCK: tl.constexpr,
    BUG: tl.constexpr,
):
    token = tl.program_id(0).to(tl.int64)
    for start in range(0, width, BLOCK):
        c = (start + tl.arange(0, BLOCK)).to(tl.int64)
        total = tl.zeros([BLOCK], tl.float32)
        for k in range(top):
            slot = tl.load(slots + token * top + k).to(tl.int64)
            if BUG == "dropped_reads_first":
                slot = tl.maximum(slot, 0)
            v = tl.load(rows + slot * stride_r + c * stride_c, (c < width) & (slot >= 0), other=0.0)
            total += v.to(tl.float32) * tl.load(weights + token * top + k).to(tl.float32)
        tl.store(out + token * width + c, total, c < width)


@triton.jit
def tile_kernel(rows, slots, weights, out, top, width, BLOCK: tl.constexpr):
    token = tl.program_id(0).to(tl.int64)
    for start in range(0, width, BLOCK):
        c = start + tl.arange(0, BLOCK)
        total = tl.zeros([8, BLOCK], tl.float32)
        for first in range(0, top, 8):
            k = (first + tl.arange(0, 8))[:, None]
            slot = tl.load(slots + token * top + k, k < top, other=-1).to(tl.int64)
            w = tl.load(weights + token * top + k, k < top, other=0.0).to(tl.float32)
            inside = (slot >= 0) & (c[None, :] < width)
            total += w * tl.load(rows + slot * width + c[None, :], inside, other=0.0).to(tl.float32)
        tl.store(out + token * width + c, tl.sum(total, 0), c < width)


@triton.jit
def backward_kernel(
    rows,
    slots,
    weights,
    grad,
    drows,
    dweights,
    top,
    width,
    BLOCK: tl.constexpr,
    BUG: tl.constexpr,
):
    pair = tl.program_id(0).to(tl.int64)
    slot = tl.load(slots + pair).to(tl.int64)
    w = tl.load(weights + pair).to(tl.float32)
    products = tl.zeros([BLOCK], tl.float32)
    for start in range(0, width, BLOCK):
        c = start + tl.arange(0, BLOCK)
        inside = (c < width) & (slot >= 0)
        g = tl.load(grad + pair // top * width + c, inside, other=0.0).to(tl.float32)
        products += g * tl.load(rows + slot * width + c, inside, other=0.0).to(tl.float32)
        if BUG == "racing_stores":
            tl.store(drows + slot * width + c, g * w, inside)
        else:
            tl.atomic_add(drows + slot * width + c, g * w, inside)
    tl.store(dweights + pair, tl.sum(products, 0))


def make(bug, tiled=False):
    class Combine(torch.autograd.Function):
        @staticmethod
        def forward(ctx, rows, slots, weights):
            ctx.save_for_backward(rows, slots, weights)
            (tokens, top), width = slots.shape, rows.shape[1]
            out = rows.new_zeros(tokens, width)
            if not (rows.numel() and slots.numel()):
                return out
            weights = weights.contiguous()
            if bug != "slot_layout":
                slots = slots.contiguous()
            if tiled:
                tile_kernel[(tokens,)](rows.contiguous(), slots, weights, out, top, width, BLOCK)
            else:
                gather_kernel[(tokens,)](
                    rows, slots, weights, out, top, width, *rows.stride(), BLOCK, bug
                )
            return out

        @staticmethod
        @once_differentiable
        def backward(ctx, grad):
            rows, slots, weights, grad = (t.contiguous() for t in (*ctx.saved_tensors, grad))
            drows = rows.new_zeros(rows.shape, dtype=torch.float32)
            dweights = weights.new_zeros(weights.shape)
            if rows.numel() and slots.numel():
                backward_kernel[(slots.numel(),)](
                    rows,
                    slots,
                    weights,
                    grad,
                    drows,
                    dweights,
                    slots.shape[1],
                    rows.shape[1],
                    BLOCK,
                    bug,
                )
            return drows.to(rows.dtype), None, dweights

    def moe_combine(rows, slots, weights):
        check(rows, slots, weights)
        require_floats(rows, weights)
        return Combine.apply(rows, slots, weights)

    return moe_combine


def routed(draw, tokens, top, width):
    slots = torch.randperm(tokens * top, generator=draw.generator).view(tokens, top)
    return draw.normal(tokens * top, width), slots.to(draw.device), draw.uniform(tokens, top)


def samples(device, dtype):
    draw = Draw(device, dtype)
    return [routed(draw, 5, 2, 24), routed(draw, 3, 4, 40)]


def with_slots(build):
    return lambda d: (d.normal(6, 24), build(d), d.uniform(8, 2))


BUGS = {
    "dropped_reads_first": (
        "mask",
        witness(reference, with_slots(lambda d: d.integers(-1, 2, 8, 2))),
    ),
    "slot_layout": (
        "stride",
        witness(reference, with_slots(lambda d: d.integers(0, 6, 2, 8).T)),
    ),
    "racing_stores": (
        "race",
        witness(reference, with_slots(lambda d: d.integers(0, 6, 8, 2)), (0, 2)),
    ),
}
CASES = family(
    "moe_combine",
    make,
    {"tiled": make("", tiled=True)},
    BUGS,
    samples,
    torch_ref=reference,
    device="cuda",
    valid=domain(check, lambda rows, slots, weights: bounded(rows, weights)),
    derivatives=1,
)
