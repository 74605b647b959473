"""What the values of a sample's tensor are like, and drawing more of the same in another shape."""

import dataclasses
import math
from collections.abc import Callable, Sequence

import torch

from devtest.opcheck.operator import Invalid

Shape = tuple[int, ...]

_ENOUGH_TO_TELL = 5
"""Fewer elements are too often sorted or distinct by chance."""


@dataclasses.dataclass(frozen=True, eq=False)
class Contents:
    dtype: torch.dtype
    pool: torch.Tensor
    """The values of all the samples, flat, in float64 or int64. Complex ones give both parts."""
    is_sorted: bool
    is_distinct: bool
    restore: Callable[[torch.Tensor], torch.Tensor] | None
    """For a matrix with a structure that the operator may rely on, what gives that back."""

    @property
    def is_a_matrix(self) -> bool:
        """Whether its structure is that of a matrix, which any positive factor keeps."""
        return self.restore in (_positive_definite, _lower, _upper)

    def draw(self, shape: Shape, generator: torch.Generator) -> torch.Tensor:
        """Return values that are spread as the samples' are, and lie within their range."""
        parts = (*shape, 2) if self.dtype.is_complex else shape
        values = self._resampled(math.prod(parts), generator).view(parts)
        return self.kept(torch.view_as_complex(values) if self.dtype.is_complex else values)

    def kept(self, values: torch.Tensor) -> torch.Tensor:
        """Return ``values`` in the right dtype, and with the samples' order or structure."""
        if self.is_sorted and values.dim():
            values = values.sort().values
        if self.restore and values.numel():
            values = self.restore(values)
        return values.to(self.dtype)

    def _resampled(self, count: int, generator: torch.Generator) -> torch.Tensor:
        pool = self.pool
        if count and not len(pool):
            raise Invalid("the samples have no values to draw from")
        places = torch.rand(count, generator=generator, dtype=torch.float64, device="cpu")
        are_levels = not pool.is_floating_point() or not pool.isfinite().all()
        if are_levels or len(pool.unique()) <= min(len(pool) / 2, 16) or len(pool) == 1:
            return pool[(places * len(pool)).long()]
        ordered, places = pool.sort().values, places * (len(pool) - 1)
        return torch.lerp(
            ordered[places.floor().long()], ordered[places.ceil().long()], places.frac()
        )


def contents_of(values: torch.Tensor, siblings: Sequence[torch.Tensor]) -> Contents:
    wide = [_widened(each) for each in siblings]
    pool = torch.cat(
        [(torch.view_as_real(x) if x.is_complex() else x).flatten()[:4096] for x in wide]
    )
    rows = [x for x in wide if x.dim() and x.shape[-1] > 1 and not x.is_complex()]
    is_offsets = not pool.is_floating_point() and all(x.dim() == 1 and x[0] == 0 for x in rows)
    telling = bool(rows) and (is_offsets or sum(x.numel() for x in rows) >= _ENOUGH_TO_TELL)
    return Contents(
        values.dtype,
        pool,
        is_sorted=telling and values.dtype is not torch.bool and all(map(_ascends, rows)),
        is_distinct=telling and all(len(x.unique()) == x.numel() for x in rows),
        restore=_structure(_widened(values)),
    )


def _widened(values: torch.Tensor) -> torch.Tensor:
    if values.is_complex():
        return values.to(torch.complex128)
    return values.double() if values.is_floating_point() else values.long()


def _ascends(values: torch.Tensor) -> bool:
    steps = values.diff()
    return bool((steps >= 0).all() and (steps > 0).any())


def _structure(x: torch.Tensor) -> Callable[[torch.Tensor], torch.Tensor] | None:
    if x.dtype is torch.int64 or x.numel() < 3 or len(x.abs().unique()) < 3:
        return None
    if x.dim() > 1 and x.shape[-1] == x.shape[-2] > 1:
        if torch.allclose(x, x.mH):
            return _positive_definite
        for part, restore in ((torch.tril, _lower), (torch.triu, _upper)):
            if torch.equal(x, part(x)):
                return restore
    if x.is_complex() or x.shape[-1] < 2:
        return None
    if x.min() >= 0 and (x.sum(-1) - 1).abs().max() < 0.02:
        return lambda values: (values + 1e-3) / (values + 1e-3).sum(-1, keepdim=True)
    if x.logsumexp(-1).abs().max() < 0.02:
        return lambda values: values.log_softmax(-1)
    return None


def _lower(x: torch.Tensor) -> torch.Tensor:
    return _positive_definite(x).tril()


def _upper(x: torch.Tensor) -> torch.Tensor:
    return _positive_definite(x).triu()


def _positive_definite(x: torch.Tensor) -> torch.Tensor:
    if x.dim() < 2 or x.shape[-1] != x.shape[-2]:
        raise Invalid("the samples' matrix is square")
    return x @ x.mH / x.shape[-1] + torch.eye(x.shape[-1], dtype=x.dtype, device="cpu")
