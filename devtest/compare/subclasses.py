"""Tensors whose values are not simply in their storage: subclasses and wrappers."""

import sys
from typing import Any

import torch

from devtest.compare import screens
from devtest.compare.comparison import Comparison
from devtest.compare.mismatch import Path
from devtest.compare.tolerance import EXACT, Tolerance

ORDINARY = frozenset({torch.Tensor, torch.nn.Parameter})

_PASSIVE_HOOKS = (
    vars(torch.Tensor)["__torch_function__"].__func__,
    # Without these private names, a passive subclass only takes the slower path of an active one.
    getattr(torch._C, "_disabled_torch_function_impl", None),
    getattr(torch._C, "_disabled_torch_dispatch_impl", None),
)


def is_active(values: object) -> bool:
    """Say whether ``values`` is a tensor whose class decides for itself what operators do."""
    if type(values) in ORDINARY or not isinstance(values, torch.Tensor):
        return False
    hooks = (type(values).__torch_function__, type(values).__torch_dispatch__)
    return any(getattr(hook, "__func__", hook) not in _PASSIVE_HOOKS for hook in hooks)


def unwrapped(tensor: torch.Tensor) -> torch.Tensor:
    """Return the plain tensor behind a passive subclass or one of torch's internal wrappers."""
    if type(tensor) not in ORDINARY:
        tensor = tensor.as_subclass(torch.Tensor)
    functorch = torch._C._functorch
    while functorch.is_gradtrackingtensor(tensor):
        tensor = functorch.get_unwrapped(tensor)
    if tensor.is_cpu and torch._is_functional_tensor(tensor):
        torch._sync(tensor)
        return unwrapped(torch._from_functional_tensor(tensor))
    return (
        torch.zeros((), dtype=tensor.dtype, device="cpu").expand(tensor.shape)
        if tensor._is_zerotensor()
        else tensor
    )


def settle_or_copy(
    comparison: Comparison, actual: Any, expected: Any, path: Path, tolerance: Tolerance
) -> tuple[torch.Tensor, torch.Tensor] | None:
    """Compare through the subclass's own operators, or return plain copies to judge instead.

    A subclass that lacks the operators, as quantized weights do, is compared by its parts.
    """
    try:
        nan = comparison.rules.nan
        if screens.can_screen(actual, expected, tolerance) and screens.screen_plainly(
            actual, expected, tolerance, nan
        ):
            return None
        return plain_copy(actual), plain_copy(expected)
    except (RuntimeError, TypeError, AssertionError, AttributeError):
        if type(actual) is not type(expected) or not hasattr(actual, "__tensor_flatten__"):
            raise
    parts = _parts(actual), _parts(expected)
    # A subclass with no values at all must not pass for want of parts.
    if len(parts[0]) == 1:
        raise ValueError(f"{type(actual).__name__} gives no access to values to compare.")
    comparison.visit(*parts, path)
    return None


def is_distributed(tensor: torch.Tensor) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def compare_distributed(comparison: Comparison, actual: Any, expected: Any, path: Path) -> None:
    """Compare this rank's shards of two DTensors, which needs no communication."""
    if not (is_distributed(actual) and is_distributed(expected)):
        raise TypeError(
            "Comparing a DTensor to a non-DTensor is ambiguous. "
            "Call full_tensor() for the whole, or to_local() for this rank's shard."
        )
    if all(
        comparison.agree(name, getattr(actual, name), getattr(expected, name), path)
        for name in ("shape", "placements", "device_mesh")
    ):
        comparison.visit(actual.to_local(), expected.to_local(), path)


def plain_copy(tensor: torch.Tensor) -> torch.Tensor:
    """Return the values of an active subclass as a plain tensor, and any other as it is."""
    if not is_active(tensor):
        return tensor
    copy = torch.zeros(tensor.shape, dtype=tensor.dtype, device=tensor.device)
    with torch.no_grad():
        copy.copy_(tensor)
    if not screens.screen_plainly(tensor, copy, EXACT, True):
        raise TypeError(f"{type(tensor).__name__} cannot be copied to a plain tensor to compare.")
    return copy


def _parts(tensor: Any) -> dict[str, Any]:
    names, context = tensor.__tensor_flatten__()
    return {"(context)": context} | {name: getattr(tensor, name) for name in names}
