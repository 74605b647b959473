"""Scale queries or keys to unit length along the last dim."""

import torch
import triton
import triton.language as tl
from torch.autograd.function import once_differentiable

from ...library.common import (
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

BLOCK = 256


def check(x, eps=1e-6):
    require(x.dim() >= 1 and x.shape[-1] > 0, "expected a last dim with features")
    require(1e-12 <= eps <= 1, "eps is out of range")


def reference(x, eps=1e-6):
    check(x, eps)
    wide = widen(x)
    return (wide / (wide.square().sum(-1, keepdim=True) + eps).sqrt()).to(x.dtype)


@triton.jit
def forward_kernel(x, out, eps, width, stride_r, stride_c, BLOCK: tl.constexpr, BUG: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    squares = tl.zeros([BLOCK], tl.float32)
    for start in range(0, width, BLOCK):
        c = (start + tl.arange(0, BLOCK)).to(tl.int64)
        v = tl.load(x + row * stride_r + c * stride_c, c < width, other=0.0).to(tl.float32)
        if BUG == "last_block_only":
            squares = v * v
        else:
            squares += v * v
    norm = tl.sqrt(tl.sum(squares, 0) + eps)
    for start in range(0, width, BLOCK):
        c = (start + tl.arange(0, BLOCK)).to(tl.int64)
        v = tl.load(x + row * stride_r + c * stride_c, c < width, other=0.0).to(tl.float32)
        tl.store(out + row * width + c, v / norm, c < width)


@triton.jit
def backward_kernel(x, grad, out, eps, width, BLOCK: tl.constexpr):
    base = tl.program_id(0).to(tl.int64) * width
    squares = tl.zeros([BLOCK], tl.float32)
    products = tl.zeros([BLOCK], tl.float32)
    for start in range(0, width, BLOCK):
        c = start + tl.arange(0, BLOCK)
        v = tl.load(x + base + c, c < width, other=0.0).to(tl.float32)
        squares += v * v
        products += v * tl.load(grad + base + c, c < width, other=0.0).to(tl.float32)
    norm = tl.sqrt(tl.sum(squares, 0) + eps)
    along = tl.sum(products, 0) / norm
    for start in range(0, width, BLOCK):
        c = start + tl.arange(0, BLOCK)
        v = tl.load(x + base + c, c < width, other=0.0).to(tl.float32)
        g = tl.load(grad + base + c, c < width, other=0.0).to(tl.float32)
        tl.store(out + base + c, (g - v / norm * along) / norm, c < width)


@triton.jit
def tile_kernel(x, out, eps, rows, width, BLOCK: tl.constexpr):
    r = (tl.program_id(0).to(tl.int64) * 8 + tl.arange(0, 8))[:, None]
    total = tl.zeros([8], tl.float32) + eps
    for start in range(0, width, BLOCK):
        c = (start + tl.arange(0, BLOCK))[None, :]
        v = tl.load(x + r * width + c, (r < rows) & (c < width), other=0.0).to(tl.float32)
        total += tl.sum(v * v, 1)
    inverse = tl.rsqrt(total)[:, None]
    for start in range(0, width, BLOCK):
        c = (start + tl.arange(0, BLOCK))[None, :]
        inside = (r < rows) & (c < width)
        v = tl.load(x + r * width + c, inside, other=0.0).to(tl.float32)
        tl.store(out + r * width + c, v * inverse, inside)


def make(bug, tiled=False):
    class Normalise(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, eps):
            ctx.save_for_backward(x)
            ctx.eps = 1e-6 if bug == "backward_eps" else eps
            flat = x.reshape(-1, x.shape[-1])
            rows, width = flat.shape
            out = x.new_empty(x.shape)
            if rows and tiled:
                tile_kernel[(triton.cdiv(rows, 8),)](flat.contiguous(), out, eps, rows, width, 512)
            elif rows:
                forward_kernel[(rows,)](flat, out, eps, width, *flat.stride(), BLOCK, bug)
            return out

        @staticmethod
        @once_differentiable
        def backward(ctx, grad):
            x = ctx.saved_tensors[0].contiguous()
            if bug != "gradient_layout":
                grad = grad.contiguous()
            out, width = x.new_empty(x.shape), x.shape[-1]
            if x.numel():
                backward_kernel[(x.numel() // width,)](x, grad, out, ctx.eps, width, BLOCK)
            return out, None

    def l2_norm(x, eps=1e-6):
        check(x, eps)
        require_floats(x)
        return Normalise.apply(x, float(eps))

    return l2_norm


def samples(device, dtype):
    draw = Draw(device, dtype)
    return [(draw.normal(2, 5, 64), 1e-6), (draw.normal(7, 48), 1e-5)]


def transposed_gradient(out):
    return column_major(Draw(out.device, out.dtype).normal(*out.shape))


BUGS = {
    "last_block_only": ("accumulation", witness(reference, lambda d: (d.normal(3, 512),))),
    "backward_eps": ("backward", witness(reference, lambda d: (d.normal(3, 8) / 1e3, 1e-5), (0,))),
    "gradient_layout": (
        "stride",
        witness(reference, lambda d: (d.normal(7, 48),), (0,), make_grad=transposed_gradient),
    ),
}
CASES = family(
    "l2_norm",
    make,
    {"tiled": make("", tiled=True)},
    BUGS,
    samples,
    torch_ref=reference,
    device="cuda",
    valid=domain(check, lambda x, eps=1e-6: bounded(x)),
    derivatives=1,
)
