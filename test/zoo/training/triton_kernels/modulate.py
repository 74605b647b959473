"""Scale and shift the tokens of each sample, as diffusion transformers do."""

import torch
import triton
import triton.language as tl
from torch.autograd.function import once_differentiable

from ...library.common import Draw, bounded, domain, family, require, require_floats, widen, witness

TOKENS, CHANNELS = 16, 64


def check(x, scale, shift):
    require(x.dim() == 3, "expected batch, tokens and channels")
    require(scale.shape == shift.shape == x.shape[::2], "expected one row for each sample")


def reference(x, scale, shift):
    check(x, scale, shift)
    return (widen(x) * (1 + widen(scale)[:, None]) + widen(shift)[:, None]).to(x.dtype)


@triton.jit
def forward_kernel(
    x,
    scale,
    shift,
    out,
    tokens,
    width,
    tiles,
    scale_b,
    scale_c,
    shift_b,
    shift_c,
    TOKENS: tl.constexpr,
    CHANNELS: tl.constexpr,
):
    pid = tl.program_id(0).to(tl.int64)
    b = pid // tiles
    t = (pid % tiles * TOKENS + tl.arange(0, TOKENS))[:, None]
    for start in range(0, width, CHANNELS):
        c = (start + tl.arange(0, CHANNELS)).to(tl.int64)[None, :]
        gain = tl.load(scale + b * scale_b + c * scale_c, c < width, other=0.0).to(tl.float32)
        bias = tl.load(shift + b * shift_b + c * shift_c, c < width, other=0.0).to(tl.float32)
        at, inside = (b * tokens + t) * width + c, (t < tokens) & (c < width)
        v = tl.load(x + at, inside, other=0.0).to(tl.float32)
        tl.store(out + at, v * (1 + gain) + bias, inside)


@triton.jit
def flat_kernel(x, scale, shift, out, count, plane, width):
    at = tl.program_id(0).to(tl.int64) * 1024 + tl.arange(0, 1024)
    row = at // plane * width + at % width
    v = tl.load(x + at, at < count, other=0.0).to(tl.float32)
    gain = tl.load(scale + row, at < count, other=0.0).to(tl.float32)
    bias = tl.load(shift + row, at < count, other=0.0).to(tl.float32)
    tl.store(out + at, tl.fma(v, 1 + gain, bias), at < count)


@triton.jit
def backward_kernel(
    x,
    scale,
    grad,
    dx,
    dscale,
    dshift,
    tokens,
    width,
    tiles,
    TOKENS: tl.constexpr,
    CHANNELS: tl.constexpr,
    BUG: tl.constexpr,
):
    pid = tl.program_id(0).to(tl.int64)
    b = pid // tiles
    c = pid % tiles * CHANNELS + tl.arange(0, CHANNELS)
    gain = tl.load(scale + b * width + c, c < width, other=0.0).to(tl.float32)
    products = tl.zeros([CHANNELS], tl.float32)
    sums = tl.zeros([CHANNELS], tl.float32)
    for start in range(0, tokens, TOKENS):
        t = (start + tl.arange(0, TOKENS))[:, None]
        if BUG == "clamped_tail":
            t = tl.minimum(t, tokens - 1)
        at, inside = (b * tokens + t) * width + c[None, :], (t < tokens) & (c[None, :] < width)
        g = tl.load(grad + at, inside, other=0.0).to(tl.float32)
        products += tl.sum(g * tl.load(x + at, inside, other=0.0).to(tl.float32), 0)
        sums += tl.sum(g, 0)
        if BUG == "half_accumulator":
            products = products.to(dscale.dtype.element_ty).to(tl.float32)
            sums = sums.to(dshift.dtype.element_ty).to(tl.float32)
        tl.store(dx + at, g * (1 + gain[None, :]), inside)
    tl.store(dscale + b * width + c, products, c < width)
    tl.store(dshift + b * width + c, sums, c < width)


def make(bug, flat=False):
    class Modulate(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, scale, shift):
            ctx.save_for_backward(x, scale)
            batch, tokens, width = x.shape
            x, out, count = x.contiguous(), x.new_empty(x.shape), x.numel()
            if count and flat:
                flat_kernel[(triton.cdiv(count, 1024),)](
                    x, scale.contiguous(), shift.contiguous(), out, count, tokens * width, width
                )
            elif count:
                tiles = triton.cdiv(tokens, TOKENS)
                strides = scale.stride() + (scale if bug == "shared_strides" else shift).stride()
                forward_kernel[(batch * tiles,)](
                    x, scale, shift, out, tokens, width, tiles, *strides, TOKENS, CHANNELS
                )
            return out

        @staticmethod
        @once_differentiable
        def backward(ctx, grad):
            x, scale, grad = (t.contiguous() for t in (*ctx.saved_tensors, grad))
            batch, tokens, width = x.shape
            dx = grad if bug == "reuses_gradient" else x.new_empty(x.shape)
            dscale, dshift = x.new_zeros(batch, width), x.new_zeros(batch, width)
            if x.numel():
                tiles = triton.cdiv(width, CHANNELS)
                backward_kernel[(batch * tiles,)](
                    x, scale, grad, dx, dscale, dshift, tokens, width, tiles, TOKENS, CHANNELS, bug
                )
            return dx, dscale, dshift

    def modulate(x, scale, shift):
        check(x, scale, shift)
        require_floats(x)
        require(x.dtype == scale.dtype == shift.dtype, "expected one dtype")
        return Modulate.apply(x, scale, shift)

    return modulate


def inputs(draw, batch, tokens, width):
    return draw.normal(batch, tokens, width), draw.normal(batch, width), draw.normal(batch, width)


def samples(device, dtype):
    draw = Draw(device, dtype)
    return [inputs(draw, 2, 16, 24), inputs(draw, 3, 32, 80)]


def transposed_shift(draw):
    return draw.normal(3, 16, 8), draw.normal(3, 8), draw.normal(8, 3).T


def with_residual(op, device):
    """Share the incoming gradient with a skip connection."""

    def block(function):
        return lambda x, scale, shift: 2 * x + function(x, scale, shift)

    witness(block(reference), lambda d: inputs(d, 2, 16, 24), (0,))(block(op), device)


BUGS = {
    "shared_strides": ("stride", witness(reference, transposed_shift)),
    "clamped_tail": ("tail", witness(reference, lambda d: inputs(d, 2, 20, 8), (0, 1, 2))),
    "half_accumulator": (
        "accumulation",
        witness(reference, lambda d: inputs(d, 1, 8192, 4), (2,), torch.bfloat16, torch.ones_like),
    ),
    "reuses_gradient": ("mutation", with_residual),
}
CASES = family(
    "modulate",
    make,
    {"flat": make("", flat=True)},
    BUGS,
    samples,
    torch_ref=reference,
    device="cuda",
    valid=domain(check, lambda x, scale, shift: bounded(x, scale, shift)),
    derivatives=1,
)
