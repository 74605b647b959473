"""Autotuned matrix products: grouped tiles, and split-K with atomics."""

import torch
import triton
import triton.language as tl
from torch.autograd.function import once_differentiable

from ..common import Family, agree, normal, require_floats

SPLITS = 2


def reference(a, b):
    return torch.mm(a, b)


def configs():
    return [triton.Config({"BM": size, "BN": size, "BK": 32}) for size in (32, 64)]


@triton.jit
def load_tile(P, rows, cols, n_rows, n_cols, row_stride, col_stride):
    at = rows.to(tl.int64)[:, None] * row_stride + cols.to(tl.int64)[None, :] * col_stride
    return tl.load(P + at, (rows[:, None] < n_rows) & (cols[None, :] < n_cols), 0.0)


@triton.autotune(configs(), key=["m", "n", "k"])
@triton.jit
def grouped_kernel(
    A, B, C, m, n, k, sam, sak, sbk, sbn,
    GROUP: tl.constexpr, BUG: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr,
):  # fmt: skip
    per_group = GROUP * tl.cdiv(n, BN)
    first = tl.program_id(0) // per_group * GROUP
    height = tl.minimum(tl.cdiv(m, BM) - first, GROUP)
    if BUG == "short_last_group":
        height = GROUP
    place = tl.program_id(0) % per_group
    rows = (first + place % height) * BM + tl.arange(0, BM)
    cols = place // height * BN + tl.arange(0, BN)
    acc = tl.zeros([BM, BN], tl.float32)
    for start in range(0, k, BK):
        inner = start + tl.arange(0, BK)
        a = load_tile(A, rows, inner, m, k, sam, sak)
        b = load_tile(B, inner, cols, k, n, sbk, sbn)
        acc += tl.dot(a, b, input_precision="ieee")
        if BUG == "narrow_accumulator":
            acc = acc.to(C.dtype.element_ty).to(tl.float32)
    at = rows.to(tl.int64)[:, None] * n + cols[None, :]
    tl.store(C + at, acc, (rows[:, None] < m) & (cols[None, :] < n))


def grouped(a, b, bug):
    (m, k), n = a.shape, b.shape[1]
    c = a.new_empty(m, n)
    strides = b.stride()
    if bug == "strided_means_transposed":
        strides = (n, 1) if b.is_contiguous() else (1, k)

    def grid(meta):
        return (triton.cdiv(m, meta["BM"]) * triton.cdiv(n, meta["BN"]),)

    grouped_kernel[grid](a, b, c, m, n, k, *a.stride(), *strides, GROUP=4, BUG=bug)
    return c


@triton.jit
def split_kernel(
    A, B, C, m, n, k, sam, sak, sbk, sbn, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr
):
    rows = tl.program_id(0) // tl.cdiv(n, BN) * BM + tl.arange(0, BM)
    cols = tl.program_id(0) % tl.cdiv(n, BN) * BN + tl.arange(0, BN)
    acc = tl.zeros([BM, BN], tl.float32)
    for start in range(tl.program_id(1) * BK, k, tl.num_programs(1) * BK):
        inner = start + tl.arange(0, BK)
        a = load_tile(A, rows, inner, m, k, sam, sak)
        b = load_tile(B, inner, cols, k, n, sbk, sbn)
        acc += tl.dot(a, b, input_precision="ieee")
    at = rows.to(tl.int64)[:, None] * n + cols[None, :]
    tl.atomic_add(C + at, acc, (rows[:, None] < m) & (cols[None, :] < n))


split_with_reset = triton.autotune(configs(), ["m", "n", "k"], reset_to_zero=["C"])(split_kernel)
split_without_reset = triton.autotune(configs(), ["m", "n", "k"])(split_kernel)


def split_k(a, b, bug):
    (m, k), n = a.shape, b.shape[1]
    c = a.new_zeros(m, n, dtype=torch.float32)

    def grid(meta):
        return (triton.cdiv(m, meta["BM"]) * triton.cdiv(n, meta["BN"]), SPLITS)

    kernel = split_without_reset if bug == "tuning_accumulates" else split_with_reset
    kernel[grid](a, b, c, m, n, k, *a.stride(), *b.stride())
    return c.to(a.dtype)


def product(a, b, launch, bug):
    if a.numel() == 0 or b.numel() == 0:
        return a.new_zeros(a.shape[0], b.shape[1])
    return launch(a, b, bug)


class Matmul(torch.autograd.Function):
    @staticmethod
    def forward(ctx, a, b, launch, bug):
        ctx.save_for_backward(a, b)
        ctx.how = launch, bug
        return product(a, b, launch, bug)

    @staticmethod
    @once_differentiable
    def backward(ctx, dc):
        a, b = ctx.saved_tensors
        da = product(dc, b.t(), *ctx.how) if ctx.needs_input_grad[0] else None
        db = product(a.t(), dc, *ctx.how) if ctx.needs_input_grad[1] else None
        return da, db, None, None


def make(bug, launch=grouped):
    if bug == "tuning_accumulates":
        launch = split_k

    def matmul(a, b):
        require_floats(a, b)
        assert a.ndim == b.ndim == 2 and a.shape[1] == b.shape[0], "shapes do not match"
        assert a.dtype == b.dtype, "dtypes do not match"
        return Matmul.apply(a, b, launch, bug)

    return matmul


def samples(device, dtype):
    draw = normal(device, dtype)
    return [(draw(40, 24), draw(24, 16)), (draw(7, 30), draw(19, 30).t())]


family = Family("matmul", make, samples, torch_ref=reference, device="cuda")
family.right("grouped", "tiles in grouped order", make(""))
family.right("split_k", "split-K with atomic adds", make("", split_k))


@family.bug
def short_last_group(op):
    """The tile order takes the last group of rows to be full, so tiles are missed."""
    draw = normal("cuda")
    agree(op, reference, draw(20, 8), draw(8, 130))


@family.bug
def narrow_accumulator(op):
    """The accumulator is rounded to the input dtype after each block."""
    a = torch.ones(1, 1024, device="cuda", dtype=torch.bfloat16)
    b = a.t().clone()
    a[0, :32] = 256
    agree(op, reference, a, b)


@family.bug
def strided_means_transposed(op):
    """A right operand that is not contiguous is taken to be transposed."""
    draw = normal("cuda")
    agree(op, reference, draw(5, 8), draw(8, 12)[:, :6])


@family.bug
def tuning_accumulates(op):
    """The autotuner does not reset an atomic output, so the first call of a shape is wrong."""
    draw = normal("cuda")
    split_without_reset.cache.clear()
    agree(op, reference, draw(5, 9), draw(9, 3))
