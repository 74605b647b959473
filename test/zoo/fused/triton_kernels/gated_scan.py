"""The recurrence h[t] = exp(g[t]) * h[t - 1] + x[t], with an initial and a final state."""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch.autograd.function import once_differentiable

from ..common import Family, agree, normal, require_floats, widen

BLOCK = 64


def reference(x, g, initial):
    h, states = widen(initial), []
    for t in range(x.shape[1]):
        h = widen(g[:, t]).exp() * h + widen(x[:, t])
        states.append(h)
    return torch.stack(states, 1).to(x.dtype), h.to(x.dtype)


def check(x, g, initial):
    require_floats(x, g, initial)
    assert x.ndim == 3 and g.shape == x.shape, "x and g must be (batch, time, channels)"
    assert initial.shape == (x.shape[0], x.shape[2]), "initial must be (batch, channels)"
    assert x.shape[1] > 0, "there must be a time step"


@triton.jit
def scan_forward(X, G, H0, Y, BEFORE, FINAL, steps, d, BLOCK: tl.constexpr, BUG: tl.constexpr):
    pid = tl.program_id(0).to(tl.int64)
    batch = pid // tl.cdiv(d, BLOCK)
    cols = pid % tl.cdiv(d, BLOCK) * BLOCK + tl.arange(0, BLOCK)
    mask = cols < d
    h = tl.load(H0 + batch * d + cols, mask, 0.0).to(tl.float32)
    for t in range(steps):
        at = (batch * steps + t) * d + cols
        tl.store(BEFORE + at, h, mask)
        gate = tl.exp(tl.load(G + at, mask, 0.0).to(tl.float32))
        h = gate * h + tl.load(X + at, mask, 0.0).to(tl.float32)
        if BUG == "narrow_state":
            h = h.to(Y.dtype.element_ty).to(tl.float32)
        tl.store(Y + at, h, mask)
    tl.store(FINAL + batch * d + cols, h, mask)


@triton.jit
def scan_backward(
    G, BEFORE, DY, DFINAL, DX, DG, DH0, steps, d, BLOCK: tl.constexpr, BUG: tl.constexpr
):
    pid = tl.program_id(0).to(tl.int64)
    batch = pid // tl.cdiv(d, BLOCK)
    cols = pid % tl.cdiv(d, BLOCK) * BLOCK + tl.arange(0, BLOCK)
    if BUG == "backward_block_offset":
        cols = tl.arange(0, BLOCK)
    mask = cols < d
    dh = tl.zeros([BLOCK], tl.float32)
    if BUG != "final_gradient_dropped":
        dh += tl.load(DFINAL + batch * d + cols, mask, 0.0).to(tl.float32)
    for back in range(steps):
        t = steps - 1 - back
        at = (batch * steps + t) * d + cols
        dh += tl.load(DY + at, mask, 0.0).to(tl.float32)
        gate = tl.exp(tl.load(G + at, mask, 0.0).to(tl.float32))
        before = tl.load(BEFORE + at, mask, 0.0)
        if BUG == "first_gate_without_state":
            before = tl.where(t > 0, before, 0.0)
        tl.store(DX + at, dh, mask)
        tl.store(DG + at, dh * before * gate, mask)
        dh *= gate
    tl.store(DH0 + batch * d + cols, dh, mask)


class FusedScan(torch.autograd.Function):
    """One kernel for each direction."""

    @staticmethod
    def forward(ctx, x, g, initial, bug):
        batch, steps, d = x.shape
        y, final = x.new_empty(x.shape), x.new_empty(batch, d)
        before = x.new_empty(x.shape, dtype=torch.float32)
        if x.numel():
            inputs = (t.contiguous() for t in (x, g, initial))
            grid = (batch * triton.cdiv(d, BLOCK),)
            scan_forward[grid](*inputs, y, before, final, steps, d, BLOCK, bug)
        ctx.save_for_backward(g, before)
        ctx.bug, ctx.dtypes = bug, (x.dtype, initial.dtype)
        return y, final

    @staticmethod
    @once_differentiable
    def backward(ctx, dy, dfinal):
        g, before = ctx.saved_tensors
        batch, steps, d = g.shape
        dx, dg = g.new_empty(g.shape, dtype=ctx.dtypes[0]), g.new_empty(g.shape)
        dh0 = g.new_empty(batch, d, dtype=ctx.dtypes[1])
        if g.numel():
            inputs = (t.contiguous() for t in (g, before, dy, dfinal))
            grid = (batch * triton.cdiv(d, BLOCK),)
            scan_backward[grid](*inputs, dx, dg, dh0, steps, d, BLOCK, ctx.bug)
        return dx, dg, dh0, None


