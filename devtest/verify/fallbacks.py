"""Finding the operators of torch that a candidate calls, in place of kernels of its own."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from devtest._compat.torch_ops import EagerDispatchMode
from devtest.tensors.tree import tensor_leaves

# These allocate, fill, copy or inspect. A name that ends in an underscore is looked up without it.
_PLUMBING = frozenset(
    """
    empty_like zeros_like ones_like full_like new_empty new_empty_strided new_zeros new_ones
    new_full fill zero clone copy _to_copy lift_fresh_copy _unsafe_view _reshape_copy _pin_memory
    _local_scalar_dense record_stream is_pinned is_same_size set resize
    """.split()  # noqa: SIM905
)


class FallbackCounter(EagerDispatchMode):
    """Counts the calls of aten operators that compute something, as ``"aten.addmm"``."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: Counter[str] = Counter()

    def __torch_dispatch__(
        self,
        op: Any,
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        if op.namespace == "aten" and _computes(op, args):
            self.calls[str(op.overloadpacket)] += 1
        return op(*args, **kwargs or {})


def _computes(op: Any, args: Sequence[Any]) -> bool:
    if op.is_view or torch.Tag.inplace_view in op.tags:
        return False
    if op.overloadpacket.__name__.removesuffix("_") in _PLUMBING:
        return False
    return bool(tensor_leaves(args)) or torch.Tag.nondeterministic_seeded in op.tags
