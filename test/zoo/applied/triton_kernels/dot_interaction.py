"""The pairwise dot products of DLRM's features, as a flat lower triangle."""

import torch
import triton
import triton.language as tl
from torch.autograd.function import once_differentiable

from zoo.library.common import (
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

WRT = (0,)
TILE = 32


def check(x, itself):
    require(x.dim() == 3, "expected (batch, features, dim)")


def in_range(x, itself):
    return bounded(x, limit=1e9) and len(x) * x.shape[1] ** 2 < 2**31 and x.numel() < 2**31


def pairs(x, itself):
    return torch.tril_indices(x.shape[1], x.shape[1], 0 if itself else -1).to(x.device)


def reference(x, itself):
    check(x, itself)
    rows, cols = pairs(x, itself)
    wide = widen(x)
    return (wide @ wide.mT)[:, rows, cols].to(x.dtype)


@triton.jit
def forward_kernel(
    X,
    Y,
    n,
    dim,
    count,
    x_item,
    x_row,
    x_col,
    SELF: tl.constexpr,
    BUG: tl.constexpr,
    TILE: tl.constexpr,
):
    pid, tiles = tl.program_id(0).to(tl.int64), tl.cdiv(n, TILE)
    item, lanes = pid // tiles // tiles, tl.arange(0, TILE).to(tl.int64)
    i = pid // tiles % tiles * TILE + lanes[:, None]
    j = pid % tiles * TILE + lanes[None, :]
    X += item * x_item
    total = tl.zeros([TILE, TILE], tl.float32)
    for start in range(0, dim, TILE):
        across, down = start + lanes[None, :], start + lanes[:, None]
        left = tl.load(X + i * x_row + across * x_col, (i < n) & (across < dim), 0.0)
        right = tl.load(X + j * x_row + down * x_col, (j < n) & (down < dim), 0.0)
        total += tl.dot(left.to(tl.float32), right.to(tl.float32), input_precision="ieee")
        if BUG == "narrow_accumulator":
            total = total.to(Y.dtype.element_ty).to(tl.float32)
    tl.store(Y + item * count + i * (i - 1 + 2 * SELF) // 2 + j, total, (i < n) & (j < i + SELF))


@triton.jit
def backward_kernel(
    X,
    G,
    DX,
    n,
    dim,
    reach,
    g_item,
    g_pair,
    SELF: tl.constexpr,
    BUG: tl.constexpr,
    TILE: tl.constexpr,
):
    pid, down, across = tl.program_id(0).to(tl.int64), tl.cdiv(n, TILE), tl.cdiv(dim, TILE)
    item, lanes = pid // across // down, tl.arange(0, TILE).to(tl.int64)
    i = pid // across % down * TILE + lanes[:, None]
    cols = pid % across * TILE + lanes[None, :]
    total = tl.zeros([TILE, TILE], tl.float32)
    for start in range(0, reach, TILE):
        j, rows = start + lanes[None, :], start + lanes[:, None]
        high, low = tl.maximum(i, j), tl.minimum(i, j)
        pair = high * (high - 1 + 2 * SELF) // 2 + low
        grad = tl.load(G + item * g_item + pair * g_pair, (high < n) & (low < high + SELF), 0.0)
        grad = grad.to(tl.float32)
        if BUG != "diagonal_once":
            grad = tl.where(i == j, 2 * grad, grad)
        x = tl.load(X + (item * n + rows) * dim + cols, (rows < n) & (cols < dim), 0.0)
        total += tl.dot(grad, x.to(tl.float32), input_precision="ieee")
    tl.store(DX + (item * n + i) * dim + cols, total, (i < n) & (cols < dim))


def run_forward(x, itself, bug=""):
    check(x, itself)
    require_floats(x)
    batch, n, dim = x.shape
    count = n * (n + 1 if itself else n - 1) // 2
    out = x.new_zeros(batch, count)
    if out.numel() and dim:
        grid = (batch * triton.cdiv(n, TILE) ** 2,)
        forward_kernel[grid](x, out, n, dim, count, *x.stride(), int(bool(itself)), bug, TILE)
    return out


def make(bug):
    class Interaction(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, itself):
            ctx.save_for_backward(x)
            ctx.itself = int(bool(itself))
            return run_forward(x, itself, bug)

        @staticmethod
        @once_differentiable
        def backward(ctx, grad):
            x = ctx.saved_tensors[0].contiguous()
            batch, n, dim = x.shape
            dx = x.new_zeros(x.shape)
            reach = TILE if bug == "one_tile" else n
            strides = (grad.stride(0), 1) if bug == "grad_stride" else grad.stride()
            if x.numel() and grad.numel():
                grid = (batch * triton.cdiv(n, TILE) * triton.cdiv(dim, TILE),)
                backward_kernel[grid](x, grad, dx, n, dim, reach, *strides, ctx.itself, bug, TILE)
            return dx, None

    def dot_interaction(x, itself):
        return Interaction.apply(x, itself)

    return dot_interaction


class Unpacked(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, itself):
        ctx.save_for_backward(x)
        ctx.itself = itself
        return run_forward(x.contiguous(), itself)

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        (x,) = ctx.saved_tensors
        rows, cols = pairs(x, ctx.itself)
        square = x.new_zeros(len(x), x.shape[1], x.shape[1], dtype=torch.float32)
        square[:, rows, cols] = grad.float()
        return ((square + square.mT) @ x.float()).to(x.dtype), None


def unpacked(x, itself):
    """Spread the gradient over a square matrix, and multiply in torch."""
    return Unpacked.apply(x, itself)


def samples(device, dtype):
    draw = Draw(device, dtype)
    return [
        (draw.normal(3, 9, 16), False),
        (draw.normal(2, 27, 48), False),
        (draw.normal(2, 5, 8), True),
    ]


def sweep(draw, size):
    yield draw.normal(1, size, 5), False
    yield draw.normal(2, 4, size), True
    yield draw.normal(0, 3, size), False


def transposed_grad(out):
    return column_major(Draw(out.device, out.dtype).normal(*out.shape))


BUGS = {
    "narrow_accumulator": (
        "precision",
        witness(reference, lambda d: (d.uniform(1, 4, 8192), True), dtype=torch.bfloat16),
    ),
    "diagonal_once": ("gradient", witness(reference, lambda d: (d.normal(2, 5, 8), True), WRT)),
    "one_tile": ("size", witness(reference, lambda d: (d.normal(1, 40, 8), False), WRT)),
    "grad_stride": (
        "strides",
        witness(reference, lambda d: (d.normal(3, 5, 8), False), WRT, make_grad=transposed_grad),
    ),
}
CASES = family(
    "dot_interaction",
    make,
    {"unpacked": unpacked},
    BUGS,
    samples,
    torch_ref=reference,
    valid=domain(check, in_range),
    derivatives=1,
    device="cuda",
)
