"""Expand GPTQ weights: eight 4-bit codes to a word, and a group index for each row."""

import torch
import triton
import triton.language as tl

from zoo.library.common import (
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

BLOCK = 1024


def check(packed, scales, zeros, group_of):
    require(packed.dim() == 2 and packed.dtype == torch.int32, "expected int32 (k / 8, n)")
    require(scales.dim() == 2 and scales.shape[1] == packed.shape[1], "expected (groups, n)")
    require(zeros.shape == scales.shape and zeros.dtype in INDICES, "expected a zero per scale")
    require(group_of.shape == (8 * len(packed),) and group_of.dtype in INDICES, "expected (k,)")
    require(bool(((group_of >= 0) & (group_of < len(scales))).all()), "no such group")


def in_range(packed, scales, zeros, group_of):
    return bounded(scales, limit=4000) and bool(((zeros >= 0) & (zeros < 16)).all())


def reference(packed, scales, zeros, group_of):
    check(packed, scales, zeros, group_of)
    shifts = torch.arange(0, 32, 4, device=packed.device)[:, None]
    codes = ((packed.long()[:, None] >> shifts) & 15).flatten(0, 1)
    return ((codes - zeros[group_of.long()]) * widen(scales)[group_of.long()]).to(scales.dtype)


@triton.jit
def unpack_kernel(P, S, Z, G, Y, k, n, p_row, p_col, BUG: tl.constexpr, BLOCK: tl.constexpr):
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    if BUG == "rows_on_grid_y":
        rows, cols = tl.program_id(1).to(tl.int64) + tl.zeros_like(at), at
    else:
        rows, cols = at // n, at % n
    mask = (rows < k) & (cols < n)
    word = tl.load(P + rows // 8 * p_row + cols * p_col, mask, 0)
    shifted = word >> (rows % 8 * 4).to(tl.int32)
    codes = shifted % 16 if BUG == "signed_remainder" else shifted & 15
    leader = rows // 8 * 8 if BUG == "group_per_word" else rows
    group = tl.load(G + leader, mask, 0).to(tl.int64)
    scale = tl.load(S + group * n + cols, mask, 0.0).to(tl.float32)
    zero = tl.load(Z + group * n + cols, mask, 0)
    tl.store(Y + rows * n + cols, (codes - zero).to(tl.float32) * scale, mask)


@triton.jit
def word_kernel(P, S, Z, G, Y, words, n, BLOCK: tl.constexpr):
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    mask, cols = at < words, at % n
    word = tl.load(P + at, mask, 0)
    for nibble in tl.static_range(8):
        rows = at // n * 8 + nibble
        group = tl.load(G + rows, mask, 0).to(tl.int64)
        scale = tl.load(S + group * n + cols, mask, 0.0).to(tl.float32)
        level = ((word >> (4 * nibble)) & 15) - tl.load(Z + group * n + cols, mask, 0)
        tl.store(Y + rows * n + cols, level.to(tl.float32) * scale, mask)


def make(bug):
    def gptq_unpack(packed, scales, zeros, group_of):
        check(packed, scales, zeros, group_of)
        require_floats(scales)
        k, n = len(group_of), packed.shape[1]
        out = scales.new_empty(k, n)
        tables = (scales.contiguous(), zeros.contiguous(), group_of.contiguous())
        by_rows = bug == "rows_on_grid_y"
        grid = (triton.cdiv(n, BLOCK), k) if by_rows else (triton.cdiv(k * n, BLOCK),)
        if out.numel():
            unpack_kernel[grid](packed, *tables, out, k, n, *packed.stride(), bug, BLOCK)
        return out

    return gptq_unpack


def by_word(packed, scales, zeros, group_of):
    """Load each word once, and write its eight rows."""
    check(packed, scales, zeros, group_of)
    require_floats(scales)
    out = scales.new_empty(len(group_of), packed.shape[1])
    tensors = [t.contiguous() for t in (packed, scales, zeros, group_of)]
    if words := packed.numel():
        word_kernel[(triton.cdiv(words, BLOCK),)](*tensors, out, words, out.shape[1], BLOCK)
    return out


def inputs(draw, k, n, group_size, lowest=0, shuffled=False):
    groups = triton.cdiv(k, group_size)
    order = torch.randperm(k, generator=draw.generator) if shuffled else torch.arange(k)
    packed = draw.integers(lowest, 2**31, k // 8, n).int()
    zeros = draw.integers(0, 16, groups, n).int()
    return packed, draw.uniform(groups, n), zeros, (order // group_size).int().to(draw.device)


def samples(device, dtype):
    draw = Draw(device, dtype)
    return [inputs(draw, 32, 24, 16), inputs(draw, 16, 40, 8)]


def sweep(draw, size):
    yield inputs(draw, 8 * size, 3, 32, -(2**31), shuffled=True)
    yield inputs(draw, 24, size, 16, -(2**31))
    yield inputs(draw, 0, size, 8)


BUGS = {
    "signed_remainder": ("values", witness(reference, lambda d: inputs(d, 16, 8, 8, -(2**31)))),
    "group_per_word": (
        "indexing",
        witness(reference, lambda d: inputs(d, 32, 8, 8, shuffled=True)),
    ),
    "rows_on_grid_y": ("grid", witness(reference, lambda d: inputs(d, 65536, 1, 128))),
}
CASES = family(
    "gptq_unpack",
    make,
    {"by_word": by_word},
    BUGS,
    samples,
    torch_ref=reference,
    valid=domain(check, in_range),
    device="cuda",
)
