"""Add overlapping frames up into a waveform."""

import torch
import torch.nn.functional as F

from ...library.common import Draw, bounded, column_major, domain, family, require, widen, witness

WRT = (0,)


def check(frames, hop):
    require(frames.dim() == 3 and min(frames.shape[1:]) > 0, "expected (batch, frames, width)")
    require(1 <= hop <= frames.shape[2], "expected a hop between 1 and the width")


def reference(frames, hop):
    check(frames, hop)
    batch, count, width = frames.shape
    length = (count - 1) * hop + width
    out = F.fold(widen(frames).mT, (1, length), (1, width), stride=(1, hop))
    return out.reshape(batch, length).to(frames.dtype)


def make(bug):
    class OverlapAdd(torch.autograd.Function):
        @staticmethod
        def forward(ctx, frames, hop):
            ctx.hop, ctx.shape = hop, frames.shape
            batch, count, width = frames.shape
            wide = frames if bug == "narrow_sum" else widen(frames)
            pieces = -(-width // hop)
            out = wide.new_zeros(batch, count + pieces - 1, hop)
            for index in range(width // hop if bug == "last_piece" else pieces):
                piece = wide[..., index * hop : (index + 1) * hop]
                out[:, index : index + count, : piece.shape[2]] += piece
            return out.flatten(1)[:, : (count - 1) * hop + width].to(frames.dtype, copy=True)

        @staticmethod
        def backward(ctx, grad):
            if bug == "grad_strides":
                return grad.as_strided(ctx.shape, (grad.stride(0), ctx.hop, 1)).clone(), None
            return grad.unfold(1, ctx.shape[2], ctx.hop).clone(), None

    def overlap_add(frames, hop):
        check(frames, hop)
        return OverlapAdd.apply(frames, hop)

    return overlap_add


def indexed(frames, hop):
    """Add each value at its position in time."""
    check(frames, hop)
    batch, count, width = frames.shape
    starts = torch.arange(count, device=frames.device) * hop
    times = starts[:, None] + torch.arange(width, device=frames.device)
    wide = widen(frames).flatten(1)
    out = wide.new_zeros(batch, (count - 1) * hop + width)
    return out.index_add(1, times.flatten(), wide).to(frames.dtype)


def samples(device, dtype):
    draw = Draw(device, dtype)
    return [(draw.normal(2, 7, 16), 4), (draw.normal(3, 5, 12), 6)]


def sweep(draw, size):
    yield draw.normal(2, size, 10), 3
    yield draw.normal(2, 3, size), size
    yield draw.normal(1, 4, size), 1
    yield draw.normal(0, 4, size), 1


BUGS = {
    "last_piece": ("tail", witness(reference, lambda d: (d.normal(2, 5, 25), 10))),
    "narrow_sum": (
        "accumulation",
        witness(reference, lambda d: (d.uniform(1, 400, 512), 1), dtype=torch.bfloat16),
    ),
    "grad_strides": (
        "backward",
        witness(
            reference,
            lambda d: (d.normal(3, 5, 8), 4),
            WRT,
            make_grad=lambda out: column_major(Draw(out.device).normal(*out.shape)),
        ),
    ),
}
CASES = family(
    "overlap_add",
    make,
    {"indexed": indexed},
    BUGS,
    samples,
    torch_ref=reference,
    valid=domain(check, lambda x, hop: bounded(x)),
)
