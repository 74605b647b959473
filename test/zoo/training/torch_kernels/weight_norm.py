"""Scale each slice of a weight along one dim to the length that its gain gives."""

import torch
from torch.autograd.function import once_differentiable

from ...library.common import (
    Draw,
    assert_close,
    bounded,
    domain,
    family,
    require,
    require_floats,
    widen,
    witness,
)


def check(v, gain, dim=0):
    require(v.dim() >= 2 and v.numel() > 0, "expected a weight with two or more dims")
    require(-v.dim() <= dim < v.dim(), "dim is out of range")
    require(gain.shape == (v.shape[dim],), "expected one gain for each slice")


def in_range(v, gain, dim=0):
    peaks = v.double().movedim(dim, 0).flatten(1).abs().amax(1)
    return bounded(v, gain, limit=1e12) and (peaks >= 1e-12).all()


def reference(v, gain, dim=0):
    check(v, gain, dim)
    moved = widen(v).movedim(dim, 0)
    rows = moved.flatten(1)
    rows = widen(gain)[:, None] * (rows / rows.square().sum(1, keepdim=True).sqrt())
    return rows.reshape(moved.shape).movedim(0, dim).to(v.dtype)


def make(bug):
    class Normalise(torch.autograd.Function):
        @staticmethod
        def forward(ctx, v, gain, dim):
            shape = [1] * v.dim()
            shape[dim] = -1
            kept = dim if bug == "negative_dim" else dim % v.dim()
            ctx.dims = [d for d in range(v.dim()) if d != kept]
            squares = v.square().float() if bug == "half_squares" else v.float().square()
            ctx.norm = squares.sum(ctx.dims, keepdim=True).sqrt()
            gain = gain.float().reshape(shape)
            out = v.float() / ctx.norm * gain
            ctx.save_for_backward(out.clone() if bug == "zero_gain" else v, gain)
            return out.to(v.dtype)

        @staticmethod
        @once_differentiable
        def backward(ctx, grad):
            saved, gain = ctx.saved_tensors
            unit = saved.float() / (gain if bug == "zero_gain" else ctx.norm)
            along = (grad.float() * unit).sum(ctx.dims, keepdim=True)
            inverse = ctx.norm.reciprocal_() if bug == "second_backward" else 1 / ctx.norm
            return (grad.float() - unit * along) * (gain * inverse), along.flatten(), None

    def weight_norm(v, gain, dim=0):
        check(v, gain, dim)
        require_floats(v, gain)
        return Normalise.apply(v, gain, dim)

    return weight_norm


def rescaled(v, gain, dim=0):
    """Divide each slice by its largest magnitude first."""
    check(v, gain, dim)
    require_floats(v, gain)
    moved = v.float().transpose(dim, -1)
    dims = tuple(range(v.dim() - 1))
    small = moved / moved.detach().abs().amax(dims)
    out = small * (gain.float() * small.square().sum(dims).rsqrt())
    return out.transpose(dim, -1).to(v.dtype)


def samples(device, dtype):
    draw = Draw(device, dtype)
    return [(draw.normal(6, 10), draw.normal(6), 0), (draw.normal(4, 7, 3), draw.normal(7), 1)]


def backward_twice(op, device):
    v, gain, dim = samples(device, torch.float32)[0]
    v.requires_grad_()
    loss = op(v, gain, dim).sum()
    torch.autograd.grad(loss, v, retain_graph=True)
    (expected,) = torch.autograd.grad(reference(v, gain, dim).sum(), v)
    assert_close(torch.autograd.grad(loss, v)[0], expected)


def large_weight(draw):
    return 300 * draw.normal(6, 10), draw.normal(6)


BUGS = {
    "negative_dim": ("option", witness(reference, lambda d: (d.normal(6, 9), d.normal(9), -1))),
    "zero_gain": (
        "backward",
        witness(reference, lambda d: (d.normal(6, 9), 0 * d.normal(6)), (0, 1)),
    ),
    "second_backward": ("state", backward_twice),
    "half_squares": ("dtype", witness(reference, large_weight, dtype=torch.float16)),
}
CASES = family(
    "weight_norm",
    make,
    {"rescaled": rescaled},
    BUGS,
    samples,
    torch_ref=reference,
    valid=domain(check, in_range),
    derivatives=1,
)
