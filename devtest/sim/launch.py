"""The one kernel behind nearly every operator: check devices, run on the CPU, label the results."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

from devtest.sim import aliases, asserts, generators
from devtest.sim.asserts import fault
from devtest.sim.dispatch import unobserved
from devtest.sim.indices import NAME, current, index_of
from devtest.sim.memory import HOST
from devtest.sim.schemas import Parameter, schema_of

Function = Callable[..., Any]


def kernel_for(op: OpOverload, on_host: Function | None = None) -> Function:
    """Return a kernel that runs ``op``, or ``on_host`` in its place, on CPU aliases."""
    return unobserved(lambda *args, **kwargs: Launch(op, on_host or op).run(args, kwargs))


class Launch:
    """One call of an operator."""

    __slots__ = ("_aliases", "_device", "_function", "_op", "_originals", "_schema", "_written")

    def __init__(self, op: OpOverload, function: Function) -> None:
        self._op, self._function, self._schema = op, function, schema_of(op)
        self._device: torch.device | None = None
        self._aliases: dict[int, Tensor] = {}
        self._originals: dict[int, Tensor] = {}
        self._written: list[Tensor] = []

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if fault.reported or self._schema.waits:
            fault.synchronize()
        parameters = self._schema.parameters
        positional = list(map(self._lower, args, parameters.values()))
        named = {name: self._lower(value, parameters[name]) for name, value in kwargs.items()}
        try:
            result = self._execute(positional, named)
        finally:
            for tensor in self._written:
                aliases.write_back(tensor, self._aliases[id(tensor)])
        return self._lift(result)

    @property
    def _index(self) -> int:
        return current.index if self._device is None else self._device.index

    def _lower(self, value: Any, parameter: Parameter) -> Any:
        """Return what the CPU's kernel gets in place of an argument."""
        if isinstance(value, Tensor):
            return self._alias(value, parameter)
        if isinstance(value, list):
            return [self._lower(item, parameter) for item in value]
        if isinstance(value, torch.device):
            self._device = torch.device(NAME, index_of(value))
            return HOST
        if parameter.is_tensor and value is not None and self._function is self._op:
            self._function = self._op.overloadpacket  # torch has unwrapped a scalar.
        return value

    def _alias(self, tensor: Tensor, parameter: Parameter) -> Tensor:
        if tensor.is_cpu and (
            parameter.may_be_on_host or not (tensor.ndim or parameter.is_written)
        ):
            return tensor
        if self._device is None:
            self._device = tensor.device
        elif tensor.device != self._device:
            raise RuntimeError(
                "Expected all tensors to be on the same device, but found at least two devices, "
                f"{self._device} and {tensor.device}! (when checking argument {parameter.name} of "
                f"{self._op})"
            )
        if tensor.is_cpu:  # It came first, so the sim tensor that is still to come will raise.
            return tensor
        # A tensor that is passed twice has one alias, since kernels test for identity.
        alias = self._aliases.get(id(tensor))
        if alias is None:
            alias = self._aliases[id(tensor)] = aliases.on_host(tensor)
            self._originals[id(alias)] = tensor
        if parameter.is_written:
            self._written.append(tensor)
        return alias

    def _execute(self, args: list[Any], kwargs: dict[str, Any]) -> Any:
        if fault.description is not None:
            # No result can be read any more, and not every kernel checks the indices it is given.
            try:
                return self._call_harmlessly(args, kwargs)
            except Exception:
                fault.synchronize()
        try:
            return self._call(args, kwargs)
        except (IndexError, RuntimeError) as error:
            if not (self._schema.has_checks and fault.is_armed):
                raise
            refusal = error
        try:
            result = self._call_harmlessly(args, kwargs)
        except (IndexError, RuntimeError):
            raise refusal from None
        fault.trigger(self._op, refusal)
        return result

    def _call_harmlessly(self, args: list[Any], kwargs: dict[str, Any]) -> Any:
        harmless = [
            asserts.harmless(self._schema.name, value) if parameter.is_checked else value
            for value, parameter in zip(args, self._schema.parameters.values(), strict=False)
        ]
        return self._call(harmless, kwargs)

    def _call(self, args: list[Any], kwargs: dict[str, Any]) -> Any:
        if self._schema.is_random:
            return generators.draw(self._function, self._schema, self._index, args, kwargs)
        return self._function(*args, **kwargs)

    def _lift(self, result: Any) -> Any:
        """Return what the caller gets in place of the CPU's result."""
        if isinstance(result, Tensor):
            original = self._originals.get(id(result))
            return aliases.on_device(result, self._index) if original is None else original
        if isinstance(result, tuple | list):
            return type(result)(map(self._lift, result))
        return result
