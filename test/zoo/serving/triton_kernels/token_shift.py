"""RWKV token shift: the previous token less the current one, starting from a carried state."""

import torch
import triton
import triton.language as tl
from torch.autograd.function import once_differentiable

from ...library.common import Draw, bounded, domain, family, require, require_floats, widen, witness

ROWS, COLUMNS = 32, 64


def check(x, state):
    require(x.dim() == 3 and x.is_floating_point(), "expected (batch, time, channels)")
    require(x.shape[1] > 0, "expected at least one token")
    require(state.shape == x.shape[::2] and state.dtype == x.dtype, "state does not match")


def reference(x, state):
    check(x, state)
    wide = widen(x)
    return (torch.cat([widen(state)[:, None], wide[:, :-1]], 1) - wide).to(x.dtype)


@triton.jit
def shift_kernel(
    X, S, Y, time, width, xb, xt, xc, sb, sc,
    BACK: tl.constexpr, BUG: tl.constexpr, BT: tl.constexpr, BC: tl.constexpr,
):  # fmt: skip
    program = tl.program_id(0).to(tl.int64)
    across, down = tl.cdiv(width, BC), tl.cdiv(time, BT)
    b = program // across // down
    t = (program // across % down * BT + tl.arange(0, BT))[:, None]
    c = (program % across * BC + tl.arange(0, BC))[None, :]
    inside = (t < time) & (c < width)
    here = X + b * xb + t * xt + c * xc
    if BACK:
        follows = t + 1 < time
        if BUG == "backward_seam":
            follows = follows & (t % BT < BT - 1)
        other = tl.load(here + xt, inside & follows, other=0).to(tl.float32)
    else:
        first = tl.load(S + b * sb + c * sc, c < width, other=0).to(tl.float32)
        other = tl.load(here - xt, inside & (t > 0), other=0).to(tl.float32)
        other = tl.where(t == 0, first, other)
    y = other - tl.load(here, inside, other=0).to(tl.float32)
    tl.store(Y + (b * time + t) * width + c, y.to(Y.dtype.element_ty), inside)


@triton.jit
def flat_kernel(X, S, Y, n, time, width, BACK: tl.constexpr, B: tl.constexpr):
    at = tl.program_id(0).to(tl.int64) * B + tl.arange(0, B)
    t = at // width % time
    if BACK:
        other = tl.load(X + at + width, (at < n) & (t + 1 < time), other=0).to(tl.float32)
    else:
        carried = S + at // width // time * width + at % width
        other = tl.load(tl.where(t == 0, carried, X + at - width), at < n, other=0).to(tl.float32)
    y = other - tl.load(X + at, at < n, other=0).to(tl.float32)
    tl.store(Y + at, y.to(Y.dtype.element_ty), at < n)


def make(bug, flat=False):
    def launch(x, state, backward):
        batch, time, width = x.shape
        out = x.new_empty(x.shape)
        if not out.numel():
            return out
        if flat:
            flat_kernel[(triton.cdiv(x.numel(), 1024),)](
                x.contiguous(), state.contiguous(), out, x.numel(), time, width, backward, 1024
            )
            return out
        carried = (width, 1) if bug == "state_stride" and not backward else state.stride()
        programs = batch * triton.cdiv(time, ROWS) * triton.cdiv(width, COLUMNS)
        shift_kernel[(programs,)](
            x, state, out, time, width, *x.stride(), *carried, backward, bug, ROWS, COLUMNS
        )
        return out

    class TokenShift(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, state):
            return launch(x, state, False)

        @staticmethod
        @once_differentiable
        def backward(ctx, grad):
            if bug == "single_token" and grad.shape[1] == 1:
                return -grad, torch.zeros_like(grad[:, 0])
            return launch(grad, grad[:, 0], True), grad[:, 0].clone()

    def token_shift(x, state):
        check(x, state)
        require_floats(x)
        return TokenShift.apply(x, state)

    return token_shift


def tokens(d, batch, time, width):
    return d.normal(batch, time, width), d.normal(batch, width)


def samples(device, dtype):
    d = Draw(device, dtype)
    return [tokens(d, 2, 9, 16), tokens(d, 3, 20, 40)]


def sweep(d, n):
    return [tokens(d, 2, n, 3), tokens(d, 2, 3, n), tokens(d, 0, n, 2)]


BUGS = {
    "backward_seam": ("backward", witness(reference, lambda d: tokens(d, 1, 40, 4), (0,))),
    "single_token": ("backward", witness(reference, lambda d: tokens(d, 2, 1, 4), (0, 1))),
    "state_stride": (
        "stride",
        witness(reference, lambda d: (d.normal(2, 5, 4), d.normal(2, 5, 4)[:, -1])),
    ),
}
WRT = (0, 1)
CASES = family(
    "token_shift",
    make,
    {"flat": make("", flat=True)},
    BUGS,
    samples,
    torch_ref=reference,
    valid=domain(check, bounded),
    derivatives=1,
    device="cuda",
)
