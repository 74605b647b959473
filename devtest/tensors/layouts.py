"""The same values, laid out differently in memory."""

import math
from collections.abc import Sequence

import torch

from devtest.tensors.creation import Device, make_tensor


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


def random_coo(
    shape: Sequence[int],
    sparse_dim: int,
    nnz: int,
    coalesced: bool,
    device: Device,
    dtype: torch.dtype,
) -> torch.Tensor:
    """Draw ``nnz`` entries in [-1, 1). Unless they are coalesced, each index is used twice."""
    if nnz and 0 in shape[:sparse_dim]:
        raise ValueError(f"A tensor of shape {tuple(shape)} has no room for entries. Pass nnz=0.")
    values = make_tensor(nnz, *shape[sparse_dim:], device=device, dtype=dtype, low=-1, high=1)
    extents = torch.tensor(shape[:sparse_dim], device=device).view(sparse_dim, 1)
    indices = (torch.rand(sparse_dim, nnz, device=device) * extents).long()
    if not coalesced:
        indices[:, nnz // 2 :] = indices[:, : nnz - nnz // 2].clone()
    tensor = torch.sparse_coo_tensor(indices, values, tuple(shape), check_invariants=True)
    return tensor.coalesce() if coalesced else tensor._coalesced_(False)
