"""Rotate each point by its own rotation vector."""

import math

import torch

from ...library.common import Draw, bounded, domain, family, require, widen, witness

WRT = (0, 1)


def check(points, vectors):
    require(points.dim() == 2 and points.shape[1] == 3, "expected points of shape (n, 3)")
    require(points.shape == vectors.shape and points.dtype == vectors.dtype, "inputs differ")


def reference(points, vectors):
    check(points, vectors)
    x, y, z = widen(vectors).unbind(1)
    zero = torch.zeros_like(x)
    skew = torch.stack([zero, -z, y, z, zero, -x, -y, x, zero], 1).unflatten(1, (3, 3))
    return (torch.linalg.matrix_exp(skew) * widen(points)[:, None]).sum(2).to(points.dtype)


def series(square, first):
    """Sum the terms ``(-square) ** k / (2 * k + first)!``."""
    total = torch.zeros_like(square)
    for k in reversed(range(10)):
        total = 1 / math.factorial(2 * k + first) - square * total
    return total


def make(bug):
    def rotate(points, vectors):
        check(points, vectors)
        p, v = widen(points), widen(vectors)
        square = v.square().sum(1, keepdim=True)
        small = square < 1
        angle = (square if bug == "unsafe_branch" else square.masked_fill(small, 1)).sqrt()
        first = torch.where(small, series(square, 1), angle.sin() / angle)
        second = torch.where(small, series(square, 2), 2 * ((angle / 2).sin() / angle).square())
        dim = list(p.shape).index(3) if bug == "cross_dim" else 1
        once = torch.cross(v, p, dim)
        out = p + first * once + second * torch.cross(v, once, dim)
        if bug == "identity_shortcut":
            out = torch.where(square < 1e-12, p, out)
        return out.to(points.dtype)

    return rotate


def quaternion(points, vectors):
    """Go through a unit quaternion."""
    check(points, vectors)
    p, half = widen(points), widen(vectors) / 2
    square = half.square().sum(1, keepdim=True)
    small = square < 1
    angle = square.masked_fill(small, 1).sqrt()
    real = torch.where(small, series(square, 0), angle.cos())
    imaginary = half * torch.where(small, series(square, 1), angle.sin() / angle)
    twice = 2 * torch.linalg.cross(imaginary, p)
    return (p + real * twice + torch.linalg.cross(imaginary, twice)).to(points.dtype)


def samples(device, dtype):
    draw = Draw(device, dtype)
    return [(draw.normal(n, 3), draw.normal(n, 3)) for n in (5, 16)]


def sweep(draw, size):
    for scale in (0, 1e-3, 1):
        yield draw.normal(size, 3), draw.normal(size, 3) * scale
    yield draw.normal(0, 3), draw.normal(0, 3)


def at_rest(draw):
    return draw.uniform(4, 3), draw.normal(4, 3) * 0


BUGS = {
    "unsafe_branch": ("backward", witness(reference, at_rest, WRT)),
    "identity_shortcut": ("backward", witness(reference, at_rest, WRT)),
    "cross_dim": ("indexing", witness(reference, lambda d: (d.normal(3, 3), d.normal(3, 3)))),
}
CASES = family(
    "axis_angle",
    make,
    {"quaternion": quaternion},
    BUGS,
    samples,
    torch_ref=reference,
    valid=domain(check, lambda p, v: bounded(p) and bounded(v, limit=7)),
)
