"""Add a bias and apply the tanh form of GELU."""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch.autograd.function import once_differentiable

from ...library.common import (
    Draw,
    assert_close,
    bounded,
    domain,
    family,
    require,
    require_floats,
    widen,
    witness,
)

WRT = (0, 1)
ROWS, COLS = 32, 64


def check(x, bias):
    require(x.dim() == 2 and bias.shape == x.shape[1:], "expected (rows, n) and (n,)")
    require(x.dtype == bias.dtype, "dtypes differ")


def reference(x, bias):
    check(x, bias)
    return F.gelu(widen(x) + widen(bias), approximate="tanh").to(x.dtype)


@triton.jit
def forward_kernel(
    X, B, Y, m, n, x_row, x_col, BUG: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr
):
    pid, across = tl.program_id(0).to(tl.int64), tl.cdiv(n, COLS)
    rows = pid // across * ROWS + tl.arange(0, ROWS)[:, None]
    cols = pid % across * COLS + tl.arange(0, COLS)[None, :]
    mask = (rows < m) & (cols < n)
    z = tl.load(X + rows * x_row + cols * x_col, mask, 0.0).to(tl.float32)
    z += tl.load(B + cols, cols < n, 0.0).to(tl.float32)
    inner = 1.5957691216057308 * z * (1 + 0.044715 * z * z)
    if BUG == "exp_overflow":
        grown = tl.exp(inner)
        gate = grown / (grown + 1)
    else:
        gate = tl.sigmoid(inner)
    tl.store(Y + rows * n + cols, z * gate, mask)


@triton.jit
def backward_kernel(
    X,
    B,
    G,
    DX,
    DB,
    m,
    n,
    x_row,
    x_col,
    g_row,
    g_col,
    db_row,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
):
    pid, across = tl.program_id(0).to(tl.int64), tl.cdiv(n, COLS)
    rows = pid // across * ROWS + tl.arange(0, ROWS)[:, None]
    cols = pid % across * COLS + tl.arange(0, COLS)[None, :]
    mask = (rows < m) & (cols < n)
    z = tl.load(X + rows * x_row + cols * x_col, mask, 0.0).to(tl.float32)
    z += tl.load(B + cols, cols < n, 0.0).to(tl.float32)
    grad = tl.load(G + rows * g_row + cols * g_col, mask, 0.0).to(tl.float32)
    inner = 1.5957691216057308 * z * (1 + 0.044715 * z * z)
    slope = 1.5957691216057308 * (1 + 0.134145 * z * z)
    dz = grad * (tl.sigmoid(inner) * (1 + z * tl.sigmoid(-inner) * slope))
    tl.store(DX + rows * n + cols, dz, mask)
    tl.store(DB + pid // across * db_row + cols, tl.sum(dz, 0)[None, :], cols < n)


def tiles(x):
    return (triton.cdiv(x.shape[0], ROWS) * triton.cdiv(x.shape[1], COLS),)


def run_forward(x, bias, bug=""):
    check(x, bias)
    require_floats(x)
    out = x.new_empty(x.shape)
    bias = bias if bug == "bias_stride" else bias.contiguous()
    if x.numel():
        forward_kernel[tiles(x)](x, bias, out, *x.shape, *x.stride(), bug, ROWS, COLS)
    return out


def make(bug):
    class BiasGelu(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, bias):
            ctx.save_for_backward(x, bias)
            return run_forward(x, bias, bug)

        @staticmethod
        @once_differentiable
        def backward(ctx, grad):
            x, bias = ctx.saved_tensors
            m, n = x.shape
            dx = grad if bug == "reuses_grad" and grad.is_contiguous() else x.new_empty(m, n)
            partial = x.new_zeros(triton.cdiv(m, ROWS), n, dtype=torch.float32)
            step = 0 if bug == "shared_partial" else n
            if x.numel():
                sizes = (m, n, *x.stride(), *grad.stride(), step, ROWS, COLS)
                backward_kernel[tiles(x)](x, bias.contiguous(), grad, dx, partial, *sizes)
            return dx, partial.sum(0).to(x.dtype)

    def bias_gelu(x, bias):
        return BiasGelu.apply(x, bias)

    return bias_gelu


class Recomputed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, bias):
        ctx.save_for_backward(x, bias)
        return run_forward(x, bias)

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        x, bias = ctx.saved_tensors
        z = (x.float() + bias.float()).contiguous()
        dz = torch.ops.aten.gelu_backward(grad.float().contiguous(), z, approximate="tanh")
        return dz.to(x.dtype), dz.sum(0).to(x.dtype)


def recomputed(x, bias):
    """Recompute the sum in the backward, and differentiate it in torch."""
    return Recomputed.apply(x, bias)


def samples(device, dtype):
    draw = Draw(device, dtype)
    return [(draw.normal(m, n), draw.normal(n)) for m, n in ((6, 48), (10, 100))]


def sweep(draw, size):
    yield draw.normal(size, 5), draw.normal(5)
    yield draw.normal(3, size) * 20, draw.normal(size)
    yield draw.normal(0, size), draw.normal(size)


def keeps_grad(op, device):
    draw = Draw(device)
    x, grad = draw.normal(4, 8).requires_grad_(), draw.normal(4, 8)
    before = grad.clone()
    torch.autograd.grad(op(x, draw.normal(8)), x, grad)
    assert_close(grad, before)


BUGS = {
    "exp_overflow": (
        "numerics",
        witness(reference, lambda d: (d.normal(4, 16) * 12, d.normal(16))),
    ),
    "bias_stride": ("strides", witness(reference, lambda d: (d.normal(4, 16), d.normal(32)[::2]))),
    "shared_partial": ("race", witness(reference, lambda d: (d.normal(70, 8), d.normal(8)), WRT)),
    "reuses_grad": ("mutation", keeps_grad),
}
CASES = family(
    "bias_gelu",
    make,
    {"recomputed": recomputed},
    BUGS,
    samples,
    torch_ref=reference,
    valid=domain(check, lambda x, b: bounded(x, b, limit=1e9)),
    derivatives=1,
    device="cuda",
)
