"""Gaussians of interatomic distances under a cosine cutoff, as in SchNet and ANI."""

import math

import torch

from zoo.library.common import Draw, bounded, domain, family, require, widen, witness

WRT = (0, 1)
BLOCK = 512


def check(lengths, centers, gamma, cutoff):
    require(lengths.dim() == 1, "expected one length for each edge")
    require(centers.dim() == 1 and len(centers) > 0, "expected a row of centers")
    require(lengths.is_floating_point() and centers.dtype == lengths.dtype, "bad dtypes")
    require(bool((lengths >= 0).all()), "negative length")
    require(gamma > 0 and cutoff > 0, "expected a positive gamma and cutoff")


def in_range(lengths, centers, gamma, cutoff):
    return bounded(lengths, centers, limit=1e3) and gamma <= 100 and 0.5 <= cutoff <= 100


def reference(lengths, centers, gamma, cutoff):
    check(lengths, centers, gamma, cutoff)
    r = widen(lengths)[:, None]
    envelope = torch.cos(r * (math.pi / 2 / cutoff)).square() * (r < cutoff)
    return (torch.exp(-gamma * (r - widen(centers)).square()) * envelope).to(lengths.dtype)


def make(bug):
    def terms(lengths, centers, gamma, cutoff):
        """Give the offsets, the Gaussians, the envelope and its slope."""
        r = widen(lengths)[:, None]
        offsets, angle = r - widen(centers), r * (math.pi / 2 / cutoff)
        envelope = torch.where(r < cutoff, angle.cos().square(), 0)
        slope = -math.pi / cutoff * angle.sin() * angle.cos()
        if bug != "slope_past_cutoff":
            slope = torch.where(r < cutoff, slope, 0)
        return offsets, torch.exp(-gamma * offsets.square()), envelope, slope

    class Expand(torch.autograd.Function):
        @staticmethod
        def forward(ctx, lengths, centers, gamma, cutoff):
            ctx.save_for_backward(lengths, centers)
            ctx.constants = gamma, cutoff
            _, bells, envelope, _ = terms(lengths, centers, gamma, cutoff)
            return (bells * envelope).to(lengths.dtype)

        @staticmethod
        def backward(ctx, grad):
            lengths, centers = ctx.saved_tensors
            gamma, cutoff = ctx.constants
            grad_lengths, grad_centers = torch.empty_like(lengths), torch.zeros_like(widen(centers))
            for start in range(0, len(lengths), BLOCK):
                part = slice(start, start + BLOCK)
                offsets, bells, envelope, slope = terms(lengths[part], centers, gamma, cutoff)
                pull = grad[part] * bells * envelope * offsets * (2 * gamma)
                grad_lengths[part] = (grad[part] * bells * slope - pull).sum(1)
                if bug == "last_block_wins":
                    grad_centers = pull.sum(0)
                else:
                    grad_centers += pull.sum(0)
            return grad_lengths, grad_centers.to(centers.dtype), None, None

    def expand(lengths, centers, gamma, cutoff):
        check(lengths, centers, gamma, cutoff)
        result = Expand.apply(lengths, centers, gamma, cutoff)
        return result.view(len(lengths), -1) if bug == "no_edges" else result

    return expand


def near_edges_only(lengths, centers, gamma, cutoff):
    """Evaluate the edges inside the cutoff, and leave the others at zero."""
    check(lengths, centers, gamma, cutoff)
    wide = widen(lengths)
    near = (wide < cutoff).nonzero()[:, 0]
    r = wide[near, None]
    roots = torch.exp(-gamma / 2 * (r - widen(centers)) ** 2) * torch.cos(math.pi / 2 / cutoff * r)
    result = wide.new_zeros(len(lengths), len(centers)).index_copy(0, near, roots.square())
    return result.to(lengths.dtype)


def inputs(draw, edges, count, gamma=2.0, cutoff=5.0, reach=1.0):
    centers = torch.linspace(0, cutoff, count).to(draw.device, draw.dtype)
    return draw.uniform(edges) * cutoff * reach, centers, gamma, cutoff


def samples(device, dtype):
    draw = Draw(device, dtype)
    return [inputs(draw, 24, 8), inputs(draw, 50, 16, 10.0, 4.0)]


def sweep(draw, size):
    yield inputs(draw, size * 5, 6, reach=1.5)
    yield inputs(draw, 7, size, 10.0, 3.0)


BUGS = {
    "slope_past_cutoff": ("gradient", witness(reference, lambda d: inputs(d, 40, 8, reach=2), WRT)),
    "last_block_wins": ("reduction", witness(reference, lambda d: inputs(d, 600, 8), WRT)),
    "no_edges": ("empty", witness(reference, lambda d: inputs(d, 0, 8))),
}
CASES = family(
    "radial_basis",
    make,
    {"near_edges_only": near_edges_only},
    BUGS,
    samples,
    torch_ref=reference,
    valid=domain(check, in_range),
)
