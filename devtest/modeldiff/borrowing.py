"""Running a model, in another dtype if need be, and leaving no trace on it."""

import contextlib
import copy
import itertools
import operator
import random
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Container, Iterable, Iterator
from types import SimpleNamespace
from typing import Any, TypeVar

import numpy as np
import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from devtest.compare.host import PLAIN_TENSOR_TYPES
from devtest.errors import UsageError
from devtest.modeldiff.leaves import leaves

T = TypeVar("T")

_TORCHS_OWN = frozenset(vars(nn.Module()))
_CONTAINERS = frozenset({list, deque, set, dict, OrderedDict, defaultdict, Counter})
_OBJECTS_DEEP = 2
"""Enough for a cache and its layers. Further on lie such things as a trainer's data."""


def state_of(model: nn.Module) -> Iterator[torch.Tensor]:
    return itertools.chain(model.parameters(), model.buffers())


def converted(tensor: torch.Tensor, dtype: torch.dtype | None, device: Any = None) -> torch.Tensor:
    """Copy a tensor. ``dtype`` is for floating ones."""
    dtype = dtype if tensor.is_floating_point() else None
    return tensor.detach().to(device or tensor.device, dtype or tensor.dtype, copy=True)


def copy_of(value: T, dtype: torch.dtype | None, device: torch.device | None) -> T:
    """Copy any object, such as a cache of keys and values, converting the tensors inside it.

    An argument that cannot be copied, such as a lock or a process group, is passed on as it is.
    """

    class Converting(TorchFunctionMode):
        def __torch_function__(
            self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            if function is torch.Tensor.__deepcopy__:
                return converted(args[0], dtype, device)
            return function(*args, **(kwargs or {}))

    with Converting():
        try:
            return copy.deepcopy(value)
        except TypeError:
            shared = {id(leaf): leaf for _, leaf in leaves(value) if not _can_be_copied(leaf)}
            return copy.deepcopy(value, shared)


def _can_be_copied(value: object) -> bool:
    try:
        copy.deepcopy(value)
    except TypeError:
        return False
    return True


def generators_of(model: nn.Module) -> list[torch.Generator]:
    """Return those that modules keep as attributes."""
    values = (value for module in model.modules() for value in vars(module).values())
    return [value for value in values if isinstance(value, torch.Generator)]


@contextlib.contextmanager
def borrowed(model: nn.Module, dtype: torch.dtype | None = None) -> Iterator[None]:
    """Give a model copies of its tensors for a block, then put back its state and the generators'.

    A copy of the whole model would not do: a patched ``forward`` goes on using the original.
    """
    if any(map(nn.parameter.is_lazy, state_of(model))):
        raise UsageError("A model has lazy modules, which running it would change. Run it once.")
    devices = {tensor.device for tensor in state_of(model) if not tensor.is_cpu}
    kind = next((device.type for device in devices), "cpu")
    with _Loan(dtype) as loan:
        loan.enter_context(torch.random.fork_rng(list(devices), device_type=kind))
        loan.callback(random.setstate, random.getstate())
        loan.callback(np.random.set_state, np.random.get_state(legacy=False))
        for generator in generators_of(model):
            loan.callback(generator.set_state, generator.get_state())
        for module in model.modules():
            if not isinstance(module, torch.jit.ScriptModule):
                for names in (module._parameters, module._buffers, vars(module)):
                    loan.refill(names, _OBJECTS_DEEP, keep=_TORCHS_OWN)
        yield


class _Loan(contextlib.ExitStack):
    """Containers are refilled and not replaced, since several modules may share one."""

    def __init__(self, dtype: torch.dtype | None) -> None:
        super().__init__()
        self._dtype = dtype
        self._copies: dict[int, torch.Tensor] = {}
        self._refilled: set[int] = set()

    def refill(self, container: Any, depth: int, keep: Container[str] = ()) -> None:
        """Put stand-ins in a container until the loan ends, but not under the keys in ``keep``."""
        if id(container) in self._refilled:
            return
        self._refilled.add(id(container))
        self.callback(_fill, container, saved := copy.copy(container))
        if isinstance(saved, dict):
            new = {k: v if k in keep else self._stand_in(v, depth) for k, v in saved.items()}
            _fill(container, new)
        elif not isinstance(saved, set):
            _fill(container, [self._stand_in(item, depth) for item in saved])

    def _stand_in(self, value: Any, depth: int) -> Any:
        if type(value) in PLAIN_TENSOR_TYPES:
            if id(value) not in self._copies:
                self._copies[id(value)] = _copy_of_state(value, self._dtype)
            return self._copies[id(value)]
        if type(value) is tuple:
            items = tuple(self._stand_in(item, depth) for item in value)
            return value if all(map(operator.is_, items, value)) else items
        if type(value) in _CONTAINERS:
            self.refill(value, depth)
        elif depth and _may_hold_state(value):
            self.refill(vars(value), depth - 1)
        return value


def _may_hold_state(value: object) -> bool:
    """A cache of keys and values may. A logger, a queue or an optimizer is not the model's."""
    if callable(value) or isinstance(value, torch.Tensor):
        return False
    package = type(value).__module__.partition(".")[0]
    is_foreign = package == "torch" or package in sys.stdlib_module_names
    has_attributes = type(getattr(value, "__dict__", None)) is dict
    return has_attributes and (not is_foreign or isinstance(value, SimpleNamespace))


def _copy_of_state(tensor: torch.Tensor, dtype: torch.dtype | None) -> torch.Tensor:
    data = converted(tensor, dtype)
    if not isinstance(tensor, nn.Parameter):
        return data
    parameter = nn.Parameter(data, tensor.requires_grad)
    vars(parameter).update(vars(tensor))
    return parameter


def _fill(container: Any, content: Any) -> None:
    """Leave alone a container that has that content already: another thread may be reading it."""
    if len(container) != len(content) or any(
        map(operator.is_not, _flat(container), _flat(content))
    ):
        container.clear()
        (container.update if isinstance(container, dict | set) else container.extend)(content)


def _flat(container: Any) -> Iterable[Any]:
    return itertools.chain(container, container.values() if isinstance(container, dict) else ())
