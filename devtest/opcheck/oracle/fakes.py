"""A custom operator's fake kernel, which the compiler trusts, against its real one."""

import functools
from typing import Any

import torch
from torch.utils import _pytree as pytree

from devtest.opcheck.memory import CustomCall
from devtest.opcheck.oracle import error_classification
from devtest.opinfo.calls import summarize


class NoFakeKernel(Exception):
    """The operator has none, or it cannot know its shapes without the data."""


def fake_objection(call: CustomCall) -> str | None:
    """Describe where the fake kernel disagrees with what the real call returned, if it does."""
    from torch._subclasses import fake_tensor

    def like(tensor: torch.Tensor) -> torch.Tensor:
        return torch.empty_strided(
            tensor.shape, tensor.stride(), dtype=tensor.dtype, device=tensor.device
        )

    try:
        with _mode(), torch.no_grad():
            args, kwargs = pytree.tree_map_only(torch.Tensor, like, (call.args, call.kwargs))
            fakes = pytree.tree_leaves(call.op(*args, **kwargs))
    except (fake_tensor.UnsupportedOperatorException, fake_tensor.DataDependentOutputException):
        raise NoFakeKernel(f"{call.op} has no fake kernel") from None
    except Exception as error:
        if isinstance(error, NotImplementedError) or "no fake impl" in str(error):
            raise NoFakeKernel(f"{call.op} has no fake kernel") from None
        if error_classification.is_refusal(error):
            raise NoFakeKernel(f"it refuses some inputs: {summarize(error)}") from None
        return f"The fake kernel of {call.op} raises {summarize(error)}"
    reals = pytree.tree_leaves(call.result)
    if len(fakes) != len(reals):
        return (
            f"The fake kernel of {call.op} gives {len(fakes)} outputs, and the real {len(reals)}."
        )
    for index, (fake, real) in enumerate(zip(fakes, reals, strict=True)):
        if isinstance(real, torch.Tensor) and (difference := _difference(fake, real)):
            return f"The fake kernel of {call.op} gives output {index} {difference}."
    return None


@functools.cache
def _mode() -> Any:
    from torch._subclasses import FakeTensorMode
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    return FakeTensorMode(shape_env=ShapeEnv(), allow_fallback_kernels=False)


def _difference(fake: Any, real: torch.Tensor) -> str | None:
    if not isinstance(fake, torch.Tensor):
        return f"as {type(fake).__name__}, and the real one as a tensor"
    # A size that depends on the data is a symbol, which fits any.
    is_static = all(type(size) is int for size in fake.shape)
    sizes = zip(fake.shape, real.shape, strict=False)
    facts = {
        "shape": fake.dim() == real.dim() and all(type(a) is not int or a == b for a, b in sizes),
        "dtype": fake.dtype is real.dtype,
        "device": fake.device.type == real.device.type,
    }
    for name, agrees in facts.items():
        if not agrees:
            return f"the {name} {getattr(fake, name)}, and the real one {getattr(real, name)}"
    strides = zip(real.shape, fake.stride(), real.stride(), strict=True)
    if is_static and real.numel() and any(size > 1 and a != b for size, a, b in strides):
        return f"the strides {fake.stride()}, and the real one {real.stride()}"
    return None
