"""Layer norm over the last dimension, forward and backward."""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch.autograd.function import once_differentiable

from ..common import Family, agree, normal, require_floats

BACKWARD_PROGRAMS = 32


def reference(x, weight, bias, eps=1e-5):
    return F.layer_norm(x, x.shape[-1:], weight, bias, eps)


def as_rows(x):
    return x.contiguous().view(x.shape[:-1].numel(), x.shape[-1])


def check(x, weight, bias):
    require_floats(x, weight, bias)
    assert x.ndim >= 1 and weight.shape == bias.shape == x.shape[-1:], "shapes do not match"
    assert x.shape[-1] > 0, "rows must not be empty"


@triton.jit
def normalize(x, mask, n, eps, BUG: tl.constexpr):
    centered = tl.where(mask, x - tl.sum(x) / n, 0.0)
    centered = tl.where(mask, centered - tl.sum(centered) / n, 0.0)
    if BUG == "padding_in_variance":
        centered = x - tl.sum(x) / n
    var = tl.sum(centered * centered) / n
    rstd = 1.0 / tl.sqrt(var + eps)
    if BUG == "eps_outside_root":
        rstd = 1.0 / (tl.sqrt(var) + eps)
    return centered * rstd, rstd


@triton.jit
def row_forward(X, W, B, Y, n, eps, BLOCK: tl.constexpr, BUG: tl.constexpr):
    cols = tl.arange(0, BLOCK)
    mask = cols < n
    at = tl.program_id(0).to(tl.int64) * n + cols
    xhat, _ = normalize(tl.load(X + at, mask, 0.0).to(tl.float32), mask, n, eps, BUG)
    w = tl.load(W + cols, mask, 0.0).to(tl.float32)
    b = tl.load(B + cols, mask, 0.0).to(tl.float32)
    tl.store(Y + at, xhat * w + b, mask)


@triton.jit
def row_backward(X, W, DY, DX, DW, DB, m, n, share, eps, BLOCK: tl.constexpr, BUG: tl.constexpr):
    pid = tl.program_id(0).to(tl.int64)
    cols = tl.arange(0, BLOCK)
    mask = cols < n
    w = tl.load(W + cols, mask, 0.0).to(tl.float32)
    dw = tl.zeros([BLOCK], tl.float32)
    db = tl.zeros([BLOCK], tl.float32)
    for row in range(pid * share, tl.minimum((pid + 1) * share, m)):
        at = row * n + cols.to(tl.int64)
        xhat, rstd = normalize(tl.load(X + at, mask, 0.0).to(tl.float32), mask, n, eps, BUG)
        dy = tl.load(DY + at, mask, 0.0).to(tl.float32)
        wdy = w * dy
        tl.store(DX + at, (wdy - tl.sum(wdy) / n - xhat * (tl.sum(wdy * xhat) / n)) * rstd, mask)
        dw += dy * xhat
        db += dy
    tl.store(DW + pid * n + cols, dw, mask)
    tl.store(DB + pid * n + cols, db, mask)


class RowLayerNorm(torch.autograd.Function):
    """Holds a row in one block, and recomputes the statistics in the backward."""

    @staticmethod
    def forward(ctx, x, weight, bias, eps, bug):
        rows, y = as_rows(x), x.new_empty(x.shape)
        m, n = rows.shape
        block = triton.next_power_of_2(n)
        if m:
            row_forward[(m,)](rows, weight.contiguous(), bias.contiguous(), y, n, eps, block, bug)
        ctx.save_for_backward(x, weight)
        ctx.eps, ctx.bug, ctx.bias_dtype = eps, bug, bias.dtype
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx, dy):
        x, weight = ctx.saved_tensors
        rows, dx = as_rows(x), x.new_empty(x.shape)
        m, n = rows.shape
        if ctx.bug != "dense_grad_output":
            dy = dy.contiguous()
        programs = min(m, BACKWARD_PROGRAMS)
        dw, db = (x.new_empty(programs, n, dtype=torch.float32) for _ in range(2))
        if m:
            share = m // programs if ctx.bug == "rows_rounded_down" else triton.cdiv(m, programs)
            block = triton.next_power_of_2(n)
            row_backward[(programs,)](
                rows, weight.contiguous(), dy, dx, dw, db, m, n, share, ctx.eps, block, ctx.bug
            )
        return dx, dw.sum(0).to(weight.dtype), db.sum(0).to(ctx.bias_dtype), None, None


