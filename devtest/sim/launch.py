"""The kernel of nearly every operator: it checks devices, and calls the CPU's kernel.

A random kernel gets the device's own generator. A failed device-side assert is silent, as on a GPU,
until the host next waits for the device. After that, every operator raises.
"""

import contextlib
import functools
import os
import sys
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Self

import torch
from torch import _C, Tensor
from torch._ops import OpOverload

from devtest.sim import memory
from devtest.sim.dispatch import COUNT, NAME, current, hidden_from_modes, index_of
from devtest.sim.memory import HOST

Function = Callable[..., Any]

_LIBRARY_FOLDERS = (os.path.dirname(torch.__file__) + os.sep, os.path.dirname(__file__) + os.sep)
# The arguments whose values a GPU checks inside the kernel. _INDEX_NAMES applies to every operator,
# and _CHECKED_VALUES to the operators that it names.
_INDEX_NAMES = ("index", "indices", "target")
_CHECKED_VALUES = {
    "_assert_async": ("self",),
    "binary_cross_entropy": ("self", "target"),
    "multinomial": ("self",),
}
# CUDA's kernels move these inputs to the device themselves.
_MAY_BE_ON_CPU = {
    "index": ("indices",),
    "_index_put_impl_": ("indices",),
    "bernoulli_": ("p",),
    "_ctc_loss": ("input_lengths", "target_lengths"),
    "_ctc_loss_backward": ("input_lengths", "target_lengths"),
}
_SYNCHRONIZING_TAGS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class ArgumentTraits(NamedTuple):
    """How a kernel treats one parameter of its operator."""

    name: str
    is_tensor: bool
    is_written: bool
    may_be_on_cpu: bool
    is_checked: bool
    """Whether a GPU checks its values inside the kernel."""


class OpTraits(NamedTuple):
    """What a kernel needs to know about its operator."""

    name: str
    parameters: dict[str, ArgumentTraits]
    synchronizes: bool
    """Whether the host needs a value from the device before the operator can return."""
    is_random: bool


@functools.cache
def traits_of(op: OpOverload) -> OpTraits:
    """Read an operator's traits from its schema and tags."""
    name, parameters = op.overloadpacket.__name__, {}
    checked = _INDEX_NAMES + _CHECKED_VALUES.get(name, ())
    for argument in op._schema.arguments:
        is_written = bool(argument.alias_info and argument.alias_info.is_write)
        parameters[argument.name] = ArgumentTraits(
            argument.name,
            is_tensor=str(argument.type) in ("Tensor", "Optional[Tensor]"),
            is_written=is_written,
            may_be_on_cpu=argument.name in _MAY_BE_ON_CPU.get(name, ()),
            is_checked=not is_written and argument.name in checked,
        )
    return OpTraits(
        name,
        parameters,
        # `index` has such a tag only because it also accepts masks.
        synchronizes=name != "index" and not _SYNCHRONIZING_TAGS.isdisjoint(op.tags),
        is_random=torch.Tag.nondeterministic_seeded in op.tags,
    )


def kernel_for(op: OpOverload, on_host: Function | None = None) -> Function:
    """Return a kernel that runs ``op``, or ``on_host`` in its place, on CPU aliases."""
    return hidden_from_modes(
        lambda *args, **kwargs: KernelCall(op, on_host or op).run(args, kwargs)
    )


