"""Give copies of two gradients that are clipped by their joint norm, and that norm."""

import torch

from ...library.common import (
    INF,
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


def check(first, second, max_norm, order=2.0):
    require(1e-6 <= max_norm <= 1e15, "max_norm is out of range")
    require(order in (1, 2, INF), "expected the order 1, 2 or infinity")


def reference(first, second, max_norm, order=2.0):
    check(first, second, max_norm, order)
    a, b = widen(first), widen(second)
    values = torch.cat([a.flatten(), b.flatten(), a.new_zeros(1)])
    total = torch.linalg.vector_norm(values.double(), order).to(a.dtype)
    factor = (max_norm / (total + 1e-6)).clamp(max=1)
    return (a * factor).to(first.dtype), (b * factor).to(second.dtype), total


def make(bug):
    def norm(tensor, order):
        if tensor.numel() == 0:
            return tensor.new_zeros((), dtype=torch.float64)
        return torch.linalg.vector_norm(tensor.double(), order)

    @torch.no_grad()
    def clip_gradients(first, second, max_norm, order=2.0):
        check(first, second, max_norm, order)
        require_floats(first, second)
        norms = torch.stack([norm(first, order), norm(second, order)])
        total = norm(norms, 2 if bug == "outer_order" else order).float()
        factor = max_norm / (total + 1e-6)
        if bug != "scales_up":
            factor = factor.clamp(max=1)
        if bug == "writes_input":
            clipped = [t.float().contiguous().mul_(factor).to(t.dtype) for t in (first, second)]
        else:
            clipped = [(t.float() * factor).to(t.dtype) for t in (first, second)]
        return *clipped, total

    return clip_gradients


@torch.no_grad()
def rescaled(first, second, max_norm, order=2.0):
    """Divide by the largest magnitude before summing powers."""
    check(first, second, max_norm, order)
    require_floats(first, second)
    values = torch.cat([t.float().flatten() for t in (first, second, first.new_zeros(1))]).abs()
    total = values.max()
    if order != INF and total > 0:
        total = total * (values / total).pow(order).sum().pow(1 / order)
    divisor = ((total + 1e-6) / max_norm).clamp(min=1)
    a, b = ((t.float() / divisor).to(t.dtype) for t in (first, second))
    return a, b, total


def samples(device, dtype):
    draw = Draw(device, dtype)
    return [
        (draw.normal(6, 10), draw.normal(7), 1.0, 2.0),
        (draw.normal(4, 3, 5), draw.normal(9), 0.5, 2.0),
    ]


def keeps_input(op, device):
    args = samples(device, torch.float32)[0]
    before = args[0].clone()
    op(*args)
    assert_close(args[0], before)


BUGS = {
    "outer_order": ("option", witness(reference, lambda d: (d.normal(6), d.normal(7), 1.0, INF))),
    "scales_up": ("branch", witness(reference, lambda d: (d.normal(6) / 50, d.normal(7) / 50, 1))),
    "writes_input": ("mutation", keeps_input),
}
CASES = family(
    "clip_gradients",
    make,
    {"rescaled": rescaled},
    BUGS,
    samples,
    torch_ref=reference,
    valid=domain(check, lambda first, second, max_norm, order=2.0: bounded(first, second)),
    derivatives=0,
)
