"""Soft capping of logits, cap * tanh(x / cap)."""

import torch
import triton
import triton.language as tl
from torch.autograd.function import once_differentiable

from ...library.common import (
    Draw,
    column_major,
    domain,
    family,
    require,
    require_floats,
    widen,
    witness,
)

BLOCK = 1024
PROGRAMS = 32


def check(x, cap):
    require(x.is_floating_point(), "expected floats")
    require(1e-2 <= cap <= 1e4, "cap is out of range")


def reference(x, cap):
    check(x, cap)
    return (cap * (widen(x) / cap).tanh()).to(x.dtype)


@triton.jit
def capped(x, cap, BUG: tl.constexpr):
    z = x / cap
    if BUG == "tanh_overflows":
        e = tl.exp(2 * z)
        far = (e - 1) / (e + 1)
    else:
        e = tl.exp(-2 * tl.abs(z))
        far = tl.where(z < 0, e - 1, 1 - e) / (1 + e)
    near = tl.abs(z) < 0.3
    s = tl.where(near, z * z, 0.0)
    series = -17 / 315 + s * (62 / 2835 - s * (1382 / 155925))
    series = 1 + s * (-1 / 3 + s * (2 / 15 + s * series))
    return tl.where(near, x * series, cap * far)


@triton.jit
def softcap_kernel(X, G, Y, n, span, cap, BACK: tl.constexpr, BUG: tl.constexpr, B: tl.constexpr):
    for step in range(span):
        at = (step * tl.num_programs(0) + tl.program_id(0)).to(tl.int64) * B + tl.arange(0, B)
        x = tl.load(X + at, at < n, other=0).to(tl.float32)
        if BACK:
            e = tl.exp(-2 * tl.abs(x / cap))
            y = tl.load(G + at, at < n, other=0).to(tl.float32) * (4 * e / ((1 + e) * (1 + e)))
        else:
            y = capped(x, cap, BUG)
        tl.store(Y + at, y.to(Y.dtype.element_ty), at < n)


def make(bug, persistent=True):
    def launch(x, grad, cap, backward):
        out = x.new_empty(x.shape)
        if blocks := triton.cdiv(x.numel(), BLOCK):
            programs = min(blocks, PROGRAMS) if persistent else blocks
            span = blocks // programs if bug == "last_wave" else triton.cdiv(blocks, programs)
            softcap_kernel[(programs,)](
                x.contiguous(), grad, out, x.numel(), span, cap, backward, bug, BLOCK
            )
        return out

    class Softcap(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, cap):
            ctx.save_for_backward(x)
            ctx.cap = cap
            return launch(x, None, cap, False)

        @staticmethod
        @once_differentiable
        def backward(ctx, grad):
            grad = grad.clone() if bug == "grad_layout" else grad.contiguous()
            return launch(ctx.saved_tensors[0], grad, ctx.cap, True), None

    def softcap(x, cap):
        check(x, cap)
        require_floats(x)
        return Softcap.apply(x, float(cap))

    return softcap


def samples(device, dtype):
    d = Draw(device, dtype)
    return [(d.normal(4, 50) * 20, 30.0), (d.normal(2, 3, 200) * 10, 50.0)]


def sweep(d, n):
    scaled = [(d.normal(n, 5) * scale, 30.0) for scale in (1e-3, 10, 1e4)]
    return [*scaled, (d.normal(n, 300), 0.5), (d.normal(0, n), 1.0)]


BUGS = {
    "tanh_overflows": ("numerics", witness(reference, lambda d: (d.normal(40) * 3000, 30.0))),
    "last_wave": ("tail", witness(reference, lambda d: (d.normal(40000), 2.0))),
    "grad_layout": (
        "stride",
        witness(
            reference,
            lambda d: (d.normal(4, 6), 2.0),
            (0,),
            make_grad=lambda y: column_major(Draw(y.device).normal(*y.shape)),
        ),
    ),
}
WRT = (0,)
CASES = family(
    "softcap",
    make,
    {"one_block_each": make("", persistent=False)},
    BUGS,
    samples,
    torch_ref=reference,
    valid=domain(check, lambda x, cap: not x.isnan().any()),
    derivatives=1,
    device="cuda",
)
