"""The transducer joint: the sum of every frame and every label, with zeros for the padding."""

import torch
import triton
import triton.language as tl
from torch.autograd.function import once_differentiable

from ...library.common import (
    INDICES,
    Draw,
    bounded,
    domain,
    family,
    require,
    require_floats,
    widen,
    witness,
)


def check(f, g, f_len, g_len):
    require(f.dim() == g.dim() == 3 and f.shape[::2] == g.shape[::2], "expected (batch, n, width)")
    require(f.is_floating_point() and f.dtype == g.dtype, "the dtypes differ")
    require(f.numel() * g.shape[1] <= 2**26, "the output is too large")
    for x, lengths in ((f, f_len), (g, g_len)):
        require(lengths.shape == x.shape[:1] and lengths.dtype in INDICES, "expected lengths")
        require(((lengths >= 0) & (lengths <= x.shape[1])).all(), "a length is out of range")


def real(x, lengths):
    return torch.arange(x.shape[1], device=x.device) < lengths[:, None]


def values(f, g, f_len, g_len):
    return bounded(f[real(f, f_len)], g[real(g, g_len)])


def pairs(f, g, f_len, g_len):
    return (real(f, f_len)[:, :, None] & real(g, g_len)[:, None])[..., None]


def reference(f, g, f_len, g_len):
    check(f, g, f_len, g_len)
    total = widen(f)[:, :, None] + widen(g)[:, None]
    return total.where(pairs(f, g, f_len, g_len), 0).to(f.dtype)


@triton.jit
def joint_kernel(F, G, FL, GL, Y, n, frames, labels, width, BUG: tl.constexpr, B: tl.constexpr):
    at = tl.program_id(0).to(tl.int64) * B + tl.arange(0, B)
    c, u, row = at % width, at // width % labels, at // width // labels
    b = row // frames
    live = row % frames < tl.load(FL + b, at < n, other=0)
    live = live & (u < tl.load(GL + b, at < n, other=0))
    y = tl.load(F + row * width + c, at < n, other=0).to(tl.float32)
    y += tl.load(G + (b * labels + u) * width + c, at < n, other=0).to(tl.float32)
    y = y * live.to(tl.float32) if BUG == "mask_by_product" else tl.where(live, y, 0.0)
    tl.store(Y + at, y.to(Y.dtype.element_ty), at < n)


@triton.jit
def reduce_kernel(
    DY, OWN, OTHER, DX, rows, columns, width, sb, sr, sk, sc,
    BUG: tl.constexpr, BK: tl.constexpr, BC: tl.constexpr,
):  # fmt: skip
    program = tl.program_id(0).to(tl.int64)
    row = program // tl.cdiv(width, BC)
    c = program % tl.cdiv(width, BC) * BC + tl.arange(0, BC)
    b, r = row // rows, row % rows
    length = columns if BUG == "padding_gradient" else tl.load(OTHER + b).to(tl.int32)
    live = r < tl.load(OWN + b)
    acc = tl.zeros((BK, BC), tl.float32)
    for start in range(0, length, BK):
        k = (start + tl.arange(0, BK)).to(tl.int64)[:, None]
        inside = live & (k < length) & (c < width)[None, :]
        grad = tl.load(DY + b * sb + r * sr + k * sk + c[None, :] * sc, inside, other=0)
        acc += grad.to(tl.float32)
        if BUG == "sums_in_half":
            acc = acc.to(DX.dtype.element_ty).to(tl.float32)
    tl.store(DX + row * width + c, tl.sum(acc, 0).to(DX.dtype.element_ty), c < width)


def make(bug, torch_backward=False):
    def reduce(grad, own, other):
        batch, rows, columns, width = grad.shape
        out = grad.new_zeros(batch, rows, width)
        if grad.numel():
            reduce_kernel[(batch * rows * triton.cdiv(width, 64),)](
                grad, own, other, out, rows, columns, width, *grad.stride(), bug, 16, 64
            )
        return out

    class Joint(torch.autograd.Function):
        @staticmethod
        def forward(ctx, f, g, f_len, g_len):
            f, g, f_len, g_len = (t.contiguous() for t in (f, g, f_len, g_len))
            ctx.save_for_backward(f_len, g_len)
            out = f.new_empty(*f.shape[:2], *g.shape[1:])
            if n := out.numel():
                joint_kernel[(triton.cdiv(n, 1024),)](
                    f, g, f_len, g_len, out, n, *out.shape[1:], bug, 1024
                )
            return out

        @staticmethod
        @once_differentiable
        def backward(ctx, grad):
            f_len, g_len = ctx.saved_tensors
            swapped = grad.transpose(1, 2)
            if torch_backward:
                wide = grad.float().where(pairs(grad, swapped, f_len, g_len), 0)
                return wide.sum(2).to(grad.dtype), wide.sum(1).to(grad.dtype), None, None
            d_f = reduce(grad, f_len, g_len) if ctx.needs_input_grad[0] else None
            d_g = reduce(swapped, g_len, f_len) if ctx.needs_input_grad[1] else None
            return d_f, d_g, None, None

    def joint(f, g, f_len, g_len):
        check(f, g, f_len, g_len)
        require_floats(f)
        return Joint.apply(f, g, f_len, g_len)

    return joint


def utterances(d, frames, labels, width):
    f, g = (d.normal(len(sizes), max(sizes), width) for sizes in (frames, labels))
    return f, g, torch.tensor(frames, device=d.device), torch.tensor(labels, device=d.device)


def samples(device, dtype):
    d = Draw(device, dtype)
    return [utterances(d, [7, 5], [3, 4], 16), utterances(d, [6, 9, 2], [5, 1, 2], 10)]


def nan_padding(d):
    f, *rest = utterances(d, [4, 2], [3, 3], 5)
    f[1, 2:] = float("nan")
    return f, *rest


def sweep(d, n):
    return [utterances(d, [min(n, 35), 0], [1, 2], 3), utterances(d, [2], [3], n), nan_padding(d)]


def long_sum(op, device):
    f, *rest = utterances(Draw(device, torch.bfloat16), [1], [6000], 2)
    out = op(f.requires_grad_(), *rest)
    (grad,) = torch.autograd.grad(out, f, torch.ones_like(out))
    assert ((grad.float() - 6000).abs() <= 32).all()


BUGS = {
    "mask_by_product": ("mask", witness(reference, nan_padding)),
    "padding_gradient": (
        "backward",
        witness(reference, lambda d: utterances(d, [4, 2], [1, 3], 5), (0, 1)),
    ),
    "sums_in_half": ("accumulation", long_sum),
}
WRT = (0, 1)
CASES = family(
    "joint",
    make,
    {"torch_backward": make("", torch_backward=True)},
    BUGS,
    samples,
    torch_ref=reference,
    valid=domain(check, values),
    derivatives=1,
    device="cuda",
)
