"""Watching the calls of a model's modules."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any, Protocol, TypeVar

import torch
from torch import nn

from devtest.errors import UsageError

F = TypeVar("F", bound=Callable[..., Any])
Arguments = tuple[tuple[Any, ...], dict[str, Any]]

ROOT = "(model)"
"""How the model itself is shown, since torch gives it an empty name."""

_WRAPPERS = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")


class Watcher(Protocol):
    """Each method returns a replacement, or None for no change, as torch's hooks do."""

    def enter(
        self, name: str, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Arguments | None: ...

    def leave(self, name: str, module: nn.Module, args: tuple[Any, ...], output: Any) -> Any: ...


def arguments_of(args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[int | str, Any]:
    """Return a call's arguments by position or keyword."""
    return dict([*enumerate(args), *kwargs.items()])


def plain_name(model: nn.Module, name: str) -> str:
    """Drop the parts of a name that compiling, checkpointing and data parallelism add."""
    parts = [part for part in name.split(".") if part not in _WRAPPERS]
    inner = getattr(model, _WRAPPERS[0], model)
    is_parallel = isinstance(inner, nn.DataParallel | nn.parallel.DistributedDataParallel)
    return ".".join(parts[is_parallel:])


def modules_of(model: nn.Module) -> dict[str, nn.Module]:
    """Return the modules that can be watched, by name. A wrapper stands for what it wraps."""
    if not isinstance(model, nn.Module):
        raise UsageError(f"A model must be a torch.nn.Module, not {type(model).__name__}.")
    if isinstance(model, torch.jit.ScriptModule):
        raise UsageError("TorchScript runs no hooks. Wrap the model in torch.nn.Sequential.")
    modules: dict[str, nn.Module] = {}
    for name, module in model.named_modules():
        if not isinstance(module, torch.jit.ScriptModule):
            modules.setdefault(plain_name(model, name), module)
    return modules


def untraced(function: F) -> F:
    """Keep ``torch.compile`` out of a function, without loading the compiler to say so."""
    return torch.compiler.disable(function) if "torch._dynamo" in sys.modules else function


class _Hook(functools.partial[Any]):
    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the model that is made meanwhile, such as a moving average, is not watched."""
        return functools.partial, (_ignore,)


def _ignore(*call: object) -> None:
    pass


@contextlib.contextmanager
def watching(modules: dict[str, nn.Module], watcher: Watcher) -> Iterator[None]:
    """Report each call for the length of a block. A module's own hooks count as part of it."""
    enter, leave = untraced(watcher.enter), untraced(watcher.leave)
    with contextlib.ExitStack() as hooks:
        for name, module in modules.items():
            before, after = _Hook(enter, name), _Hook(leave, name)
            hooks.enter_context(
                module.register_forward_pre_hook(before, prepend=True, with_kwargs=True)
            )
            hooks.enter_context(module.register_forward_hook(after))
        yield