def make(bug):
    def layer_norm(x, weight, bias, eps=1e-5):
        check(x, weight, bias)
        assert x.shape[-1] <= 16384, "a row must fit in one block"
        return RowLayerNorm.apply(x, weight, bias, float(eps), bug)

    return layer_norm


@triton.jit
def looped_forward(X, XHAT, RSTD, n, eps, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    X += row * n
    XHAT += row * n
    lanes = tl.arange(0, BLOCK)
    total = tl.zeros([BLOCK], tl.float32)
    for start in range(0, n, BLOCK):
        total += tl.load(X + start + lanes, start + lanes < n, 0.0).to(tl.float32)
    mean = tl.sum(total) / n
    total = tl.zeros([BLOCK], tl.float32)
    for start in range(0, n, BLOCK):
        mask = start + lanes < n
        total += tl.where(mask, tl.load(X + start + lanes, mask, 0.0).to(tl.float32) - mean, 0.0)
    residue = tl.sum(total) / n
    total = tl.zeros([BLOCK], tl.float32)
    for start in range(0, n, BLOCK):
        mask = start + lanes < n
        d = tl.load(X + start + lanes, mask, 0.0).to(tl.float32) - mean - residue
        total += tl.where(mask, d * d, 0.0)
    rstd = 1.0 / tl.sqrt(tl.sum(total) / n + eps)
    tl.store(RSTD + row, rstd)
    for start in range(0, n, BLOCK):
        mask = start + lanes < n
        d = tl.load(X + start + lanes, mask, 0.0).to(tl.float32) - mean - residue
        tl.store(XHAT + start + lanes, d * rstd, mask)


class LoopedLayerNorm(torch.autograd.Function):
    """Normalizes rows of any length in a loop. The affine part and the backward are in torch."""

    @staticmethod
    def forward(ctx, x, weight, bias, eps):
        rows = as_rows(x)
        m, n = rows.shape
        xhat = x.new_empty(x.shape, dtype=torch.float32)
        rstd = xhat.new_empty(*x.shape[:-1], 1)
        if m:
            looped_forward[(m,)](rows, xhat, rstd, n, eps, BLOCK=1024)
        ctx.save_for_backward(xhat, rstd, weight)
        ctx.dtypes = x.dtype, weight.dtype, bias.dtype
        return (xhat * weight.float() + bias.float()).to(x.dtype)

    @staticmethod
    @once_differentiable
    def backward(ctx, dy):
        xhat, rstd, weight = ctx.saved_tensors
        dy = dy.float()
        wdy = dy * weight.float()
        dx = (wdy - wdy.mean(-1, True) - xhat * (wdy * xhat).mean(-1, True)) * rstd
        grads = dx, as_rows(dy * xhat).sum(0), as_rows(dy).sum(0)
        return *(g.to(dtype) for g, dtype in zip(grads, ctx.dtypes, strict=True)), None


def looped_layer_norm(x, weight, bias, eps=1e-5):
    check(x, weight, bias)
    return LoopedLayerNorm.apply(x, weight, bias, float(eps))


def samples(device, dtype):
    draw = normal(device, dtype)
    return [(draw(6, 64), draw(64), draw(64), 1e-5), (draw(2, 5, 128), draw(128), draw(128), 1e-6)]


family = Family("layer_norm", make, samples, torch_ref=reference, device="cuda")
family.right("row", "one block per row", make(""))
family.right("looped", "loop over blocks of a row", looped_layer_norm)


@family.bug
def padding_in_variance(op):
    """Lanes past the end of the row count in the variance."""
    draw = normal("cuda")
    agree(op, reference, draw(3, 40) + 2, draw(40), draw(40))


@family.bug
def eps_outside_root(op):
    """Epsilon is added to the standard deviation, not the variance."""
    draw = normal("cuda")
    agree(op, reference, draw(3, 32) * 1e-3, draw(32), draw(32))


@family.bug
def dense_grad_output(op):
    """The backward takes grad_output to be contiguous."""
    draw = normal("cuda")
    dy = draw(32, 4).t()
    agree(op, reference, draw(4, 32), draw(32), draw(32), wrt=[0], cotangent=lambda _: dy)


@family.bug
def rows_rounded_down(op):
    """Rows per backward program are rounded down, which drops the last rows."""
    draw = normal("cuda")
    agree(op, reference, draw(35, 16), draw(16), draw(16), wrt=[1, 2])
