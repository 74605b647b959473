"""Running a model, in another dtype if need be, and leaving no trace on it."""

import contextlib
import copy
import itertools
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from devtest.compare.subclasses import ORDINARY
from devtest.errors import UsageError

T = TypeVar("T")


def state_of(model: nn.Module) -> Iterator[torch.Tensor]:
    return itertools.chain(model.parameters(), model.buffers())


def converted(tensor: torch.Tensor, dtype: torch.dtype | None, device: Any = None) -> torch.Tensor:
    """Copy a tensor. ``dtype`` is for floating ones."""
    dtype = dtype if tensor.is_floating_point() else None
    return tensor.detach().to(device or tensor.device, dtype or tensor.dtype, copy=True)


def copy_of(value: T, dtype: torch.dtype | None, device: torch.device | None) -> T:
    """Copy any object, such as a cache of keys and values, converting the tensors inside it."""

    class Converting(TorchFunctionMode):
        def __torch_function__(
            self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            if function is torch.Tensor.__deepcopy__:
                return converted(args[0], dtype, device)
            return function(*args, **(kwargs or {}))

    with Converting():
        return copy.deepcopy(value)


@contextlib.contextmanager
def borrowed(model: nn.Module, dtype: torch.dtype | None = None) -> Iterator[None]:
    """Give a model copies of its tensors and attributes for a block, and rewind the generators.

    A copy of the whole model would not do: a patched ``forward`` goes on using the original.
    """
    copies: dict[int, torch.Tensor] = {}

    def stand_in(value: Any) -> Any:
        if type(value) in ORDINARY:
            if id(value) not in copies:
                copies[id(value)] = new = converted(value, dtype)
                if isinstance(value, nn.Parameter):
                    copies[id(value)] = _as_parameter(new, value)
            return copies[id(value)]
        return copy.copy(value) if type(value) in (list, dict, set) else value

    if any(map(nn.parameter.is_lazy, state_of(model))):
        raise UsageError("A model has lazy modules, which running it would change. Run it once.")
    devices = {tensor.device for tensor in state_of(model) if not tensor.is_cpu}
    kind = next((device.type for device in devices), "cpu")
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.random.fork_rng(list(devices), device_type=kind))
        for module in model.modules():
            if isinstance(module, torch.jit.ScriptModule):
                continue
            for names in (module._parameters, module._buffers, vars(module)):
                stack.callback(_restore, names, dict(names))
                names.update({k: stand_in(v) for k, v in names.items() if k not in _TORCHS_OWN})
        yield


_TORCHS_OWN = frozenset(vars(nn.Module()))


def _as_parameter(data: torch.Tensor, like: nn.Parameter) -> torch.Tensor:
    parameter = nn.Parameter(data, like.requires_grad)
    vars(parameter).update(vars(like))
    return parameter


def _restore(names: dict[str, Any], saved: dict[str, Any]) -> None:
    names.clear()
    names.update(saved)
