"""Other values for the arguments that are not tensors."""

import re
from collections.abc import Iterator
from typing import Any

import torch

from devtest.opcheck.inputs.basis import Basis

KINDS = (bool, int, float, str)
_SIGNED_NAME = re.compile("offset|shift|diag|roll|delta|bias|alpha|exponent")
_COEFFICIENT_NAME = re.compile(r"alpha|beta|momentum|\w*decay|\w*smoothing")


def free_slots(basis: Basis) -> list[int]:
    """Return the slots of the scalars that are not tied to a size."""
    tied = {member.position for axis in basis.axes for member in axis.members}
    return [
        slot
        for slot, leaf in enumerate(basis.call.leaves)
        if type(leaf) in KINDS and (slot, None) not in tied
    ]


def alternatives(basis: Basis, slot: int) -> list[Any]:
    """Return other values for one scalar, starting with those of the other samples."""
    value = basis.call.leaves[slot]
    seen = [other for other in basis.seen(slot) if type(other) is type(value)]
    found = dict.fromkeys([*seen, *_derived(basis, slot, value, seen)])
    return [other for other in found if other != value]


def _derived(basis: Basis, slot: int, value: Any, seen: list[Any]) -> Iterator[Any]:
    if type(value) is bool:
        yield not value
    elif type(value) is float:
        yield from (value * 0.37, value * 2.5) if value else (0.25,)
        if _COEFFICIENT_NAME.fullmatch(basis.call.names[slot]):  # Kernels skip work for these.
            yield from (0.0, 1.0)
        if 0 < value < 1e-3:  # An epsilon, which must be large to show where it is added.
            yield 0.1
    elif type(value) is int and basis.is_dim(slot):
        yield from range(-basis.rank, basis.rank)
    elif type(value) is int:
        yield from (value + 1, value - 1 if value > 1 else 1, 2 * value + 3, 1)
        # A reference often takes a negative size without complaint, by way of a slice.
        is_signed = min(seen) <= 0 or _SIGNED_NAME.search(basis.call.names[slot])
        if basis.subject.valid or is_signed:
            yield from (0, -1, -value, value - basis.rank, -2 * value - 3)
        yield from (size + 1 for size in {max(basis.sizes.values())} if size < 2**10)
        if value < 0:  # It may mark elements of an integer tensor, as an ignore_index does.
            tensors = (x.values for _, x in basis.call.operands() if x.values.dtype is torch.int64)
            yield from (int(x.max()) for x in tensors if x.numel() and x.max() < 2**10)
