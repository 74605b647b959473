"""Dynamic tanh, ``gamma * tanh(alpha * x) + beta``, as in Liger."""

import torch
import triton
import triton.language as tl
from torch.autograd.function import once_differentiable

from ..common import Draw, assert_agrees, assert_close, family, require, require_floats, widen

BLOCK = 256
MAX_GROUPS = 32


def reference(x, alpha, gamma, beta):
    return (widen(gamma) * torch.tanh(widen(alpha) * widen(x)) + widen(beta)).to(x.dtype)


@triton.jit
def _tanh(z, BUG: tl.constexpr):
    """Return tanh and its derivative. A series avoids cancellation near zero."""
    e = tl.exp(-2 * tl.abs(z))
    far = tl.where(z < 0, e - 1, 1 - e) / (1 + e)
    if BUG == "exp_overflow":
        far = (tl.exp(2 * z) - 1) / (tl.exp(2 * z) + 1)
    s = z * z
    near = z * (1 + s * (-1 / 3 + s * (2 / 15 + s * (-17 / 315 + s * (62 / 2835)))))
    return tl.where(s < 0.0625, near, far), 4 * e / ((1 + e) * (1 + e))


@triton.jit
def _forward(X, Alpha, Gamma, Beta, Y, total, n, BLOCK: tl.constexpr, BUG: tl.constexpr):
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    live = index < total
    x = tl.load(X + index, live, 0.0).to(tl.float32)
    t, _ = _tanh(tl.load(Alpha).to(tl.float32) * x, BUG)
    gamma = tl.load(Gamma + index % n, live, 0.0).to(tl.float32)
    tl.store(Y + index, gamma * t + tl.load(Beta + index % n, live, 0.0).to(tl.float32), live)


@triton.jit
def _backward(
    X, Alpha, Gamma, G, DX, Partial, rows, n, share, tiles, BLOCK: tl.constexpr, BUG: tl.constexpr
):
    pid = tl.program_id(0).to(tl.int64)
    group = pid // tiles
    cols = pid % tiles * BLOCK + tl.arange(0, BLOCK)
    live = cols < n
    alpha = tl.load(Alpha).to(tl.float32)
    gamma = tl.load(Gamma + cols, live, 0.0).to(tl.float32)
    dalpha = tl.zeros((BLOCK,), tl.float32)
    dgamma = tl.zeros((BLOCK,), tl.float32)
    dbeta = tl.zeros((BLOCK,), tl.float32)
    for row in range(group * share, tl.minimum((group + 1) * share, rows)):
        offsets = cols + row * tl.cast(n, tl.int64)
        x = tl.load(X + offsets, live, 0.0).to(tl.float32)
        g = tl.load(G + offsets, live, 0.0).to(tl.float32)
        t, slope = _tanh(alpha * x, BUG)
        dz = g * gamma * slope
        tl.store(DX + offsets, dz * alpha, live)
        dalpha += dz * x
        dgamma += g * t
        if BUG == "last_row_only":
            dbeta = g
        else:
            dbeta += g
    tl.store(Partial + group * 3 * n + cols, dalpha, live)
    tl.store(Partial + (group * 3 + 1) * n + cols, dgamma, live)
    tl.store(Partial + (group * 3 + 2) * n + cols, dbeta, live)


class DynamicTanh(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, alpha, gamma, beta, bug):
        ctx.save_for_backward(x, alpha, gamma, beta)
        ctx.bug = bug
        y = x.new_empty(x.shape)
        tensors = (t.contiguous() for t in (x, alpha, gamma, beta))
        _forward[(triton.cdiv(y.numel(), 1024),)](*tensors, y, y.numel(), len(gamma), 1024, bug)
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        x, alpha, gamma, beta = (t.contiguous() for t in ctx.saved_tensors)
        grad = grad.contiguous()
        rows, n = x.shape[:-1].numel(), len(gamma)
        groups, tiles = max(min(rows, MAX_GROUPS), 1), triton.cdiv(n, BLOCK)
        dx = grad if ctx.bug == "overwrites_grad" else x.new_empty(x.shape)
        partial = x.new_empty((groups, 3, n), dtype=torch.float32)
        sizes = (rows, n, triton.cdiv(rows, groups), tiles)
        _backward[(groups * tiles,)](x, alpha, gamma, grad, dx, partial, *sizes, BLOCK, ctx.bug)
        dalpha, dgamma, dbeta = partial.sum(0)
        dalpha = dalpha.sum(0, keepdim=True).to(alpha.dtype)
        return dx, dalpha, dgamma.to(gamma.dtype, copy=True), dbeta.to(beta.dtype, copy=True), None


@triton.jit
def _tanh_and_slope(Z, T, Slope, total, BLOCK: tl.constexpr):
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    t, slope = _tanh(tl.load(Z + index, index < total, 0.0), "")
    tl.store(T + index, t, index < total)
    tl.store(Slope + index, slope, index < total)


class Tanh(torch.autograd.Function):
    @staticmethod
    def forward(ctx, z):
        t, slope = z.new_empty(z.shape), z.new_empty(z.shape)
        _tanh_and_slope[(triton.cdiv(z.numel(), 1024),)](z.contiguous(), t, slope, z.numel(), 1024)
        ctx.save_for_backward(slope)
        return t

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[0]


def make(bug):
    def dynamic_tanh(x, alpha, gamma, beta):
        require_floats(x, alpha, gamma, beta)
        require(x.dim() > 0 and alpha.shape == (1,), "x needs a dimension, and alpha shape (1,)")
        require(gamma.shape == beta.shape == x.shape[-1:], "gamma and beta must match the last dim")
        return DynamicTanh.apply(x, alpha, gamma, beta, bug)

    return dynamic_tanh


def unfused(x, alpha, gamma, beta):
    require_floats(x, alpha, gamma, beta)
    return (Tanh.apply(x.float() * alpha.float()) * gamma.float() + beta.float()).to(x.dtype)


def _inputs(draw, *shape):
    return (
        draw.normal(*shape),
        0.5 + draw.uniform(1),
        draw.normal(shape[-1]),
        draw.normal(shape[-1]),
    )


def samples(device, dtype):
    draw = Draw(device, dtype)
    return [_inputs(draw, 6, 40), _inputs(draw, 2, 5, 96)]


def _outlier(op):
    x, *rest = _inputs(Draw("cuda"), 2, 8)
    x[0, 3] = 100
    assert_agrees(op, reference, (x, *rest))


def _more_rows_than_groups(op):
    assert_agrees(op, reference, _inputs(Draw("cuda"), 40, 8), [3])


def _grad_is_kept(op):
    x, *rest = _inputs(Draw("cuda"), 2, 8)
    grad = torch.ones_like(x)
    torch.autograd.grad(op(x.requires_grad_(), *rest), x, grad)
    assert_close(grad, torch.ones(2, 8))


BUGS = {
    "exp_overflow": ("tanh is inf / inf for large positive arguments", _outlier),
    "last_row_only": ("a program keeps only its last row of dbeta", _more_rows_than_groups),
    "overwrites_grad": ("backward writes into the incoming gradient", _grad_is_kept),
}
OTHERS = {"unfused": unfused}
CASES = family("dynamic_tanh", make, OTHERS, BUGS, samples, torch_ref=reference, device="cuda")
