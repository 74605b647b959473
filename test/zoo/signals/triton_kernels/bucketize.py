"""Find the bucket of each value among sorted edges."""

import torch
import triton
import triton.language as tl

from ...library.common import INF, Draw, domain, family, require, require_floats, witness

BLOCK = 128


def check(values, edges, right=False):
    require(edges.dim() == 1 and values.dtype == edges.dtype, "expected 1-d edges of one dtype")


def ordered(values, edges, right=False):
    return not (values.isnan().any() or edges.isnan().any() or (edges[1:] < edges[:-1]).any())


def reference(values, edges, right=False):
    check(values, edges)
    return torch.bucketize(values.contiguous(), edges.contiguous(), right=bool(right))


@triton.jit
def search_kernel(
    X, E, Y, n, k, steps, RIGHT: tl.constexpr, BUG: tl.constexpr, BLOCK: tl.constexpr
):
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(X + at, at < n, 0.0).to(tl.float32)
    low = tl.zeros((BLOCK,), tl.int64)
    high = low + k
    for _ in range(steps):
        middle, active = (low + high) // 2, low < high
        edge = tl.load(E + middle, active, 0.0).to(tl.float32)
        above = (edge <= x) if RIGHT else (edge < x)
        low = tl.where(active & above, middle + 1, low)
        high = tl.where(active & ~above, middle, high)
        if BUG == "stops_at_match":
            found = active & (edge == x)
            low = tl.where(found, middle + above.to(tl.int64), low)
            high = tl.where(found, low, high)
    tl.store(Y + at, low, at < n)


@triton.jit
def count_kernel(X, E, Y, n, k, RIGHT: tl.constexpr, BLOCK: tl.constexpr):
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(X + at, at < n, 0.0).to(tl.float32)[:, None]
    count = tl.zeros((BLOCK,), tl.int32)
    for start in range(0, k, 64):
        cols = start + tl.arange(0, 64)[None, :]
        edge = tl.load(E + cols, cols < k, 0.0).to(tl.float32)
        above = (edge <= x) if RIGHT else (edge < x)
        count += tl.sum((above & (cols < k)).to(tl.int32), 1)
    tl.store(Y + at, count, at < n)


def make(bug):
    def bucketize(values, edges, right=False):
        check(values, edges)
        require_floats(values)
        values, edges, n, k = values.contiguous(), edges.contiguous(), values.numel(), len(edges)
        out = torch.zeros_like(values, dtype=torch.int64)
        steps = (k - 1 if bug == "few_steps" else k).bit_length()
        right = bool(right) and bug != "side_ignored"
        if n and k:
            grid = (triton.cdiv(n, BLOCK),)
            search_kernel[grid](values, edges, out, n, k, steps, right, bug, BLOCK)
        return out

    return bucketize


def counting(values, edges, right=False):
    """Count the edges below each value."""
    check(values, edges)
    require_floats(values)
    values, edges, n, k = values.contiguous(), edges.contiguous(), values.numel(), len(edges)
    out = torch.zeros_like(values, dtype=torch.int64)
    if n and k:
        count_kernel[(triton.cdiv(n, BLOCK),)](values, edges, out, n, k, bool(right), BLOCK)
    return out


def inputs(draw, k, *shape):
    return draw.normal(*shape), draw.normal(k).sort().values


def samples(device, dtype):
    draw = Draw(device, dtype)
    return [(*inputs(draw, 10, 50), False), (*inputs(draw, 5, 4, 9), True)]


def sweep(draw, size):
    for right in (False, True):
        values, edges = inputs(draw, size, 3, size)
        yield values.round(), edges.round(), right
        yield values * INF, edges * INF, right
    yield *inputs(draw, 0, size), False
    yield *inputs(draw, size, 0), False


def on_edges(draw):
    edges = draw.normal(10).sort().values
    return edges.clone(), edges, True


def repeated(draw):
    values, edges = inputs(draw, 30, 20)
    return values.round(), edges.round(), False


BUGS = {
    "few_steps": ("indexing", witness(reference, lambda d: (*inputs(d, 8, 200), False))),
    "side_ignored": ("option", witness(reference, on_edges)),
    "stops_at_match": ("ties", witness(reference, repeated)),
}
CASES = family(
    "bucketize",
    make,
    {"counting": counting},
    BUGS,
    samples,
    torch_ref=reference,
    valid=domain(check, ordered),
    derivatives=0,
    device="cuda",
)