class KernelCall:
    """One call of an operator."""

    def __init__(self, op: OpOverload, function: Function) -> None:
        self._op, self._function, self._traits = op, function, traits_of(op)
        self._device: torch.device | None = None
        self._aliases: dict[int, Tensor] = {}
        self._originals: dict[int, Tensor] = {}
        self._written: list[Tensor] = []

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if device_assert.reported or self._traits.synchronizes:
            device_assert.synchronize()
        parameters = self._traits.parameters
        positional = list(map(self._to_host, args, parameters.values()))
        named = {name: self._to_host(value, parameters[name]) for name, value in kwargs.items()}
        try:
            result = self._execute(positional, named)
        finally:
            for tensor in self._written:
                memory.write_back(tensor, self._aliases[id(tensor)])
        return self._to_device(result)

    @property
    def _index(self) -> int:
        return current.index if self._device is None else self._device.index

    def _to_host(self, value: Any, parameter: ArgumentTraits) -> Any:
        """Return what the CPU's kernel gets in place of an argument."""
        if isinstance(value, Tensor):
            self._check_same_device(value, parameter)
            return value if value.is_cpu else self._alias(value, parameter)
        if isinstance(value, list):
            return [self._to_host(item, parameter) for item in value]
        if isinstance(value, torch.device):
            self._device = torch.device(NAME, index_of(value))
            return HOST
        if parameter.is_tensor and value is not None and self._function is self._op:
            # torch passed a Python number for a Tensor parameter, which needs another overload.
            self._function = self._op.overloadpacket
        return value

    def _check_same_device(self, tensor: Tensor, parameter: ArgumentTraits) -> None:
        """Raise if a tensor is on another device than the earlier ones. CPU scalars are allowed."""
        if tensor.is_cpu and (parameter.may_be_on_cpu or not (tensor.ndim or parameter.is_written)):
            return
        if self._device is None:
            self._device = tensor.device
        elif tensor.device != self._device:
            raise RuntimeError(
                "Expected all tensors to be on the same device, but found at least two devices, "
                f"{self._device} and {tensor.device}! (when checking argument {parameter.name} of "
                f"{self._op})"
            )

    def _alias(self, tensor: Tensor, parameter: ArgumentTraits) -> Tensor:
        """Return a CPU tensor that shares the memory of a sim tensor."""
        # A tensor that is passed twice has one alias, since kernels test for identity.
        alias = self._aliases.get(id(tensor))
        if alias is None:
            alias = self._aliases[id(tensor)] = memory.on_host(tensor)
            self._originals[id(alias)] = tensor
        if parameter.is_written:
            self._written.append(tensor)
        return alias

    def _execute(self, args: list[Any], kwargs: dict[str, Any]) -> Any:
        if device_assert.description is not None:
            # Results can no longer be read, and an unchecked bad index could crash the process.
            try:
                return self._call_with_valid_values(args, kwargs)
            except Exception:
                device_assert.synchronize()
        try:
            return self._call(args, kwargs)
        except (IndexError, RuntimeError) as error:
            has_checks = any(each.is_checked for each in self._traits.parameters.values())
            if not (has_checks and device_assert.defers_errors):
                raise
            first_error = error
        try:
            result = self._call_with_valid_values(args, kwargs)
        except (IndexError, RuntimeError):
            raise first_error from None
        device_assert.record(self._op, first_error)
        return result

    def _call_with_valid_values(self, args: list[Any], kwargs: dict[str, Any]) -> Any:
        valid = [
            _with_valid_values(self._traits.name, value) if parameter.is_checked else value
            for value, parameter in zip(args, self._traits.parameters.values(), strict=False)
        ]
        return self._call(valid, kwargs)

    def _call(self, args: list[Any], kwargs: dict[str, Any]) -> Any:
        parameters = self._traits.parameters
        if "generator" in parameters:
            given = dict(zip(parameters, args, strict=False), **kwargs).get("generator")
            if given is None:
                kwargs = {**kwargs, "generator": default_generators[self._index]}
            elif given._cdata not in _generators_by_address:
                raise RuntimeError(
                    f"Expected a 'sim' device type for generator but found '{given.device.type}'"
                )
        elif self._traits.is_random:
            with _as_cpu_default(default_generators[self._index]):
                return self._function(*args, **kwargs)
        return self._function(*args, **kwargs)

    def _to_device(self, result: Any) -> Any:
        """Return what the caller gets in place of the CPU's result."""
        if isinstance(result, Tensor):
            original = self._originals.get(id(result))
            return memory.on_device(result, self._index) if original is None else original
        if isinstance(result, tuple | list):
            return type(result)(map(self._to_device, result))
        return result


# Random numbers

# A kernel gets a new Python object for its generator, so generators are looked up by address.
_generators_by_address = weakref.WeakValueDictionary[int, "SimGenerator"]()


class SimGenerator(_C.Generator):
    """A CPU generator that reports sim as its device."""

    _index: int

    def __new__(cls, index: int) -> Self:
        generator = super().__new__(cls)
        generator._index = index
        _generators_by_address[generator._cdata] = generator  # type: ignore[attr-defined]
        return generator

    @property
    def device(self) -> torch.device:  # type: ignore[override]
        return torch.device(NAME, self._index)

    def clone_state(self) -> _C.Generator:
        return _generator_with_state(self._index, self.get_state())

    def __reduce__(self) -> tuple[Any, ...]:
        return _generator_with_state, (self._index, self.get_state())


def _generator_with_state(index: int, state: torch.Tensor) -> _C.Generator:
    return SimGenerator(index).set_state(state)


default_generators = tuple(map(SimGenerator, range(COUNT)))


@contextlib.contextmanager
def _as_cpu_default(generator: SimGenerator) -> Iterator[None]:
    """Make kernels that take no generator draw from this one, leaving the CPU's unchanged."""
    host = torch.default_generator
    saved = host.get_state()
    host.set_state(generator.get_state())
    try:
        yield
    finally:
        generator.set_state(host.get_state())
        host.set_state(saved)


# Device-side asserts


class DeviceAssertState:
    """The first device-side assert that failed in this process. It is never cleared."""

    description: str | None = None
    reported = False
    defers_errors = True

    @contextlib.contextmanager
    def raising_at_once(self) -> Iterator[None]:
        """Let kernels raise the CPU's errors at once, and not defer them as asserts."""
        previous, self.defers_errors = self.defers_errors, False
        try:
            yield
        finally:
            self.defers_errors = previous

    def record(self, op: object, error: Exception) -> None:
        if self.description is None:
            self.description = f"{op}, called at {_call_site()}: {error}"

    def synchronize(self) -> None:
        if self.description is not None:
            self.reported = True
            raise torch.AcceleratorError(
                f"sim error: device-side assert triggered\nIt came from {self.description}"
            ) from None


device_assert = DeviceAssertState()


def _with_valid_values(op_name: str, value: Any) -> Any:
    """Return a replacement for a checked input, with values that pass every assert.

    If the call succeeds with these, its error depended on the data, and a GPU would assert. Any
    other error is about shapes or dtypes, and a GPU's host code would raise it at once.
    """
    if isinstance(value, list):
        return [_with_valid_values(op_name, item) for item in value]
    if not isinstance(value, torch.Tensor):
        return value
    if op_name in _CHECKED_VALUES:
        return torch.ones_like(value)
    return torch.zeros_like(value) if value.dtype in (torch.int32, torch.int64) else value


def _call_site() -> str:
    frame = sys._getframe()
    while frame.f_back and frame.f_code.co_filename.startswith(_LIBRARY_FOLDERS):
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"
