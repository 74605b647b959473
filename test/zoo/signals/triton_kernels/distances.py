"""Euclidean distances between two sets of vectors."""

import torch
import triton
import triton.language as tl

from ...library.common import Draw, bounded, domain, family, require, require_floats, widen, witness

TILE, GROUP = 16, 4


def check(a, b):
    require(a.dim() == b.dim() == 2 and a.shape[1] == b.shape[1], "expected (m, d) and (n, d)")
    require(a.dtype == b.dtype, "dtypes differ")


def reference(a, b):
    check(a, b)
    return torch.cdist(widen(a), widen(b), compute_mode="donot_use_mm_for_euclid_dist").to(a.dtype)


@triton.jit
def tile_kernel(
    A,
    B,
    Y,
    m,
    n,
    d,
    a_row,
    a_col,
    b_row,
    b_col,
    BUG: tl.constexpr,
    TILE: tl.constexpr,
    GROUP: tl.constexpr,
):
    pid = tl.program_id(0).to(tl.int64)
    down, span = tl.cdiv(m, TILE), GROUP * tl.cdiv(n, TILE)
    first = pid // span * GROUP
    height = tl.minimum(down - first, GROUP)
    if BUG == "last_group":
        height = tl.minimum(down, GROUP)
    rows = (first + pid % span % height) * TILE + tl.arange(0, TILE)[:, None]
    cols = pid % span // height * TILE + tl.arange(0, TILE)
    total = tl.zeros((TILE, TILE), tl.float32)
    end = d
    if BUG == "feature_tail":
        end = tl.maximum(d // TILE, 1) * TILE
    for start in range(0, end, TILE):
        k = start + tl.arange(0, TILE)[None, :].to(tl.int64)
        a = tl.load(A + rows * a_row + k * a_col, (rows < m) & (k < d), 0.0).to(tl.float32)
        b = tl.load(B + cols[:, None] * b_row + k * b_col, (cols[:, None] < n) & (k < d), 0.0)
        b = b.to(tl.float32)
        if BUG == "expanded_square":
            total += tl.sum(a * a, 1)[:, None] + tl.sum(b * b, 1)[None, :]
            total -= 2 * tl.dot(a, tl.trans(b), input_precision="ieee")
        else:
            gap = a[:, None, :] - b[None, :, :]
            total += tl.sum(gap * gap, 2)
    if BUG == "narrow_square":
        total = total.to(Y.dtype.element_ty).to(tl.float32)
    out = tl.sqrt(tl.maximum(total, 0.0))
    tl.store(Y + rows * n + cols[None, :], out, (rows < m) & (cols[None, :] < n))


@triton.jit
def row_kernel(A, B, Y, n, d, TILE: tl.constexpr, BLOCK: tl.constexpr):
    pid, across = tl.program_id(0).to(tl.int64), tl.cdiv(n, TILE)
    row, cols = pid // across, pid % across * TILE + tl.arange(0, TILE)
    lanes = tl.zeros((TILE, BLOCK), tl.float32)
    for start in range(0, d, BLOCK):
        k = start + tl.arange(0, BLOCK)[None, :]
        a = tl.load(A + row * d + k, k < d, 0.0).to(tl.float32)
        b = tl.load(B + cols[:, None] * d + k, (cols[:, None] < n) & (k < d), 0.0).to(tl.float32)
        lanes += (a - b) * (a - b)
    tl.store(Y + row * n + cols, tl.sqrt(tl.sum(lanes, 1)), cols < n)


def make(bug):
    def distances(a, b):
        check(a, b)
        require_floats(a)
        (m, d), n = a.shape, len(b)
        out = a.new_zeros(m, n)
        if m and n and d:
            grid = (triton.cdiv(m, TILE) * triton.cdiv(n, TILE),)
            tile_kernel[grid](a, b, out, m, n, d, *a.stride(), *b.stride(), bug, TILE, GROUP)
        return out

    return distances


def by_row(a, b):
    """Compare one vector with a tile of others, and reduce once at the end."""
    check(a, b)
    require_floats(a)
    (m, d), n = a.shape, len(b)
    out = a.new_zeros(m, n)
    if m and n and d:
        row_kernel[(m * triton.cdiv(n, 32),)](a.contiguous(), b.contiguous(), out, n, d, 32, 64)
    return out


def inputs(draw, m, n, d, scale=1, offset=0):
    return draw.normal(m, d) * scale + offset, draw.normal(n, d) * scale + offset


def samples(device, dtype):
    draw = Draw(device, dtype)
    return [inputs(draw, 10, 7, 32), inputs(draw, 20, 24, 8)]


def sweep(draw, size):
    for shape in ((size, 18, 3), (2, size, 5), (3, 2, size), (0, 2, size), (2, 3, 0)):
        yield inputs(draw, *shape)


BUGS = {
    "last_group": ("indexing", witness(reference, lambda d: inputs(d, 70, 40, 8))),
    "feature_tail": ("tail", witness(reference, lambda d: inputs(d, 5, 6, 20))),
    "expanded_square": ("numerics", witness(reference, lambda d: inputs(d, 5, 6, 8, offset=1000))),
    "narrow_square": (
        "dtype",
        witness(reference, lambda d: inputs(d, 5, 6, 32, scale=60), dtype=torch.float16),
    ),
}
CASES = family(
    "distances",
    make,
    {"by_row": by_row},
    BUGS,
    samples,
    torch_ref=reference,
    valid=domain(check, bounded),
    derivatives=0,
    device="cuda",
)
