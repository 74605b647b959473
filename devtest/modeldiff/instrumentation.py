"""Running a model under observation, and leaving it as it was.

``observe_calls`` reports each call of a module through forward hooks. ``ModelRunner`` runs a model
with those hooks, possibly in another dtype, without changing it, its inputs or the RNG state.
"""

import contextlib
import copy
import dataclasses
import functools
import itertools
import operator
import random
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from types import SimpleNamespace
from typing import Any, Protocol, TypeVar

import numpy as np
import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from devtest._compat import torch_ops
from devtest.compare.host import PLAIN_TENSOR_TYPES
from devtest.errors import UsageError
from devtest.modeldiff.saved_values import named_leaves

Observer = TypeVar("Observer", bound="CallObserver")
Args = tuple[Any, ...]
Kwargs = dict[str, Any]

ROOT = "(model)"
"""The name shown for the model itself, to which torch gives an empty one."""

_MODULE_INTERNALS = frozenset(vars(nn.Module()))
_CONTAINERS = frozenset({list, deque, set, dict, OrderedDict, defaultdict, Counter})
_MAX_OBJECT_DEPTH = 2
"""How deep to search objects for state. This reaches a KV cache, but not a trainer's data set."""


# Observing calls


class CallObserver(Protocol):
    """Is told when each call of a module starts and ends.

    As with torch's hooks, a return value other than None replaces the inputs or the output.
    """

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
    """Return the modules that run hooks, by name.

    A wrapper, such as ``DataParallel``, is listed in place of the module that it wraps.
    """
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


# Running a model without changing it


@dataclasses.dataclass(eq=False)
class ModelRunner:
    """Calls a model on a fresh copy of the inputs, and restores its state afterwards."""

    model: nn.Module
    modules: dict[str, nn.Module]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    converts_inputs: bool = True

    def run(self, observer: Observer, dtype: torch.dtype | None = None) -> Observer:
        """Run the model in ``dtype``, or else in its own, and return the observer."""
        model = self.model
        with torch.inference_mode(False), torch.no_grad(), _preserve_state(model, dtype):
            dtype = dtype or (main_dtype(model) if self.converts_inputs else None)
            inputs, device = (self.args, self.kwargs), _device_of(model)
            args, kwargs = _copy_inputs(inputs, dtype, device)
            with observe_calls(self.modules, observer):
                model(*args, **kwargs)
        return observer

    def run_first(self, make_observer: Callable[[], Observer]) -> Observer:
        """Make the first run. If a model of mixed dtypes fails, retry with unconverted inputs."""
        try:
            return self.run(make_observer())
        except RuntimeError:
            tensors = _parameters_and_buffers(self.model)
            if len({x.dtype for x in tensors if x.is_floating_point()}) < 2:
                raise
            self.converts_inputs = False
            return self.run(make_observer())


def _parameters_and_buffers(model: nn.Module) -> Iterator[torch.Tensor]:
    return itertools.chain(model.parameters(), model.buffers())


def _device_of(model: nn.Module) -> torch.device | None:
    return next((tensor.device for tensor in _parameters_and_buffers(model)), None)


def main_dtype(model: nn.Module) -> torch.dtype | None:
    """Return the floating dtype of most weights, except float8, whose layers take wider inputs."""
    sizes: Counter[torch.dtype] = Counter()
    for tensor in list(model.parameters()) or model.buffers():
        if tensor.is_floating_point() and tensor.itemsize > 1:
            sizes[tensor.dtype] += tensor.numel()
    return max(sizes, key=sizes.__getitem__, default=None)


def _generators_of(model: nn.Module) -> list[torch.Generator]:
    """Return the random number generators that modules keep as attributes."""
    values = (value for module in model.modules() for value in vars(module).values())
    return [value for value in values if isinstance(value, torch.Generator)]


def rng_use_detector(model: nn.Module) -> Callable[[], bool]:
    """Return a function that tells whether random numbers were drawn since its last call."""
    getters = [rng.get_state for rng in (torch.default_generator, *_generators_of(model))]
    if (device := _device_of(model)) and device.type != "cpu":
        getters.append(lambda: torch.get_device_module(device).get_rng_state(device))
    states = [get() for get in getters]

    def has_used_rng() -> bool:
        before, states[:] = list(states), [get() for get in getters]
        return not all(map(torch.equal, before, states))

    return has_used_rng


