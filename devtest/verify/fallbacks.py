"""Finding the operators of torch that a candidate calls, in place of kernels of its own."""

import contextlib
import sys
from collections import Counter
from collections.abc import Mapping, Sequence
from types import ModuleType
from typing import Any, Self
from unittest import mock

import torch

from devtest._compat.torch_ops import EagerDispatchMode
from devtest.tensors.tree import tensor_leaves

# These allocate, fill, copy or inspect. A name that ends in an underscore is looked up without it.
_NOT_COMPUTING = frozenset(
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


class LaunchCounter(contextlib.ExitStack):
    """Counts Triton launches within a ``with`` block, if a module has any Triton kernel."""

    def __init__(self, module: ModuleType) -> None:
        super().__init__()
        self.count = 0
        jit = sys.modules.get("triton.runtime.jit")
        self._kernel_type: Any = jit.KernelInterface if jit else ()
        self.kernels = [n for n, x in vars(module).items() if isinstance(x, self._kernel_type)]
        """The names of the module's kernels."""

    def __enter__(self) -> Self:
        if self.kernels:
            original = self._kernel_type.__getitem__

            def bind_grid(kernel: Any, grid: Any) -> Any:
                self.count += 1
                return original(kernel, grid)

            self.enter_context(mock.patch.object(self._kernel_type, "__getitem__", bind_grid))
        return self


def _computes(op: Any, args: Sequence[Any]) -> bool:
    if op.is_view or torch.Tag.inplace_view in op.tags:
        return False
    if op.overloadpacket.__name__.removesuffix("_") in _NOT_COMPUTING:
        return False
    return bool(tensor_leaves(args)) or torch.Tag.nondeterministic_seeded in op.tags
