"""The same values, laid out differently in memory."""

import math

import torch


def noncontiguous_like(t: torch.Tensor) -> torch.Tensor:
    """Return a copy of ``t`` with a gap before each element, or ``t`` if it is not contiguous.

    The gaps hold NaN (12 for integers, True for bools), which shows in the result of a kernel that
    ignores strides. The copy is a leaf, and requires grad if ``t`` does.
    """
    if t.layout is not torch.strided or not t.is_contiguous():
        return t
    gap = math.nan if t.is_floating_point() or t.is_complex() else 12
    spaced = t.new_full((*t.shape, 2), gap)[..., 1]
    return spaced.copy_(t.detach()).requires_grad_(t.requires_grad)
