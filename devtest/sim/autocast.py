"""``torch.autocast("sim")``, which casts the same operators as CUDA's autocast, in the same way.

Simulated CUDA needs none of this, since every build of torch has CUDA's own rules.
"""

import functools
from typing import Any

import torch
from torch import _C, Tensor
from torch._ops import OpOverload

from devtest._base.settings import SIM
from devtest.sim import dispatch
from devtest.tensors.tree import leaves, map_leaves

_AUTOCAST_KEY = "AutocastPrivateUse1"
_AUTOCAST_KEY_SET = dispatch.key_set(_AUTOCAST_KEY)

# An operator runs in low precision if its name contains one of these, or is in _LOWER_PRECISION.
_LOWER_SUBSTRINGS = ("conv", "mm", "mv", "matmul", "_cell", "attention")
_LOWER_PRECISION = ("addr", "einsum", "linalg_multi_dot", "linalg_vecdot", "linear", "prelu")
_PROMOTED = (
    *("addcdiv", "addcmul", "atan2", "bilinear", "cross", "dot", "grid_sampler", "index_put"),
    *("scatter_add", "tensordot", "vdot"),
)
_FLOAT32_RESULT = (
    *("cumprod", "cumsum", "linalg_matrix_norm", "linalg_vector_norm", "log_softmax", "prod"),
    *("softmax", "sum"),
)


def install() -> None:
    dispatch.library("_").fallback(torch.library.fallthrough_kernel, _AUTOCAST_KEY)
    for op in dispatch.registered_for("AutocastCUDA"):
        dispatch.register(op, functools.partial(_autocast, op), _AUTOCAST_KEY)


@dispatch.uncompiled
def _autocast(op: OpOverload, /, *args: Any, **kwargs: Any) -> Any:
    name = op.overloadpacket.__name__
    if name == "binary_cross_entropy":
        raise RuntimeError(
            "torch.nn.functional.binary_cross_entropy and torch.nn.BCELoss are unsafe to autocast. "
            "Use binary_cross_entropy_with_logits or BCEWithLogitsLoss, without the sigmoid."
        )
    arguments, narrow = (args, kwargs), torch.get_autocast_dtype(SIM)
    with _C.DisableTorchFunction(), _C._ExcludeDispatchKeyGuard(_AUTOCAST_KEY_SET):
        if name in _FLOAT32_RESULT:  # Ask for a float32 result, unless the caller chose a dtype.
            has_dtype = any(isinstance(x, torch.dtype) for x in leaves(arguments))
            if _is_castable(args[0]) and not has_dtype:
                kwargs["dtype"] = torch.float32
            return op(*args, **kwargs)
        if name in _PROMOTED:
            is_lowered = all(x.dtype is narrow for x in leaves(arguments) if _is_castable(x))
        else:
            is_lowered = name in _LOWER_PRECISION or any(part in name for part in _LOWER_SUBSTRINGS)
        dtype = narrow if is_lowered else torch.float32
        args, kwargs = map_leaves(lambda x: x.to(dtype) if _is_castable(x) else x, arguments)
        return op(*args, **kwargs)


def _is_castable(value: object) -> bool:
    return (
        isinstance(value, Tensor)
        and value.device.type == SIM
        and value.is_floating_point()
        and value.dtype is not torch.float64
    )
