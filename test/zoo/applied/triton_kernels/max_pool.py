"""Max pooling over square windows. A NaN wins, and the first of equal values takes the gradient."""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch.autograd.function import once_differentiable

from zoo.library.common import Draw, domain, family, require, require_floats, widen, witness

WRT = (0,)
BLOCK = 256


def check(x, kernel, stride, padding, ceil_mode):
    require(x.dim() == 4 and min(x.shape[1:]) > 0, "expected (batch, c, h, w)")
    require(kernel > 0 and stride > 0 and 0 <= padding <= kernel // 2, "bad window")
    require(min(x.shape[2:]) + 2 * padding >= kernel, "the window does not fit")


def in_range(x, kernel, stride, padding, ceil_mode):
    return max(kernel, stride) < 2**15


def reference(x, kernel, stride, padding, ceil_mode):
    check(x, kernel, stride, padding, ceil_mode)
    return F.max_pool2d(widen(x), kernel, stride, padding, ceil_mode=bool(ceil_mode)).to(x.dtype)


@triton.jit
def forward_kernel(
    X,
    Y,
    Winner,
    count,
    h,
    w,
    out_h,
    out_w,
    kernel,
    stride,
    padding,
    BUG: tl.constexpr,
    BLOCK: tl.constexpr,
):
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    plane = at // out_w // out_h
    top, left = at // out_w % out_h * stride - padding, at % out_w * stride - padding
    best = tl.full([BLOCK], float("-inf"), tl.float32)
    winner = (plane * h + tl.maximum(top, 0)) * w + tl.maximum(left, 0)
    for tap in range(kernel * kernel):
        row, col = top + tap // kernel, left + tap % kernel
        inside = (at < count) & (row >= 0) & (row < h) & (col >= 0) & (col < w)
        source = (plane * h + row) * w + col
        value = tl.load(X + source, inside, 0.0).to(tl.float32)
        if BUG != "zero_padding":
            value = tl.where(inside, value, float("-inf"))
        better = value > best
        if BUG != "drops_nan":
            better |= value != value
        best = tl.where(better, value, best)
        winner = tl.where(better & inside, source, winner)
    tl.store(Y + at, best, at < count)
    tl.store(Winner + at, winner, at < count)


@triton.jit
def scatter_kernel(G, Winner, DX, count, BUG: tl.constexpr, BLOCK: tl.constexpr):
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    grad = tl.load(G + at, at < count, 0.0).to(tl.float32)
    target = DX + tl.load(Winner + at, at < count, 0)
    if BUG == "plain_add":
        tl.store(target, tl.load(target, at < count, 0.0) + grad, at < count)
    else:
        tl.atomic_add(target, grad, at < count)


@triton.jit
def gather_kernel(
    G, Winner, DX, count, h, w, out_h, out_w, reach, stride, padding, BLOCK: tl.constexpr
):
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    last_row, last_col = (at // w % h + padding) // stride, (at % w + padding) // stride
    total = tl.zeros([BLOCK], tl.float32)
    for tap in range(reach * reach):
        row, col = last_row - tap // reach, last_col - tap % reach
        inside = (at < count) & (row >= 0) & (row < out_h) & (col >= 0) & (col < out_w)
        window = (at // w // h * out_h + row) * out_w + col
        won = tl.load(Winner + window, inside, -1) == at
        total += tl.load(G + window, inside & won, 0.0).to(tl.float32)
    tl.store(DX + at, total, at < count)


def pooled(size, kernel, stride, padding, ceil_mode, bug):
    count = (size + 2 * padding - kernel + (stride - 1 if ceil_mode else 0)) // stride + 1
    starts_outside = (count - 1) * stride >= size + padding
    return count - 1 if starts_outside and bug != "extra_window" else count


def make(bug, gather=False):
    class MaxPool(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, kernel, stride, padding, ceil_mode):
            sides = [pooled(size, kernel, stride, padding, ceil_mode, bug) for size in x.shape[2:]]
            out = x.new_empty(*x.shape[:2], *sides)
            winner = torch.empty_like(out, dtype=torch.int64)
            if count := out.numel():
                sizes = (count, *x.shape[2:], *sides, kernel, stride, padding)
                forward_kernel[(triton.cdiv(count, BLOCK),)](
                    x.contiguous(), out, winner, *sizes, bug, BLOCK
                )
            ctx.save_for_backward(winner)
            ctx.shape, ctx.window = x.shape, (triton.cdiv(kernel, stride), stride, padding)
            return out

        @staticmethod
        @once_differentiable
        def backward(ctx, grad):
            dx = grad.new_zeros(ctx.shape, dtype=torch.float32)
            tensors = (grad.contiguous(), *ctx.saved_tensors, dx)
            count = dx.numel() if gather else grad.numel()
            grid = (triton.cdiv(count, BLOCK),)
            if count and gather:
                sizes = (count, *dx.shape[2:], *grad.shape[2:], *ctx.window)
                gather_kernel[grid](*tensors, *sizes, BLOCK)
            elif count:
                scatter_kernel[grid](*tensors, count, bug, BLOCK)
            return dx.to(grad.dtype), None, None, None, None

    def max_pool(x, kernel, stride, padding, ceil_mode):
        check(x, kernel, stride, padding, ceil_mode)
        require_floats(x)
        return MaxPool.apply(x, kernel, stride, padding, ceil_mode)

    return max_pool


def samples(device, dtype):
    draw = Draw(device, dtype)
    return [(draw.normal(2, 3, 8, 8), 2, 2, 0, False), (draw.uniform(1, 4, 9, 12), 3, 2, 1, False)]


def sweep(draw, size):
    yield draw.normal(1, 2, size, 5), 3, 2, 1, True
    yield draw.normal(2, 1, 3, size).round(), 2, 1, 1, False
    yield draw.normal(1, size, 4, 5), 1, 3, 0, True
    yield draw.normal(0, 2, size, 4), 1, 1, 0, False


def with_nans(draw):
    return draw.normal(1, 2, 4, 4).log(), 2, 2, 0, False


BUGS = {
    "zero_padding": (
        "masking",
        witness(reference, lambda d: (d.normal(1, 2, 6, 6) - 2, 3, 2, 1, False)),
    ),
    "drops_nan": ("nan", witness(reference, with_nans)),
    "plain_add": (
        "race",
        witness(reference, lambda d: (d.normal(1, 2, 8, 8), 3, 1, 0, False), WRT),
    ),
    "extra_window": ("shape", witness(reference, lambda d: (d.normal(1, 2, 5, 5), 2, 2, 1, True))),
}
CASES = family(
    "max_pool",
    make,
    {"gathered": make("", gather=True)},
    BUGS,
    samples,
    torch_ref=reference,
    valid=domain(check, in_range),
    derivatives=1,
    device="cuda",
)
