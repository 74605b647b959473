"""Keep the two largest magnitudes of every four weights. The earlier one wins a tie."""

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

BLOCK = 64


def check(weight):
    require(weight.dim() == 2 and weight.shape[1] % 4 == 0, "expected columns in groups of four")


def reference(weight):
    check(weight)
    groups = weight.unflatten(1, (weight.shape[1] // 4, 4))
    order = groups.abs().argsort(dim=2, descending=True, stable=True)
    return groups.scatter(2, order[..., 2:], 0).flatten(1)


@triton.jit
def rank_kernel(W, Y, groups, BUG: tl.constexpr, BLOCK: tl.constexpr):
    group = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)[:, None]
    lane = tl.arange(0, 4)[None, :]
    weight = tl.load(W + group * 4 + lane, group < groups, 0.0).to(tl.float32)
    size = tl.abs(weight)
    if BUG == "narrow_keys":
        size = size.to(tl.float16).to(tl.float32)
    ahead = size[:, None, :] > size[:, :, None]
    if BUG != "keeps_ties":
        ahead |= (size[:, None, :] == size[:, :, None]) & (lane[:, None, :] < lane[:, :, None])
    keep = tl.sum(ahead.to(tl.int32), 2) < 2
    tl.store(Y + group * 4 + lane, tl.where(keep, weight, 0.0), group < groups)


@triton.jit
def rounds_kernel(W, Y, groups, BLOCK: tl.constexpr):
    group = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)[:, None]
    lane = tl.arange(0, 4)[None, :]
    weight = tl.load(W + group * 4 + lane, group < groups, 0.0).to(tl.float32)
    size = tl.abs(weight)
    for _ in tl.static_range(2):
        best = tl.min(tl.where(size == tl.max(size, 1)[:, None], lane, 4), 1)
        size = tl.where(lane == best[:, None], -1.0, size)
    tl.store(Y + group * 4 + lane, tl.where(size < 0, weight, 0.0), group < groups)


def make(bug):
    def prune(weight):
        check(weight)
        require_floats(weight)
        out = torch.empty_like(weight) if bug == "output_layout" else weight.new_empty(weight.shape)
        if groups := weight.numel() // 4:
            rank_kernel[(triton.cdiv(groups, BLOCK),)](weight.contiguous(), out, groups, bug, BLOCK)
        return out

    return prune


def two_rounds(weight):
    """Pick the largest magnitude twice."""
    check(weight)
    require_floats(weight)
    out = weight.new_empty(weight.shape)
    if groups := weight.numel() // 4:
        rounds_kernel[(triton.cdiv(groups, BLOCK),)](weight.contiguous(), out, groups, BLOCK)
    return out


def samples(device, dtype):
    draw = Draw(device, dtype)
    return [(draw.normal(6, 16),), (draw.normal(3, 40),)]


def sweep(draw, size):
    yield (draw.normal(size, 8).round(),)
    yield (draw.normal(3, size * 4),)
    yield (draw.normal(size, 4) * INF,)
    yield (draw.normal(size, 0),)


BUGS = {
    "keeps_ties": ("ties", witness(reference, lambda d: (d.normal(4, 16).sign(),))),
    "narrow_keys": ("dtype", witness(reference, lambda d: (d.uniform(4, 16) * 1e-3 + 1,))),
    "output_layout": ("strides", witness(reference, lambda d: (column_major(d.normal(6, 16)),))),
}
CASES = family(
    "prune",
    make,
    {"two_rounds": two_rounds},
    BUGS,
    samples,
    torch_ref=reference,
    valid=domain(check, lambda w: not w.isnan().any()),
    derivatives=0,
    device="cuda",
)
