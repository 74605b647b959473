"""Attention over packed sequences, with grouped key heads. Forward only.

The causal mask is aligned to the last key. A query that sees no key gives zeros.
"""

from itertools import accumulate, pairwise

import torch
import triton
import triton.language as tl

from ..common import FLOATS, Family, agree, normal, widen

TILE = 32


def reference(q, k, v, cu_seqlens_q, cu_seqlens_k, causal):
    k, v = (widen(t).repeat_interleave(q.shape[1] // t.shape[1], 1) for t in (k, v))
    out = torch.zeros_like(widen(q))
    spans = zip(pairwise(cu_seqlens_q.tolist()), pairwise(cu_seqlens_k.tolist()), strict=True)
    for (q0, q1), (k0, k1) in spans:
        scores = torch.einsum("qhd,khd->hqk", widen(q[q0:q1]), k[k0:k1]) * q.shape[2] ** -0.5
        seen = torch.ones(q1 - q0, k1 - k0, dtype=torch.bool, device=q.device)
        if causal:
            seen = seen.tril((k1 - k0) - (q1 - q0))
        weights = scores.masked_fill(~seen, -torch.inf).softmax(-1).masked_fill(~seen, 0)
        out[q0:q1] = torch.einsum("hqk,khd->qhd", weights, v[k0:k1])
    return out.to(q.dtype)


def valid(q, k, v, cu_seqlens_q, cu_seqlens_k, causal):
    def partitions(cu, total):
        if cu.ndim != 1 or len(cu) == 0 or cu.dtype not in (torch.int32, torch.int64):
            return False
        return bool(cu[0] == 0 and cu[-1] == total and (cu.diff() >= 0).all())

    return (
        q.ndim == k.ndim == 3
        and k.shape == v.shape
        and q.dtype == k.dtype == v.dtype
        and q.dtype in FLOATS
        and 1 <= q.shape[2] == k.shape[2] <= 128
        and 1 <= k.shape[1] <= q.shape[1]
        and q.shape[1] % k.shape[1] == 0
        and cu_seqlens_q.shape == cu_seqlens_k.shape
        and partitions(cu_seqlens_q, len(q))
        and partitions(cu_seqlens_k, len(k))
        and all(bool((t.double().abs() < 1e15).all()) for t in (q, k, v))
    )


@triton.jit
def tiled_kernel(
    Q, K, V, OUT, CUQ, CUK, tiles, hq, hk, d, scale,
    CAUSAL: tl.constexpr, TILE: tl.constexpr, BD: tl.constexpr, BUG: tl.constexpr,
):  # fmt: skip
    pid = tl.program_id(0)
    tile, head, seq = pid % tiles, pid // tiles % hq, pid // tiles // hq
    q0, k0 = tl.load(CUQ + seq).to(tl.int64), tl.load(CUK + seq).to(tl.int64)
    nq, nk = tl.load(CUQ + seq + 1) - q0, tl.load(CUK + seq + 1) - k0
    if tile * TILE >= nq:
        return
    kv_head = head // (hq // hk)
    if BUG == "heads_interleaved":
        kv_head = head % hk
    lead = nk - nq
    if BUG == "causal_from_first_key":
        lead = 0
    rows, dims = tile * TILE + tl.arange(0, TILE), tl.arange(0, BD)[None, :]
    q_at = ((q0 + rows[:, None]) * hq + head) * d + dims
    q_mask = (rows[:, None] < nq) & (dims < d)
    q = tl.load(Q + q_at, q_mask, 0.0).to(tl.float32)
    top = tl.full([TILE], float("-inf"), tl.float32)
    total = tl.zeros([TILE], tl.float32)
    acc = tl.zeros([TILE, BD], tl.float32)
    for start in range(0, nk, TILE):
        cols = start + tl.arange(0, TILE)
        k_at = ((k0 + cols[:, None]) * hk + kv_head) * d + dims
        k_mask = (cols[:, None] < nk) & (dims < d)
        k = tl.load(K + k_at, k_mask, 0.0).to(tl.float32)
        v = tl.load(V + k_at, k_mask, 0.0).to(tl.float32)
        seen = cols[None, :] < nk
        if CAUSAL:
            seen = seen & (cols[None, :] <= rows[:, None] + lead)
        scores = tl.dot(q, tl.trans(k), input_precision="ieee") * scale
        if BUG == "finite_mask_value":
            scores = tl.where(seen, scores, -1e4)
        else:
            scores = tl.where(seen, scores, float("-inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        shift = tl.where(new_top == float("-inf"), 0.0, new_top)
        p = tl.exp(scores - shift[:, None])
        decay = tl.exp(top - shift)
        if BUG != "sum_not_rescaled":
            total *= decay
        total += tl.sum(p, 1)
        acc = acc * decay[:, None] + tl.dot(p, v, input_precision="ieee")
        top = new_top
    tl.store(OUT + q_at, acc / tl.where(total == 0, 1.0, total)[:, None], q_mask)


def make(bug):
    def varlen_attention(q, k, v, cu_seqlens_q, cu_seqlens_k, causal):
        out = q.new_empty(q.shape)
        if len(q) == 0 or len(k) == 0:
            return out.zero_()
        q, k, v, cuq, cuk = (t.contiguous() for t in (q, k, v, cu_seqlens_q, cu_seqlens_k))
        hq, hk, d = q.shape[1], k.shape[1], q.shape[2]
        tiles = triton.cdiv(int(cuq.diff().max()), TILE)
        width = max(16, triton.next_power_of_2(d))
        scale = (width if bug == "scale_of_padded_width" else d) ** -0.5
        tiled_kernel[(tiles * hq * (len(cuq) - 1),)](
            q, k, v, out, cuq, cuk, tiles, hq, hk, d, scale, bool(causal), TILE, width, bug
        )
        return out

    return varlen_attention


@triton.jit
def query_kernel(Q, K, V, OUT, FIRST, END, hq, hk, d, scale, BN: tl.constexpr, BD: tl.constexpr):
    pid = tl.program_id(0).to(tl.int64)
    first, end = tl.load(FIRST + pid // hq), tl.load(END + pid // hq)
    kv_head = pid % hq // (hq // hk)
    dims = tl.arange(0, BD)
    q = tl.load(Q + pid * d + dims, dims < d, 0.0).to(tl.float32)
    top = tl.full([], float("-inf"), tl.float32)
    total = tl.zeros([], tl.float32)
    acc = tl.zeros([BD], tl.float32)
    for start in range(first, end, BN):
        keys = start + tl.arange(0, BN).to(tl.int64)
        at = (keys[:, None] * hk + kv_head) * d + dims[None, :]
        mask = (keys[:, None] < end) & (dims[None, :] < d)
        scores = tl.sum(tl.load(K + at, mask, 0.0).to(tl.float32) * q[None, :], 1) * scale
        scores = tl.where(keys < end, scores, float("-inf"))
        new_top = tl.maximum(top, tl.max(scores))
        p, decay = tl.exp(scores - new_top), tl.exp(top - new_top)
        total = total * decay + tl.sum(p)
        acc = acc * decay + tl.sum(p[:, None] * tl.load(V + at, mask, 0.0).to(tl.float32), 0)
        top = new_top
    tl.store(OUT + pid * d + dims, acc / tl.maximum(total, 1.0), dims < d)


def per_query_attention(q, k, v, cu_seqlens_q, cu_seqlens_k, causal):
    """One program per query and head, over a range of keys worked out beforehand."""
    out = q.new_empty(q.shape)
    if len(q) == 0 or len(k) == 0:
        return out.zero_()
    q, k, v = (t.contiguous() for t in (q, k, v))
    cuq, cuk = cu_seqlens_q.long().contiguous(), cu_seqlens_k.long()
    tokens = torch.arange(len(q), device=q.device)
    following = torch.searchsorted(cuq, tokens, right=True)
    first, end = cuk[following - 1], cuk[following]
    if causal:
        end = end - (cuq[following] - 1 - tokens)
    hq, hk, d = q.shape[1], k.shape[1], q.shape[2]
    query_kernel[(len(q) * hq,)](
        q, k, v, out, first, end, hq, hk, d, d**-0.5, 128, triton.next_power_of_2(d)
    )
    return out


def packed(q_lengths, k_lengths, hq, hk, d, device="cuda", dtype=torch.float32):
    """Random q, k and v with their offsets."""
    draw = normal(device, dtype)
    nq, nk = sum(q_lengths), sum(k_lengths)
    offsets = [
        torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device=device)
        for lengths in (q_lengths, k_lengths)
    ]
    return draw(nq, hq, d), draw(nk, hk, d), draw(nk, hk, d), *offsets


def samples(device, dtype):
    return [
        (*packed([5, 9, 3], [5, 9, 3], 2, 2, 16, device, dtype), True),
        (*packed([4, 3], [6, 13], 4, 1, 32, device, dtype), False),
    ]


family = Family(
    "varlen_attention",
    make,
    samples,
    torch_ref=reference,
    device="cuda",
    valid=valid,
    derivatives=0,
)
family.right("tiled", "tiles of queries with an online softmax", make(""))
family.right("per_query", "one program per query", per_query_attention)


@family.bug
def heads_interleaved(op):
    """Query heads map to key heads by remainder, not by quotient."""
    agree(op, reference, *packed([5], [5], 4, 2, 16), False)


@family.bug
def causal_from_first_key(op):
    """The causal mask is aligned to the first key when the lengths differ."""
    agree(op, reference, *packed([2, 3], [7, 4], 1, 1, 16), True)


@family.bug
def finite_mask_value(op):
    """Masked scores are -1e4, which can exceed the real scores."""
    q, k, *rest = packed([4], [4], 1, 1, 16)
    agree(op, reference, torch.full_like(q, 64), torch.full_like(k, -64), *rest, True)


@family.bug
def sum_not_rescaled(op):
    """The running sum is not rescaled when a later block of keys raises the maximum."""
    agree(op, reference, *packed([8], [70], 1, 1, 16), False)


@family.bug
def scale_of_padded_width(op):
    """The softmax scale uses the head size after padding to a power of two."""
    agree(op, reference, *packed([5], [5], 1, 1, 24), False)
