"""Which part of a tensor a rank holds, and how the parts make a whole again."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from devtest._base import settings
from devtest.compare.host import is_dtensor
from devtest.modeldiff.entries import Entry, Placement, Sharding, Value
from devtest.modeldiff.sources import Concatenated, Shape, Source, Summed

Replicas = list[tuple[str, Value, Value]]
"""Pairs of values that should be the same, each with words for whose they are."""


class CannotJoin(Exception):
    pass


def whereabouts() -> tuple[int, int]:
    """Return this process's rank, and how many there are."""
    if dist.is_available() and dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    rank, size = settings.text("RANK") or "0", settings.text("WORLD_SIZE") or "1"
    return settings.parse_number(rank, "RANK"), settings.parse_number(size, "WORLD_SIZE")


def local_part(value: Any) -> tuple[torch.Tensor, Placement] | None:
    """Return this rank's shard of a DTensor, if joining can make the whole from such shards."""
    if not is_dtensor(value):
        return None
    shardings: list[Sharding] = []
    for placement in value.placements:
        kind = type(placement).__name__
        if kind == "Shard":
            shardings.append(placement.dim)
        elif kind == "Replicate":
            shardings.append("replicated")
        elif kind == "Partial" and placement.reduce_op == "sum":
            shardings.append("sum")
        else:
            return None
    if (position := value.device_mesh.get_coordinate()) is None:
        return None
    local = value.detach().to_local()
    if hasattr(local, "wait"):  # A collective may still be filling it.
        local = local.wait()
    return local, tuple(zip(shardings, position, strict=True))


def shape_of(value: Value) -> Shape | None:
    return value.shape if isinstance(value, Source) else None


def likely_sharding(parts: Sequence[Entry], whole: Shape | None) -> Sharding:
    """Find the dim along which the parts add up to ``whole``, or else take them for replicas.

    A sum is never guessed: that would excuse a missing all-reduce.
    """
    shapes = [shape for part in parts if (shape := shape_of(part.value)) is not None]
    if whole is not None and len(shapes) == len(parts) and shapes[0] != whole:
        for dim in range(-min(len(whole), *map(len, shapes)), 0):
            if shapes[0][dim] != whole[dim] == sum(shape[dim] for shape in shapes):
                return dim
    return "replicated"


def join(parts: Sequence[Entry], replicas: Replicas, depth: int = 0) -> Value:
    """Make one value of parts that have placements, and add what must agree to ``replicas``."""
    if len({tuple(how for how, _ in part.placement) for part in parts}) > 1:
        raise CannotJoin("the ranks disagree on how it is sharded")
    if depth == len(parts[0].placement):  # Ranks outside the mesh's dims hold copies.
        how, groups = "replicated", [[part] for part in parts]
        values = [part.value for part in parts]
    else:
        how = parts[0].placement[depth][0]  # type: ignore[assignment]
        ordered = sorted(parts, key=lambda part: part.placement[depth][1])
        groups = [list(g) for _, g in itertools.groupby(ordered, lambda p: p.placement[depth][1])]
        values = [join(group, replicas, depth + 1) for group in groups]
    if how == "replicated" or len(values) == 1:
        names = [f"rank {group[0].key.rank}" for group in groups]
        for name, value in zip(names[1:], values[1:], strict=True):
            replicas.append((f"{name} differs from {names[0]}", values[0], value))
        return values[0]
    sources = [value for value in values if isinstance(value, Source)]
    if len(sources) < len(values) or len({source.dtype for source in sources}) > 1:
        raise CannotJoin("its shards are not tensors of one dtype")
    return _concatenated(sources, how) if isinstance(how, int) else _summed(sources)


def _concatenated(parts: list[Source], dim: int) -> Source:
    shapes, first = [part.shape for part in parts], parts[0].shape
    if -len(first) <= dim < len(first):
        at = dim % len(first)
        if len({(len(shape), shape[:at], shape[at + 1 :]) for shape in shapes}) == 1:
            whole = (*first[:at], sum(shape[at] for shape in shapes), *first[at + 1 :])
            return Concatenated(whole, parts[0].dtype, parts, at)
    raise CannotJoin(f"shards of shapes {shapes} cannot be concatenated along dim {dim}")


def _summed(parts: list[Source]) -> Source:
    if len(set(shapes := [part.shape for part in parts])) > 1:
        raise CannotJoin(f"shards of shapes {shapes} cannot be summed")
    return Summed(shapes[0], parts[0].dtype, parts)
