"""Volume rendering: the weight of each sample on a ray, and the light that passes them all."""

import torch
import torch.nn.functional as F

from zoo.library.common import Draw, bounded, domain, family, require, widen, witness

WRT = (0, 1)


def check(density, spacing):
    require(density.dim() == 2 and min(density.shape) > 0, "expected (rays, samples)")
    require(spacing.shape == density.shape and spacing.dtype == density.dtype, "bad spacing")
    require(density.is_floating_point(), "expected floats")
    require(bool((density >= 0).all() and (spacing >= 0).all()), "expected no negative values")


def opacity(depth):
    """Give ``1 - exp(-depth)``, with an accurate value and an accurate slope."""
    return torch.where(depth < 1, -torch.expm1(-depth), 1 - torch.exp(-depth))


def transmittance(depth):
    """Give the light that reaches each sample, and that behind the last."""
    return torch.exp(-F.pad(depth.cumsum(1), (1, 0)))


def reference(density, spacing):
    check(density, spacing)
    depth = widen(density) * widen(spacing)
    light = transmittance(depth)
    return (light[:, :-1] * opacity(depth)).to(density.dtype), light[:, -1].to(density.dtype)


def make(bug):
    class Render(torch.autograd.Function):
        @staticmethod
        def forward(ctx, density, spacing):
            ctx.save_for_backward(density, spacing)
            depth = widen(density) * widen(spacing)
            light = transmittance(depth)
            before = light[:, :-1]
            if bug == "subtracts_own_depth":
                before = torch.exp(depth - depth.cumsum(1))
            weights = before * -torch.expm1(-depth)
            return weights.to(density.dtype), light[:, -1].to(density.dtype, copy=True)

        @staticmethod
        def backward(ctx, grad_weights, grad_rest):
            density, spacing = ctx.saved_tensors
            depth = widen(density) * widen(spacing)
            light, alpha = transmittance(depth), -torch.expm1(-depth)
            shares = grad_weights * light[:, :-1] * alpha
            behind = F.pad(shares[:, 1:].flip(1).cumsum(1).flip(1), (0, 1))
            if bug != "ignores_background":
                behind = behind + (grad_rest * light[:, -1])[:, None]
            if bug == "divides_by_clearness":
                grad = (grad_weights * light[:, :-1] - behind / (1 - alpha)) * torch.exp(-depth)
            else:
                grad = grad_weights * light[:, 1:] - behind
            return (grad * spacing).to(density.dtype), (grad * density).to(spacing.dtype)

    def render(density, spacing):
        check(density, spacing)
        return Render.apply(density, spacing)

    return render


def marching(density, spacing):
    """March along the rays, sixteen samples at a time."""
    check(density, spacing)
    depth = widen(density) * widen(spacing)
    passed, weights = torch.zeros_like(depth[:, :1]), []
    for part in depth.split(16, 1):
        totals = torch.cat([passed, part], 1).cumsum(1)
        weights.append(torch.exp(-totals[:, :-1]) * opacity(part))
        passed = totals[:, -1:]
    return torch.cat(weights, 1).to(density.dtype), torch.exp(-passed[:, 0]).to(density.dtype)


def inputs(draw, rays, count):
    return draw.uniform(rays, count) * 3, draw.uniform(rays, count) * 0.2


def far_plane(draw):
    density, spacing = inputs(draw, 4, 8)
    spacing[:, -1] = 1e10
    return density, spacing


def solid_surface(draw):
    density, spacing = inputs(draw, 4, 8)
    density[:, 3], spacing[:, 3] = 200, 0.125
    return density, spacing


def samples(device, dtype):
    draw = Draw(device, dtype)
    return [inputs(draw, 5, 12), inputs(draw, 3, 32)]


def sweep(draw, size):
    yield inputs(draw, 3, size)
    yield inputs(draw, size, 4)
    yield solid_surface(draw)


BUGS = {
    "subtracts_own_depth": ("numerics", witness(reference, far_plane)),
    "divides_by_clearness": ("gradient", witness(reference, solid_surface, WRT)),
    "ignores_background": ("gradient", witness(reference, lambda d: inputs(d, 4, 8), WRT)),
}
CASES = family(
    "ray_weights",
    make,
    {"marching": marching},
    BUGS,
    samples,
    torch_ref=reference,
    valid=domain(check, lambda d, s: bounded(d, limit=1e4) and bounded(s, limit=1e11)),
)
