"""Keeping an input symmetric or triangular, if the problem makes it so.

A kernel for such a matrix may read only half of it. The search changes values freely, so both
models get a hook that restores the structure before they see the input.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch

Projection = Callable[[torch.Tensor], torch.Tensor]

_MIN_ORDER = 3


def _symmetric(x: torch.Tensor) -> torch.Tensor:
    return torch.where(torch.ones_like(x, dtype=torch.bool).triu(), x, x.mT)


def _diagonal(x: torch.Tensor) -> torch.Tensor:
    return x.triu().tril()


_PROJECTIONS: tuple[Projection, ...] = (_diagonal, torch.triu, torch.tril, _symmetric)


@dataclasses.dataclass(frozen=True)
class StructureHook:
    """A forward pre-hook that applies a projection to some arguments, by their position."""

    projections: dict[int, Projection]

    @classmethod
    def for_inputs(cls, inputs: Sequence[object]) -> "StructureHook | None":
        found = {index: _projection_of(value) for index, value in enumerate(inputs)}
        projections = {index: each for index, each in found.items() if each}
        return cls(projections) if projections else None

    def __call__(self, module: torch.nn.Module, args: Sequence[Any]) -> tuple[Any, ...]:
        projected = list(args)
        for index, project in self.projections.items():
            if not _is_square(args[index]):
                raise ValueError(f"Argument {index} must be a square matrix.")
            projected[index] = project(args[index])
        return tuple(projected)


def _is_square(x: torch.Tensor) -> bool:
    return x.ndim >= 2 and x.shape[-1] == x.shape[-2]


def _projection_of(x: object) -> Projection | None:
    if not (isinstance(x, torch.Tensor) and x.is_floating_point() and _is_square(x)):
        return None
    if x.shape[-1] < _MIN_ORDER or x.min() == x.max():  # Its structure may be an accident.
        return None
    return next((project for project in _PROJECTIONS if torch.equal(project(x), x)), None)
