"""Decoding attention over pages. Unused slots may hold anything, and no context gives zeros."""

import torch
import triton
import triton.language as tl

from ...library.common import (
    INDICES,
    Draw,
    bounded,
    column_major,
    domain,
    family,
    require,
    require_floats,
    widen,
    witness,
)


def check(q, k, v, table, lengths):
    require(q.dim() == 3 and k.dim() == 4, "expected (batch, heads, dim) and pages")
    require(k.shape == v.shape and all(k.shape), "expected (pages, page size, heads, dim)")
    require(q.is_floating_point() and q.dtype == k.dtype == v.dtype, "the dtypes differ")
    require(q.shape[2] == k.shape[3] <= 256, "expected one head size of at most 256")
    require(q.shape[1] % k.shape[2] == 0, "the heads do not divide into groups")
    require(table.dim() == 2 and table.shape[:1] == lengths.shape == q.shape[:1], "batch differs")
    require(table.dtype in INDICES and lengths.dtype in INDICES, "expected integers")
    require(((table >= 0) & (table < len(k))).all(), "a page is out of range")
    require(((lengths >= 0) & (lengths <= table.shape[1] * k.shape[1])).all(), "bad length")


def context(cache, pages, length):
    return cache[pages.long()].flatten(0, 1)[:length]


def values(q, k, v, table, lengths):
    rows = zip(table, lengths.tolist(), strict=True)
    return bounded(q, *(context(t, *row) for row in rows for t in (k, v)), limit=100)


def reference(q, k, v, table, lengths):
    check(q, k, v, table, lengths)
    out, group = q.new_zeros(q.shape), q.shape[1] // k.shape[2]
    for i, length in enumerate(lengths.tolist()):
        keys, vals = (
            widen(context(t, table[i], length)).repeat_interleave(group, 1) for t in (k, v)
        )
        scores = (keys * widen(q[i])).sum(-1, keepdim=True) * q.shape[2] ** -0.5
        out[i] = (scores.softmax(0) * vals).sum(0)
    return out


@triton.jit
def decode_kernel(
    Q, K, V, TABLE, LENGTHS, Y, heads, group, dim, size, pages, scale,
    kp, ks, kh, kd, vp, vs, vh, vd,
    BUG: tl.constexpr, TWO_PASS: tl.constexpr, BN: tl.constexpr, BD: tl.constexpr,
):  # fmt: skip
    program = tl.program_id(0).to(tl.int64)
    row, head = program // heads, program % heads // group
    d = tl.arange(0, BD).to(tl.int64)
    q = tl.load(Q + program * dim + d, d < dim, other=0).to(tl.float32)
    length = tl.load(LENGTHS + row).to(tl.int32)
    peak = tl.full((1,), float("-inf"), tl.float32)
    total = tl.zeros((1,), tl.float32)
    acc = tl.zeros((BD,), tl.float32)
    for sweep in tl.static_range(0 if TWO_PASS else 1, 2):
        for start in range(0, length, BN):
            n = (start + tl.arange(0, BN)).to(tl.int64)
            paged = n // size < tl.cdiv(length, size)
            page = tl.load(TABLE + row * pages + n // size, paged, other=0).to(tl.int64)
            inside = (n < length)[:, None] & (d < dim)[None, :]
            keys = K + (page * kp + n % size * ks + head * kh)[:, None] + d[None, :] * kd
            k = tl.load(keys, inside, other=0).to(tl.float32)
            scores = tl.where(n < length, tl.sum(k * q[None, :], 1) * scale, float("-inf"))
            highest = tl.maximum(peak, tl.max(scores, 0))
            if sweep == 1:
                if BUG == "reads_unused_slots":
                    inside = paged[:, None] & (d < dim)[None, :]
                vals = V + (page * vp + n % size * vs + head * vh)[:, None] + d[None, :] * vd
                v = tl.load(vals, inside, other=0).to(tl.float32)
                p, fade = tl.exp(scores - highest), tl.exp(peak - highest)
                acc = acc * fade + tl.sum(p[:, None] * v, 0)
                if BUG != "stale_total":
                    total *= fade
                total += tl.sum(p, 0)
            peak = highest
    if BUG != "no_context":
        total = tl.where(total == 0, 1.0, total)
    tl.store(Y + program * dim + d, (acc / total).to(Y.dtype.element_ty), d < dim)


def make(bug, two_pass=False):
    def paged_decode(q, k, v, table, lengths):
        check(q, k, v, table, lengths)
        require_floats(q)
        out = q.new_zeros(q.shape)
        if not out.numel() or not table.numel():
            return out
        batch, heads, dim = q.shape
        decode_kernel[(batch * heads,)](
            q.contiguous(), k, v, table.contiguous(), lengths.contiguous(), out,
            heads, heads // k.shape[2], dim, k.shape[1], table.shape[1], dim**-0.5,
            *k.stride(), *(k if bug == "shared_strides" else v).stride(),
            bug, two_pass, 64, triton.next_power_of_2(dim),
        )  # fmt: skip
        return out

    return paged_decode


def requests(d, lengths, heads=4, kv_heads=2, dim=16, size=8):
    pages = max(triton.cdiv(max(lengths), size), 1)
    count = len(lengths) * pages
    table = torch.randperm(count, generator=d.generator).view(-1, pages).to(d.device, torch.int32)
    k, v = (d.normal(count + 1, size, kv_heads, dim) for _ in "kv")
    return d.normal(len(lengths), heads, dim), k, v, table, table.new_tensor(lengths)


def samples(device, dtype):
    d = Draw(device, dtype)
    return [requests(d, [5, 37, 16]), requests(d, [20, 9], heads=3, kv_heads=3, dim=32, size=4)]


def unused_nan(d):
    q, k, v, table, lengths = requests(d, [5])
    k[:, 5:] = v[:, 5:] = float("nan")
    return q, k, v, table, lengths


def other_layout(d):
    q, k, v, table, lengths = requests(d, [11])
    return q, k, column_major(v), table, lengths


def sweep(d, n):
    return [requests(d, [n, 0], 2, 1, 5, 3), requests(d, [3], dim=n), unused_nan(d)]


BUGS = {
    "reads_unused_slots": ("mask", witness(reference, unused_nan)),
    "stale_total": ("accumulation", witness(reference, lambda d: requests(d, [200]))),
    "no_context": ("empty", witness(reference, lambda d: requests(d, [4, 0]))),
    "shared_strides": ("stride", witness(reference, other_layout)),
}
CASES = family(
    "paged_decode",
    make,
    {"two_pass": make("", two_pass=True)},
    BUGS,
    samples,
    torch_ref=reference,
    valid=domain(check, values),
    derivatives=0,
    device="cuda",
)