def _copy_inputs(value: Any, dtype: torch.dtype | None, device: torch.device | None) -> Any:
    """Deep-copy any object, such as a KV cache, and convert the tensors inside it.

    An argument that cannot be copied, such as a lock or a process group, is shared instead.
    """

    class ConvertOnCopy(TorchFunctionMode):
        def __torch_function__(
            self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            if function is torch.Tensor.__deepcopy__:
                return _copy_tensor(args[0], dtype, device)
            return function(*args, **(kwargs or {}))

    with ConvertOnCopy():
        try:
            return copy.deepcopy(value)
        except TypeError:
            shared = {id(leaf): leaf for _, leaf in named_leaves(value, "") if not _can_copy(leaf)}
            return copy.deepcopy(value, shared)


def _can_copy(value: object) -> bool:
    try:
        copy.deepcopy(value)
    except TypeError:
        return False
    return True


def _copy_tensor(x: torch.Tensor, dtype: torch.dtype | None, device: Any = None) -> torch.Tensor:
    """Copy a tensor. ``dtype`` applies only if it is floating."""
    dtype = dtype if x.is_floating_point() else None
    return x.detach().to(device or x.device, dtype or x.dtype, copy=True)


@contextlib.contextmanager
def _preserve_state(model: nn.Module, dtype: torch.dtype | None) -> Iterator[None]:
    """Give a model copies of its tensors during a block, then restore it and the RNG state.

    Copying the whole model would not work, because a patched ``forward`` refers to the original.
    """
    if any(map(nn.parameter.is_lazy, _parameters_and_buffers(model))):
        raise UsageError("A model has lazy modules, which running it would change. Run it once.")
    devices = {tensor.device for tensor in _parameters_and_buffers(model) if not tensor.is_cpu}
    device_type = next((device.type for device in devices), "cpu")
    with _StateSwap(dtype) as swap:
        swap.enter_context(torch.random.fork_rng(list(devices), device_type=device_type))
        swap.callback(random.setstate, random.getstate())
        swap.callback(np.random.set_state, np.random.get_state(legacy=False))
        for generator in _generators_of(model):
            swap.callback(generator.set_state, generator.get_state())
        for module in model.modules():
            if not isinstance(module, torch.jit.ScriptModule):
                for attributes in (*torch_ops.tensor_dicts_of(module), vars(module)):
                    swap.swap_contents(attributes, _MAX_OBJECT_DEPTH, skip=_MODULE_INTERNALS)
        yield


class _StateSwap(contextlib.ExitStack):
    """Replaces tensors with copies until it is closed.

    It changes containers in place, because several modules may share one.
    """

    def __init__(self, dtype: torch.dtype | None) -> None:
        super().__init__()
        self._dtype = dtype
        self._copies: dict[int, torch.Tensor] = {}
        self._visited: set[int] = set()

    def swap_contents(self, container: Any, depth: int, skip: Container[str] = ()) -> None:
        """Swap the tensors in a container, except under the keys in ``skip``."""
        if id(container) in self._visited:
            return
        self._visited.add(id(container))
        self.callback(_set_contents, container, saved := copy.copy(container))
        if isinstance(saved, dict):
            new = {k: v if k in skip else self._substitute(v, depth) for k, v in saved.items()}
            _set_contents(container, new)
        elif not isinstance(saved, set):
            _set_contents(container, [self._substitute(item, depth) for item in saved])

    def _substitute(self, value: Any, depth: int) -> Any:
        if type(value) in PLAIN_TENSOR_TYPES:
            if id(value) not in self._copies:
                self._copies[id(value)] = _copy_state_tensor(value, self._dtype)
            return self._copies[id(value)]
        if type(value) is tuple:
            items = tuple(self._substitute(item, depth) for item in value)
            return value if all(map(operator.is_, items, value)) else items
        if type(value) in _CONTAINERS:
            self.swap_contents(value, depth)
        elif depth and _may_hold_state(value):
            self.swap_contents(vars(value), depth - 1)
        return value


def _may_hold_state(value: object) -> bool:
    """Return True for an object such as a KV cache, and False for a logger, queue or optimizer."""
    if callable(value) or isinstance(value, torch.Tensor):
        return False
    package = type(value).__module__.partition(".")[0]
    is_library_object = package == "torch" or package in sys.stdlib_module_names
    has_attributes = type(getattr(value, "__dict__", None)) is dict
    return has_attributes and (not is_library_object or isinstance(value, SimpleNamespace))


def _copy_state_tensor(tensor: torch.Tensor, dtype: torch.dtype | None) -> torch.Tensor:
    data = _copy_tensor(tensor, dtype)
    if not isinstance(tensor, nn.Parameter):
        return data
    parameter = nn.Parameter(data, tensor.requires_grad)
    vars(parameter).update(vars(tensor))
    return parameter


def _set_contents(container: Any, contents: Any) -> None:
    """Refill a container only if it would change, since another thread may be reading it."""
    is_same = map(operator.is_, _keys_and_values(container), _keys_and_values(contents))
    if len(container) != len(contents) or not all(is_same):
        container.clear()
        (container.update if isinstance(container, dict | set) else container.extend)(contents)


def _keys_and_values(container: Any) -> Iterable[Any]:
    return itertools.chain(container, container.values() if isinstance(container, dict) else ())
