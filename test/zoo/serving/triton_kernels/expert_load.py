"""The tokens and the routing weight that each expert receives. An id of -1 is not routed."""

import torch
import triton
import triton.language as tl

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

BLOCK, EXPERTS = 256, 16


def check(ids, weights, experts):
    require(ids.dim() == 2 and ids.dtype in INDICES, "expected ids of (tokens, k)")
    require(weights.shape == ids.shape and weights.is_floating_point(), "weights do not match")
    require(isinstance(experts, int) and 0 < experts <= 1024, "expected 1 to 1024 experts")
    require(((ids >= -1) & (ids < experts)).all(), "an id is out of range")


def reference(ids, weights, experts):
    check(ids, weights, experts)
    chosen, wide = ids[ids >= 0].long(), weights[ids >= 0].double()
    load = wide.new_zeros(experts).index_add(0, chosen, wide).to(widen(weights).dtype)
    return torch.bincount(chosen, minlength=experts).int(), load


@triton.jit
def tally(IDS, W, at, n, e, BUG: tl.constexpr):
    ids = tl.load(IDS + at, at < n, other=-1)
    if BUG == "ids_in_a_byte":
        ids = ids.to(tl.int8)
    weights = tl.load(W + at, at < n, other=0).to(tl.float32)
    hit = ids.to(tl.int32)[:, None] == e[None, :]
    return tl.sum(hit.to(tl.int32), 0), tl.sum(tl.where(hit, weights[:, None], 0.0), 0)


@triton.jit
def atomic_kernel(
    IDS, W, COUNTS, LOAD, n, experts, BUG: tl.constexpr, B: tl.constexpr, E: tl.constexpr
):
    e = tl.program_id(1) * E + tl.arange(0, E)
    counts, load = tally(IDS, W, tl.program_id(0).to(tl.int64) * B + tl.arange(0, B), n, e, BUG)
    tl.atomic_add(COUNTS + e, counts, e < experts)
    if BUG == "last_writer":
        tl.store(LOAD + e, load.to(tl.float64), e < experts)
    else:
        tl.atomic_add(LOAD + e, load.to(tl.float64), e < experts)


@triton.jit
def serial_kernel(IDS, W, COUNTS, LOAD, n, experts, B: tl.constexpr, E: tl.constexpr):
    e = tl.program_id(0) * E + tl.arange(0, E)
    counts, load = tl.zeros((E,), tl.int32), tl.zeros((E,), tl.float64)
    for start in range(0, n, B):
        more, weight = tally(IDS, W, start + tl.arange(0, B), n, e, "")
        counts += more
        load += weight.to(tl.float64)
    tl.store(COUNTS + e, counts, e < experts)
    tl.store(LOAD + e, load, e < experts)


def make(bug, serial=False):
    def expert_load(ids, weights, experts):
        check(ids, weights, experts)
        require_floats(weights)
        counts = ids.new_zeros(experts, dtype=torch.int32)
        load = ids.new_zeros(experts, dtype=torch.float64)
        if bug == "counts_padding":
            ids = ids.clamp(min=0)
        if n := ids.numel():
            args = ids.contiguous(), weights.contiguous(), counts, load, n, experts
            groups = triton.cdiv(experts, EXPERTS)
            if serial:
                serial_kernel[(groups,)](*args, BLOCK, EXPERTS)
            else:
                atomic_kernel[(triton.cdiv(n, BLOCK), groups)](*args, bug, BLOCK, EXPERTS)
        return counts, load.float()

    return expert_load


def routed(d, tokens, k, experts, low=0):
    return d.integers(low, experts, tokens, k), d.uniform(tokens, k), experts


def samples(device, dtype):
    d = Draw(device, dtype)
    return [routed(d, 12, 2, 8), routed(d, 33, 4, 60)]


def sweep(d, n):
    return [routed(d, n, 5, 3, low=-1), routed(d, 20, 3, 2 * n), routed(d, 0, 2, n)]


BUGS = {
    "last_writer": ("race", witness(reference, lambda d: routed(d, 200, 2, 8))),
    "ids_in_a_byte": ("overflow", witness(reference, lambda d: routed(d, 20, 2, 256))),
    "counts_padding": ("mask", witness(reference, lambda d: routed(d, 20, 2, 4, low=-1))),
}
CASES = family(
    "expert_load",
    make,
    {"serial": make("", serial=True)},
    BUGS,
    samples,
    torch_ref=reference,
    valid=domain(check, lambda ids, weights, experts: bounded(weights)),
    out_dtype=torch.float32,
    derivatives=0,
    device="cuda",
)
