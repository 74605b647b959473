"""Observing the calls of a model's modules through forward hooks."""

import contextlib
import functools
from collections.abc import Iterator, Mapping
from typing import Any, Protocol

import torch
from torch import nn

from devtest._compat import torch_ops
from devtest.errors import UsageError
from devtest.modeldiff.saved_values import named_leaves

Args = tuple[Any, ...]
Kwargs = dict[str, Any]

ROOT = "(model)"
"""The name shown for the model itself, to which torch gives an empty one."""


class CallObserver(Protocol):
    """Is told of each module call. As in torch's hooks, a result replaces the inputs or output."""

    def enter(self, name: str, module: nn.Module, args: Args, kwargs: Kwargs) -> Any: ...

    def leave(self, name: str, module: nn.Module, args: Args, output: Any) -> Any: ...


@contextlib.contextmanager
def observe_calls(modules: Mapping[str, nn.Module], observer: CallObserver) -> Iterator[None]:
    """Report each call to ``observer`` during a block. A call includes the module's own hooks."""
    enter, leave = map(torch_ops.disable_compile, (observer.enter, observer.leave))
    with contextlib.ExitStack() as hooks:
        for name, module in modules.items():
            before, after = _UncopiedHook(enter, name), _UncopiedHook(leave, name)
            handle = module.register_forward_pre_hook(before, prepend=True, with_kwargs=True)
            hooks.enter_context(handle)
            hooks.enter_context(module.register_forward_hook(after))
        yield


class _UncopiedHook(functools.partial[Any]):
    """A hook that does nothing in a copy of the model, such as a moving average of it."""

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial, (_do_nothing,)


def _do_nothing(*call: object) -> None:
    pass


def observable_modules(model: nn.Module) -> dict[str, nn.Module]:
    """Return the modules that run hooks, by name. A wrapper takes the place of what it wraps."""
    if not isinstance(model, nn.Module):
        raise UsageError(f"A model must be a torch.nn.Module, not {type(model).__name__}.")
    if isinstance(model, torch.jit.ScriptModule):
        raise UsageError("TorchScript runs no hooks. Wrap the model in torch.nn.Sequential.")
    modules: dict[str, nn.Module] = {}
    for name, module in model.named_modules():
        if not isinstance(module, torch.jit.ScriptModule):
            modules.setdefault(unwrapped_name(model, name), module)
    return modules


def unwrapped_name(model: nn.Module, name: str) -> str:
    """Remove the parts of a name that compiling, checkpointing and data parallelism add."""
    parts = [part for part in name.split(".") if part not in torch_ops.WRAPPER_ATTRIBUTES]
    inner = getattr(model, torch_ops.COMPILED_ATTRIBUTE, model)
    is_parallel = isinstance(inner, nn.DataParallel | nn.parallel.DistributedDataParallel)
    return ".".join(parts[1:] if is_parallel else parts)


def merge_arguments(args: Args, kwargs: Kwargs) -> dict[int | str, Any]:
    """Return a call's arguments in one dict, keyed by position or keyword."""
    return dict([*enumerate(args), *kwargs.items()])


def named_tensors(value: Any, root: str) -> list[tuple[str, torch.Tensor]]:
    return [item for item in named_leaves(value, root) if isinstance(item[1], torch.Tensor)]
