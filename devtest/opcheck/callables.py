"""What can be read off the many kinds of callable that are checked, and how each is called."""

import inspect
from typing import Any

import torch

from devtest._base import introspection
from devtest.core.global_state import set_rng_seed
from devtest.opinfo.info import Function, OpInfo


def parameters_of(function: Any) -> list[str]:
    """Return the names of the positional parameters, or none if they cannot be told."""
    name = getattr(function, "__name__", "")
    if inspect.isbuiltin(function) and hasattr(torch.ops.aten, name):
        function = getattr(torch.ops.aten, name)
    overloads = [getattr(function, each) for each in getattr(function, "overloads", list)()]
    for candidate in (getattr(function, "_opoverload", function), *overloads):
        if isinstance(candidate, torch._ops.OpOverload):
            return [argument.name for argument in candidate._schema.arguments]
    try:
        signature = introspection.signature(getattr(function, "forward", function))
    except (TypeError, ValueError):
        return []
    parameters = signature.parameters.values()
    return [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]


def is_torchs_own(function: Any) -> bool:
    """Many of torch's functions return their input when there is nothing to do."""
    module = getattr(function, "__module__", None) or ""
    return (
        inspect.isroutine(function)
        and module.split(".")[0] == "torch"
        and not inspect.ismethod(function)
    )


def domain_test(op: OpInfo) -> Function | None:
    low, high = op.domain
    if low is None and high is None:
        return op.valid

    def in_domain(x: Any, /, *args: Any, **kwargs: Any) -> bool:
        if op.valid and not op.valid(x, *args, **kwargs):
            return False
        if not isinstance(x, torch.Tensor) or x.is_complex():
            return True
        values = x.double()
        return bool(
            (low is None or (values >= low).all()) and (high is None or (values < high).all())
        )

    return in_domain


def seeded(function: Function, /, *args: Any, **kwargs: Any) -> Any:
    set_rng_seed()
    return function(*args, **kwargs)


def sparing_buffers(module: torch.nn.Module) -> Function:
    """Running statistics would otherwise keep the NaNs that derived inputs put there."""

    def call(*args: Any, **kwargs: Any) -> Any:
        buffers = {name: buffer.clone() for name, buffer in module.named_buffers()}
        return torch.func.functional_call(module, buffers, args, kwargs)

    return module if isinstance(module, torch.jit.ScriptModule) else call
