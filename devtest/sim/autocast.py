"""``torch.autocast("sim")``, which casts the same operators as CUDA's autocast, in the same way."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import _C, Tensor
from torch._ops import OpOverload

from devtest.sim.dispatch import NAME, key_set, overload, register, register_fallback, uncompiled
from devtest.tensors.tree import leaves, map_leaves

Arguments = tuple[tuple[Any, ...], dict[str, Any]]
Policy = Callable[[OpOverload, Arguments], Arguments]

_KEY = "AutocastPrivateUse1"
_KEY_SET = key_set(_KEY)

_LOWER_PRECISION_FAMILIES = ("conv", "mm", "mv", "matmul", "_cell", "attention")
_LOWER_PRECISION = ("addr", "einsum", "linalg_multi_dot", "linalg_vecdot", "linear", "prelu")
_PROMOTED = (
    *("addcdiv", "addcmul", "atan2", "bilinear", "cross", "dot", "grid_sampler", "index_put"),
    *("scatter_add", "tensordot", "vdot"),
)
_ACCUMULATED = (
    *("cumprod", "cumsum", "linalg_matrix_norm", "linalg_vector_norm", "log_softmax", "prod"),
    *("softmax", "sum"),
)


def install() -> None:
    register_fallback(torch.library.fallthrough_kernel, _KEY)
    for name in _C._dispatch_get_registrations_for_dispatch_key("AutocastCUDA"):
        if name.startswith("aten::"):
            op = overload(name)
            register(op, functools.partial(_run, op, _policy(op.overloadpacket.__name__)), _KEY)


def _policy(name: str) -> Policy:
    if name == "binary_cross_entropy":
        return _refuse
    if name in _LOWER_PRECISION or any(family in name for family in _LOWER_PRECISION_FAMILIES):
        return lambda op, arguments: _cast(arguments, torch.get_autocast_dtype(NAME))
    if name in _PROMOTED:
        return _promote
    if name in _ACCUMULATED:
        return _accumulate
    return lambda op, arguments: _cast(arguments, torch.float32)


@uncompiled
def _run(op: OpOverload, policy: Policy, /, *args: Any, **kwargs: Any) -> Any:
    with _C.DisableTorchFunction(), _C._ExcludeDispatchKeyGuard(_KEY_SET):
        args, kwargs = policy(op, (args, kwargs))
        return op(*args, **kwargs)


def _is_eligible(value: object) -> bool:
    return (
        isinstance(value, Tensor)
        and value.device.type == NAME
        and value.is_floating_point()
        and value.dtype is not torch.float64
    )


def _cast(arguments: Arguments, dtype: torch.dtype) -> Arguments:
    cast: Arguments = map_leaves(lambda x: x.to(dtype) if _is_eligible(x) else x, arguments)
    return cast


def _promote(op: OpOverload, arguments: Arguments) -> Arguments:
    narrow = torch.get_autocast_dtype(NAME)
    is_narrow = all(x.dtype is narrow for x in leaves(arguments) if _is_eligible(x))
    return _cast(arguments, narrow if is_narrow else torch.float32)


def _accumulate(op: OpOverload, arguments: Arguments) -> Arguments:
    """Ask for a float32 result, unless the caller chose a dtype."""
    args, kwargs = arguments
    if not _is_eligible(args[0]) or any(isinstance(x, torch.dtype) for x in leaves(arguments)):
        return arguments
    return args, {**kwargs, "dtype": torch.float32}


def _refuse(op: OpOverload, arguments: Arguments) -> Arguments:
    raise RuntimeError(
        "torch.nn.functional.binary_cross_entropy and torch.nn.BCELoss are unsafe to autocast. "
        "Use binary_cross_entropy_with_logits or BCEWithLogitsLoss, without the sigmoid."
    )
