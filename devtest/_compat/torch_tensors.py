"""torch's private API for tensors: subclasses, wrappers, fake and sparse tensors, and storages."""

import contextlib
import functools
import sys
from typing import Any

import torch

_DEFAULT_HOOKS = (
    vars(torch.Tensor)["__torch_function__"].__func__,
    # If these two are missing, more subclasses count as having hooks, which only costs time.
    getattr(torch._C, "_disabled_torch_function_impl", None),
    getattr(torch._C, "_disabled_torch_dispatch_impl", None),
)


def has_operator_hooks(cls: type[torch.Tensor]) -> bool:
    """Return whether a subclass has its own ``__torch_function__`` or ``__torch_dispatch__``."""
    hooks = (cls.__torch_function__, cls.__torch_dispatch__)
    return any(getattr(hook, "__func__", hook) not in _DEFAULT_HOOKS for hook in hooks)


def without_internal_wrappers(tensor: torch.Tensor) -> torch.Tensor:
    """Remove the wrappers of ``torch.func.grad`` and functionalization, and fill a zero tensor."""
    functorch = torch._C._functorch
    while functorch.is_gradtrackingtensor(tensor):
        tensor = functorch.get_unwrapped(tensor)
    if tensor.is_cpu and torch._is_functional_tensor(tensor):
        torch._sync(tensor)
        return without_internal_wrappers(torch._from_functional_tensor(tensor))
    if tensor._is_zerotensor():  # It has no storage.
        return torch.zeros((), dtype=tensor.dtype, device="cpu").expand(tensor.shape)
    return tensor


def is_zero_tensor(tensor: torch.Tensor) -> bool:
    """Return whether this is one of autograd's all-zero tensors, which have no storage."""
    return tensor._is_zerotensor()


def is_fake(tensor: torch.Tensor) -> bool:
    """Return whether this is a ``FakeTensor``, which has a shape and a device but no data."""
    return _is_instance(tensor, "fake_tensor", "FakeTensor")


@functools.cache
def shared_fake_mode() -> Any:
    """Return a ``FakeTensorMode`` that allows data-dependent sizes, and runs no real kernel."""
    from torch._subclasses import FakeTensorMode
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    return FakeTensorMode(shape_env=ShapeEnv(), allow_fallback_kernels=False)


def means_no_fake_kernel(error: Exception) -> bool:
    """Return whether an operator raised because it cannot run on fake tensors."""
    from torch._subclasses import fake_tensor

    kinds = (fake_tensor.UnsupportedOperatorException, fake_tensor.DataDependentOutputException)
    return isinstance(error, (*kinds, NotImplementedError)) or "no fake impl" in str(error)


def known_values(fake: torch.Tensor) -> torch.Tensor | None:
    """Return the real tensor that a fake one stands for, if torch has kept it."""
    candidates = (getattr(fake, name, None) for name in ("constant", "real_tensor"))
    return next((each for each in candidates if isinstance(each, torch.Tensor)), None)


def without_functional_subclass(tensor: torch.Tensor) -> torch.Tensor:
    """Return the tensor inside a ``FunctionalTensor``, with its pending writes applied."""
    while _is_instance(tensor, "functional_tensor", "FunctionalTensor"):
        tensor = tensor.from_functional()  # type: ignore[attr-defined]
    return tensor


def _is_instance(tensor: torch.Tensor, module: str, name: str) -> bool:
    # If the class has moved, this is False, and reading such a tensor raises torch's own error.
    return isinstance(tensor, getattr(sys.modules.get(f"torch._subclasses.{module}"), name, ()))


def ragged_dim(jagged: Any) -> int:
    """Return the dim along which the components of a jagged tensor differ in size."""
    return int(jagged._ragged_idx)


def coo_entries(tensor: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the indices and values of a sparse COO tensor, even if it is not coalesced."""
    return tensor._indices(), tensor._values()


def count_specified(sparse: torch.Tensor) -> int:
    """Return the number of values that a sparse tensor stores."""
    return sparse._nnz()


def mark_uncoalesced(tensor: torch.Tensor) -> torch.Tensor:
    """Clear the ``is_coalesced`` flag of a sparse COO tensor, in place."""
    return tensor._coalesced_(False)


def untyped(storage: Any) -> Any:
    """Return ``TypedStorage.untyped()`` without its deprecation warning."""
    return storage._untyped_storage


def version_of(tensor: torch.Tensor) -> int:
    """Return the counter that each in-place change of a tensor increases."""
    return tensor._version


def checkpoint_offset(tensor: torch.Tensor) -> int:
    """Return where ``torch.load`` to the meta device found a tensor's storage, or 0 if unknown."""
    return getattr(tensor.untyped_storage(), "_checkpoint_offset", 0)


disable_functorch = getattr(torch._C, "_DisableFuncTorch", contextlib.nullcontext)
"""A context manager in which ``torch.func`` transforms do not wrap the results of operators."""


def without_func_wrappers(tensor: torch.Tensor) -> torch.Tensor:
    """Remove the wrappers of ``grad`` and ``vmap``. The batch dims that vmap hides come first."""
    functorch = torch._C._functorch
    if functorch.is_batchedtensor(tensor):
        inner = functorch.get_unwrapped(tensor)
        whole = without_func_wrappers(inner)
        hidden = whole.ndim - inner.ndim
        return whole.movedim(hidden + functorch.maybe_get_bdim(tensor), hidden)
    if functorch.is_gradtrackingtensor(tensor):
        return without_func_wrappers(functorch.get_unwrapped(tensor))
    return tensor


def negative_view(tensor: torch.Tensor) -> torch.Tensor:
    """Return a view that is negated lazily, as the imaginary part of a conjugate is."""
    return torch._neg_view(tensor)