def make(bug):
    def gated_scan(x, g, initial):
        check(x, g, initial)
        return FusedScan.apply(x, g, initial, bug)

    return gated_scan


@triton.jit
def recurrence_kernel(A, X, H0, H, steps, width, BLOCK: tl.constexpr):
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    mask = at < width
    h = tl.load(H0 + at, mask, 0.0)
    for _ in range(steps):
        h = tl.load(A + at, mask, 0.0) * h + tl.load(X + at, mask, 0.0)
        tl.store(H + at, h, mask)
        at += width


def recurrence(a, x, initial):
    """Run h = a[t] * h + x[t] along the first dimension, in float32."""
    h, width = a.new_empty(a.shape), initial.numel()
    if width:
        inputs = (t.float().contiguous() for t in (a, x, initial))
        recurrence_kernel[(triton.cdiv(width, 256),)](*inputs, h, len(a), width, 256)
    return h


class Recurrence(torch.autograd.Function):
    """Time-major. The backward is the same recurrence in reverse."""

    @staticmethod
    def forward(ctx, a, x, initial):
        h = recurrence(a, x, initial)
        ctx.save_for_backward(a, torch.cat([initial[None], h[:-1]]))
        return h

    @staticmethod
    @once_differentiable
    def backward(ctx, dy):
        a, before = ctx.saved_tensors
        following = torch.cat([a[1:], torch.zeros_like(a[:1])])
        dh = recurrence(following.flip(0), dy.flip(0), torch.zeros_like(a[0])).flip(0)
        return dh * before, dh, dh[0] * a[0]


def time_major_scan(x, g, initial):
    check(x, g, initial)
    a, inputs = g.float().exp().transpose(0, 1), x.float().transpose(0, 1)
    h = Recurrence.apply(a, inputs, initial.float())
    y = h.transpose(0, 1).clone(memory_format=torch.contiguous_format)
    return y.to(x.dtype), h[-1].to(x.dtype, copy=True)


def inputs(batch, steps, d, device="cuda", dtype=torch.float32):
    draw = normal(device, dtype)
    x = draw(batch, steps, d)
    return x, F.logsigmoid(draw(batch, steps, d)), x.new_zeros(batch, d)


def samples(device, dtype):
    return [inputs(2, 7, 16, device, dtype), inputs(3, 5, 40, device, dtype)]


family = Family("gated_scan", make, samples, torch_ref=reference, device="cuda")
family.right("fused", "a forward and a backward kernel", make(""))
family.right("time_major", "one kernel run in both directions", time_major_scan)


@family.bug
def narrow_state(op):
    """The state is carried in the input dtype."""
    x, g, initial = inputs(1, 64, 2, dtype=torch.bfloat16)
    agree(op, reference, torch.ones_like(x), torch.zeros_like(g), initial + 256)


@family.bug
def backward_block_offset(op):
    """The backward leaves out the offset of the channel block."""
    agree(op, reference, *inputs(1, 3, 80), wrt=[0])


@family.bug
def final_gradient_dropped(op):
    """The backward ignores the gradient of the final state."""
    agree(op, reference, *inputs(2, 3, 8), wrt=[0])


@family.bug
def first_gate_without_state(op):
    """The first gate's gradient takes the initial state to be zero."""
    x, g, initial = inputs(2, 3, 8)
    agree(op, reference, x, g, initial + 1, wrt=[1])
