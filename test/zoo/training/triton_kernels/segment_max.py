"""The maximum of each range of rows. Empty ranges give zero, and ties share the gradient."""

import torch
import triton
import triton.language as tl
from torch.autograd.function import once_differentiable

from ...library.common import (
    INDICES,
    INF,
    Draw,
    domain,
    family,
    require,
    require_floats,
    widen,
    witness,
)

ROWS, COLUMNS = 16, 32


def check(x, offsets):
    require(x.dim() == 2 and offsets.dim() == 1 and len(offsets) > 0, "bad shapes")
    require(offsets.dtype in INDICES, "expected integer offsets")
    require(((offsets >= 0) & (offsets <= len(x))).all(), "an offset is out of range")
    require((offsets.diff() >= 0).all(), "offsets must not decrease")


def reference(x, offsets):
    check(x, offsets)
    lengths = offsets.diff().long()
    rows = widen(x)[int(offsets[0]) : int(offsets[-1])]
    index = torch.repeat_interleave(lengths)[:, None].expand_as(rows)
    peaks = rows.new_full((len(lengths), x.shape[1]), -INF).scatter_reduce(0, index, rows, "amax")
    return torch.where(lengths[:, None] > 0, peaks, 0).to(x.dtype)


@triton.jit
def forward_kernel(
    x,
    offsets,
    out,
    width,
    tiles,
    stride_r,
    stride_c,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    BUG: tl.constexpr,
):
    pid = tl.program_id(0).to(tl.int64)
    segment = pid // tiles
    c = pid % tiles * COLUMNS + tl.arange(0, COLUMNS)
    first = tl.load(offsets + segment).to(tl.int64)
    end = tl.load(offsets + segment + 1).to(tl.int64)
    peak = tl.full([COLUMNS], float("-inf"), tl.float32)
    if BUG == "half_sentinel":
        peak = tl.full([COLUMNS], -65504.0, tl.float32)
    for start in range(first, end, ROWS):
        r = (start + tl.arange(0, ROWS)).to(tl.int64)[:, None]
        inside = (r < end) & (c[None, :] < width)
        v = tl.load(x + r * stride_r + c[None, :] * stride_c, inside, other=float("-inf"))
        peak = tl.maximum(peak, tl.max(v.to(tl.float32), 0))
    if BUG != "empty_segment":
        peak = tl.where(end > first, peak, 0.0)
    tl.store(out + segment * width + c, peak, c < width)


@triton.jit
def backward_kernel(
    x,
    offsets,
    out,
    grad,
    dx,
    width,
    tiles,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    BUG: tl.constexpr,
):
    pid = tl.program_id(0).to(tl.int64)
    segment = pid // tiles
    c = (pid % tiles * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    first = tl.load(offsets + segment).to(tl.int64)
    end = tl.load(offsets + segment + 1).to(tl.int64)
    peak = tl.load(out + segment * width + c, c < width, other=0.0).to(tl.float32)
    share = tl.load(grad + segment * width + c, c < width, other=0.0).to(tl.float32)
    if BUG != "ties_not_shared":
        ties = tl.zeros([COLUMNS], tl.int32)
        for start in range(first, end, ROWS):
            r = (start + tl.arange(0, ROWS)).to(tl.int64)[:, None]
            inside = (r < end) & (c < width)
            v = tl.load(x + r * width + c, inside, other=0.0).to(tl.float32)
            ties += tl.sum((inside & (v == peak)).to(tl.int32), 0)
        share = share / tl.maximum(ties, 1).to(tl.float32)[None, :]
    for start in range(first, end, ROWS):
        r = (start + tl.arange(0, ROWS)).to(tl.int64)[:, None]
        inside = (r < end) & (c < width)
        v = tl.load(x + r * width + c, inside, other=0.0).to(tl.float32)
        tl.store(dx + r * width + c, tl.where(v == peak, share, 0.0), inside)


def make(bug, rows=ROWS, columns=COLUMNS, recompute=False):
    def reduce(x, offsets):
        out = x.new_empty(len(offsets) - 1, x.shape[1])
        if not x.numel():
            return out.zero_()
        tiles = triton.cdiv(x.shape[1], columns)
        if len(out):
            forward_kernel[(len(out) * tiles,)](
                x, offsets.contiguous(), out, x.shape[1], tiles, *x.stride(), rows, columns, bug
            )
        return out

    class Maximum(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, offsets):
            out = reduce(x, offsets)
            ctx.save_for_backward(x, offsets, None if recompute else out)
            return out

        @staticmethod
        @once_differentiable
        def backward(ctx, grad):
            x, offsets, out = ctx.saved_tensors
            if recompute:
                out = reduce(x, offsets)
            dx = x.new_empty(x.shape) if bug == "unwritten_gradient" else x.new_zeros(x.shape)
            tiles = triton.cdiv(x.shape[1], columns)
            if x.numel() and len(out):
                backward_kernel[(len(out) * tiles,)](
                    x.contiguous(),
                    offsets.contiguous(),
                    out,
                    grad.contiguous(),
                    dx,
                    x.shape[1],
                    tiles,
                    rows,
                    columns,
                    bug,
                )
            return dx, None

    def segment_max(x, offsets):
        check(x, offsets)
        require_floats(x)
        return Maximum.apply(x, offsets)

    return segment_max


def cut(x, *offsets):
    return x, torch.tensor(offsets, device=x.device)


def samples(device, dtype):
    draw = Draw(device, dtype)
    return [cut(draw.normal(12, 8), 0, 3, 7, 12), cut(draw.normal(30, 20), 0, 1, 6, 25, 30)]


def padded_rows(op, device):
    """Leave rows out of all segments, with fresh memory filled with NaN."""
    before = torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(True)
    try:
        witness(reference, lambda d: cut(d.normal(12, 8), 0, 3, 7), (0,))(op, device)
    finally:
        torch.use_deterministic_algorithms(before)


BUGS = {
    "empty_segment": ("empty", witness(reference, lambda d: cut(d.normal(9, 8), 0, 3, 3, 9))),
    "half_sentinel": ("numerics", witness(reference, lambda d: cut(d.normal(9, 8) - 1e6, 0, 3, 9))),
    "ties_not_shared": (
        "backward",
        witness(reference, lambda d: cut(d.normal(9, 8).round(), 0, 3, 9), (0,)),
    ),
    "unwritten_gradient": ("uninitialised", padded_rows),
}
CASES = family(
    "segment_max",
    make,
    {"recomputed": make("", 64, 16, recompute=True)},
    BUGS,
    samples,
    torch_ref=reference,
    device="cuda",
    valid=domain(check, lambda x, offsets: x.isfinite().all()),
    derivatives=1,
)
