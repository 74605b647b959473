"""Normalize groups of channels, as the blocks of a diffusion U-Net do."""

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

WRT = (0, 1, 2)
BLOCK = 256


def check(x, weight, bias, groups, eps):
    require(x.dim() == 3 and x.shape[1] > 0 and x.shape[2] > 0, "expected (batch, c, length)")
    require(weight.shape == bias.shape == x.shape[1:2], "expected one parameter per channel")
    require(x.dtype == weight.dtype == bias.dtype, "dtypes differ")
    require(groups > 0 and x.shape[1] % groups == 0, "groups must divide the channels")
    require(eps > 0, "eps must be positive")


def in_range(x, weight, bias, groups, eps):
    return bounded(x, weight, bias, limit=1e6) and 1e-8 <= eps <= 1 and len(x) * groups < 2**31


def reference(x, weight, bias, groups, eps):
    check(x, weight, bias, groups, eps)
    grouped = widen(x).unflatten(1, (groups, -1))
    centered = grouped - grouped.mean((2, 3), keepdim=True)
    normed = centered * (centered.square().mean((2, 3), keepdim=True) + eps).rsqrt()
    return (normed.flatten(1, 2) * widen(weight)[:, None] + widen(bias)[:, None]).to(x.dtype)


@triton.jit
def load_group(X, at, size, length, x_chan, x_pos):
    return tl.load(X + at // length * x_chan + at % length * x_pos, at < size, 0.0).to(tl.float32)


@triton.jit
def statistics(X, size, length, x_chan, x_pos, eps, BUG: tl.constexpr, BLOCK: tl.constexpr):
    """Give the first value, the mean relative to it, and the inverse deviation."""
    lanes = tl.arange(0, BLOCK).to(tl.int64)
    pivot = tl.load(X).to(tl.float32)
    total, squares = tl.zeros([BLOCK], tl.float32), tl.zeros([BLOCK], tl.float32)
    for start in range(0, size, BLOCK):
        x = load_group(X, start + lanes, size, length, x_chan, x_pos)
        total += tl.where(start + lanes < size, x - pivot, 0.0)
    mean = tl.sum(total) / size
    for start in range(0, size, BLOCK):
        x = load_group(X, start + lanes, size, length, x_chan, x_pos)
        if BUG != "raw_moments":
            x = tl.where(start + lanes < size, x - pivot - mean, 0.0)
        squares += x * x
    variance = tl.sum(squares) / size
    if BUG == "raw_moments":
        variance = tl.maximum(variance - (pivot + mean) * (pivot + mean), 0.0)
    return pivot, mean, 1 / tl.sqrt(variance + eps)


@triton.jit
def forward_kernel(
    X,
    W,
    B,
    Y,
    groups,
    width,
    length,
    size,
    x_item,
    x_chan,
    x_pos,
    eps,
    BUG: tl.constexpr,
    BLOCK: tl.constexpr,
):
    pid = tl.program_id(0).to(tl.int64)
    first = pid % groups * width
    X += pid // groups * x_item + first * x_chan
    pivot, mean, rstd = statistics(X, size, length, x_chan, x_pos, eps, BUG, BLOCK)
    for start in range(0, size, BLOCK):
        at = start + tl.arange(0, BLOCK).to(tl.int64)
        normed = (load_group(X, at, size, length, x_chan, x_pos) - pivot - mean) * rstd
        weight = tl.load(W + first + at // length, at < size, 0.0).to(tl.float32)
        bias = tl.load(B + first + at // length, at < size, 0.0).to(tl.float32)
        tl.store(Y + pid * size + at, normed * weight + bias, at < size)


@triton.jit
def backward_kernel(X, W, G, DX, DW, groups, width, length, size, eps, BLOCK: tl.constexpr):
    pid, lanes = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK).to(tl.int64)
    X += pid * size
    G += pid * size
    W += pid % groups * width
    pivot, mean, rstd = statistics(X, size, length, length, 1, eps, "", BLOCK)
    total, along = tl.zeros([BLOCK], tl.float32), tl.zeros([BLOCK], tl.float32)
    for start in range(0, size, BLOCK):
        at = start + lanes
        normed = (tl.load(X + at, at < size, 0.0).to(tl.float32) - pivot - mean) * rstd
        grad = tl.load(G + at, at < size, 0.0).to(tl.float32)
        tl.store(DW + pid * size + at, grad * normed, at < size)
        grad *= tl.load(W + at // length, at < size, 0.0).to(tl.float32)
        total += grad
        along += grad * normed
    offset, slope = tl.sum(total) / size, tl.sum(along) / size
    for start in range(0, size, BLOCK):
        at = start + lanes
        normed = (tl.load(X + at, at < size, 0.0).to(tl.float32) - pivot - mean) * rstd
        grad = tl.load(G + at, at < size, 0.0).to(tl.float32)
        grad *= tl.load(W + at // length, at < size, 0.0).to(tl.float32)
        tl.store(DX + pid * size + at, (grad - offset - normed * slope) * rstd, at < size)


def sizes(x, groups):
    width = x.shape[1] // groups
    return groups, width, x.shape[2], width * x.shape[2]


def make(bug):
    class GroupNorm(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, weight, bias, groups, eps):
            ctx.save_for_backward(x, weight)
            ctx.groups, ctx.eps = groups, eps
            out = torch.empty_like(x) if bug == "output_layout" else x.new_empty(x.shape)
            if x.numel():
                tensors = (x, weight.contiguous(), bias.contiguous(), out)
                forward_kernel[(len(x) * groups,)](
                    *tensors, *sizes(x, groups), *x.stride(), eps, bug, BLOCK
                )
            return out

        @staticmethod
        @once_differentiable
        def backward(ctx, grad):
            x, weight = (t.contiguous() for t in ctx.saved_tensors)
            grad, eps = grad.contiguous(), 1e-5 if bug == "backward_eps" else ctx.eps
            dx, terms = x.new_empty(x.shape), x.new_empty(x.shape, dtype=torch.float32)
            if x.numel():
                backward_kernel[(len(x) * ctx.groups,)](
                    x, weight, grad, dx, terms, *sizes(x, ctx.groups), eps, BLOCK
                )
            dweight, dbias = terms.sum((0, 2)), grad.float().sum((0, 2))
            return dx, dweight.to(x.dtype), dbias.to(x.dtype), None, None

    def group_norm(x, weight, bias, groups, eps):
        check(x, weight, bias, groups, eps)
        require_floats(x)
        return GroupNorm.apply(x, weight, bias, groups, float(eps))

    return group_norm


def separate_affine(x, weight, bias, groups, eps):
    """Normalize a float32 copy in the kernel, and scale and shift it in torch."""
    check(x, weight, bias, groups, eps)
    require_floats(x)
    ones = x.new_ones(x.shape[1], dtype=torch.float32)
    normed = make("")(x.float().contiguous(), ones, torch.zeros_like(ones), groups, eps)
    return (normed * weight.float()[:, None] + bias.float()[:, None]).to(x.dtype)


def inputs(draw, x, groups, eps=1e-5):
    return x, draw.normal(x.shape[1]), draw.normal(x.shape[1]), groups, eps


def samples(device, dtype):
    draw = Draw(device, dtype)
    return [inputs(draw, draw.normal(2, 8, 16), 2), inputs(draw, draw.normal(3, 12, 25), 4)]


def sweep(draw, size):
    yield inputs(draw, draw.normal(2, 6, size), 2)
    yield inputs(draw, draw.normal(1, size, 5) + 3, 1, 1e-2)
    yield inputs(draw, draw.normal(0, 4, size), 4)


BUGS = {
    "raw_moments": (
        "numerics",
        witness(reference, lambda d: inputs(d, d.normal(2, 4, 32) + 200, 2)),
    ),
    "output_layout": (
        "strides",
        witness(reference, lambda d: inputs(d, column_major(d.normal(2, 4, 9)), 2)),
    ),
    "backward_eps": (
        "gradient",
        witness(reference, lambda d: inputs(d, d.normal(2, 4, 9) * 0.1, 2, 1e-3), WRT),
    ),
}
CASES = family(
    "group_norm",
    make,
    {"separate_affine": separate_affine},
    BUGS,
    samples,
    torch_ref=reference,
    valid=domain(check, in_range),
    derivatives=1,
    device="cuda",
)
