"""Pad waveforms with their own mirror images."""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch.autograd.function import once_differentiable

from ...library.common import Draw, domain, family, require, require_floats, widen, witness

WRT = (0,)
BLOCK = 128


def check(x, left, right):
    require(x.dim() == 2, "expected (batch, time)")
    require(0 <= left < x.shape[1] and 0 <= right < x.shape[1], "padding out of range")


def reference(x, left, right):
    check(x, left, right)
    return F.pad(widen(x)[:, None], (left, right), mode="reflect")[:, 0].to(x.dtype)


@triton.jit
def forward_kernel(X, Y, n, width, left, across, x_row, x_col, BLOCK: tl.constexpr):
    pid = tl.program_id(0).to(tl.int64)
    row, cols = pid // across, pid % across * BLOCK + tl.arange(0, BLOCK)
    source = n - 1 - tl.abs(n - 1 - tl.abs(cols - left))
    x = tl.load(X + row * x_row + source * x_col, cols < width)
    tl.store(Y + row * width + cols, x, cols < width)


@triton.jit
def gather_kernel(G, DX, n, width, left, across, BUG: tl.constexpr, BLOCK: tl.constexpr):
    pid = tl.program_id(0).to(tl.int64)
    row, cols = pid // across, pid % across * BLOCK + tl.arange(0, BLOCK)
    base, mirrored = G + row * width + left, 2 * (n - 1) - cols
    head, tail = (cols >= 1) & (cols <= left), (cols < n - 1) & (mirrored + left < width)
    if BUG == "one_mirror":
        tail = tail & ~head
    total = tl.load(base + cols, cols < n, 0.0).to(tl.float32)
    total += tl.load(base - cols, head, 0.0).to(tl.float32)
    total += tl.load(base + mirrored, tail, 0.0).to(tl.float32)
    tl.store(DX + row * n + cols, total, cols < n)


@triton.jit
def scatter_kernel(G, DX, n, width, left, across, ATOMIC: tl.constexpr, BLOCK: tl.constexpr):
    pid = tl.program_id(0).to(tl.int64)
    row, cols = pid // across, pid % across * BLOCK + tl.arange(0, BLOCK)
    targets = DX + row * n + n - 1 - tl.abs(n - 1 - tl.abs(cols - left))
    grad = tl.load(G + row * width + cols, cols < width, 0.0).to(tl.float32)
    if ATOMIC:
        tl.atomic_add(targets, grad, cols < width)
    else:
        tl.store(targets, tl.load(targets, cols < width, 0.0) + grad, cols < width)


def make(bug, scatter=False):
    class ReflectPad(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, left, right):
            m, n = x.shape
            ctx.n, ctx.left, width = n, left, n + left + right
            out = x.new_empty(m, width)
            across = triton.cdiv(n if bug == "input_grid" else width, BLOCK)
            if m:
                forward_kernel[(m * across,)](x, out, n, width, left, across, *x.stride(), BLOCK)
            return out

        @staticmethod
        @once_differentiable
        def backward(ctx, grad):
            (m, width), grad = grad.shape, grad.contiguous()
            dx = grad.new_zeros(m, ctx.n, dtype=torch.float32)
            if scatter or bug == "plain_update":
                kernel, across, mode = scatter_kernel, triton.cdiv(width, BLOCK), scatter
            else:
                kernel, across, mode = gather_kernel, triton.cdiv(ctx.n, BLOCK), bug
            if m:
                kernel[(m * across,)](grad, dx, ctx.n, width, ctx.left, across, mode, BLOCK)
            return dx.to(grad.dtype), None, None

    def reflect_pad(x, left, right):
        check(x, left, right)
        require_floats(x)
        return ReflectPad.apply(x, left, right)

    return reflect_pad


def samples(device, dtype):
    draw = Draw(device, dtype)
    return [(draw.normal(2, 40), 4, 4), (draw.normal(3, 25), 6, 2)]


def sweep(draw, size):
    yield draw.normal(2, size), size - 1, size // 2
    yield draw.normal(1, size), 0, size - 1
    yield draw.normal(0, size), 0, 0


BUGS = {
    "input_grid": ("tail", witness(reference, lambda d: (d.normal(2, 126), 4, 4))),
    "one_mirror": ("backward", witness(reference, lambda d: (d.normal(2, 7), 4, 4), WRT)),
    "plain_update": ("race", witness(reference, lambda d: (d.normal(2, 20), 4, 4), WRT)),
}
CASES = family(
    "reflect_pad",
    make,
    {"atomic": make("", scatter=True)},
    BUGS,
    samples,
    torch_ref=reference,
    valid=domain(check, lambda *_, **__: True),
    derivatives=1,
    device="cuda",
)
