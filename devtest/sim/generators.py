"""The random number generators of the simulated devices. They give the CPU's numbers."""

import contextlib
import weakref
from collections.abc import Iterator
from typing import Any, Self

import torch
from torch import _C

from devtest._base.simulation import MAX_GPUS
from devtest.sim import dispatch, native, streams
from devtest.sim.dispatch import simulator

_PHILOX_STATE_BYTES = 16

# A kernel gets a new Python object for its generator, so generators are looked up by address.
_by_address = weakref.WeakValueDictionary[int, "DeviceGenerator"]()
default_generators: list["DeviceGenerator"] = []


class DeviceGenerator(_C.Generator):
    """A generator that the CPU's operators refuse. It draws from ``host``, a CPU generator."""

    host: _C.Generator
    _index: int

    def __new__(cls, index: int) -> Self:
        generator = super().__new__(cls)
        generator._index, generator.host = index, _C.Generator()
        native.relabel_generator(generator, streams.device_type_number(), index)
        _by_address[generator._cdata] = generator  # type: ignore[attr-defined]
        return generator

    def __reduce__(self) -> tuple[Any, ...]:
        return _generator_with_state, (self._index, self.get_state())

    @property
    def device(self) -> torch.device:  # type: ignore[override]
        return dispatch.device_at(self._index)

    def manual_seed(self, seed: int) -> Self:
        self.host.manual_seed(seed)
        return self

    def seed(self) -> int:
        return self.host.seed()

    def initial_seed(self) -> int:
        return self.host.initial_seed()

    def get_state(self) -> torch.Tensor:
        return self.host.get_state()

    def set_state(self, state: torch.Tensor) -> Self:
        # A checkpoint from a real GPU has a seed and an offset.
        if state.is_cpu and state.dtype is torch.uint8 and state.numel() == _PHILOX_STATE_BYTES:
            return self.manual_seed(hash(tuple(state.tolist())))
        self.host.set_state(state)
        return self

    def clone_state(self) -> _C.Generator:
        return _generator_with_state(self._index, self.get_state())

    def graphsafe_get_state(self) -> _C.Generator:
        return DeviceGenerator(self._index).graphsafe_set_state(self)

    def graphsafe_set_state(self, other: Any) -> Self:
        self.host = other.host
        return self


def _generator_with_state(index: int, state: torch.Tensor) -> _C.Generator:
    return DeviceGenerator(index).set_state(state)


def create_defaults() -> None:
    """Make each device's default generator. A ``torch.manual_seed`` may have come before."""
    seed = torch.initial_seed()
    default_generators[:] = (DeviceGenerator(i).manual_seed(seed) for i in range(MAX_GPUS))


def host_generator(given: Any, index: int) -> _C.Generator:
    """Return the CPU generator to draw from, for the one that a kernel was given or for None."""
    if given is None:
        return default_generators[index].host
    if (found := _by_address.get(given._cdata)) is None:
        raise RuntimeError(
            f"Expected a '{simulator.name}' device type for generator but found "
            f"'{given.device.type}'"
        )
    return found.host


@contextlib.contextmanager
def as_cpu_default(generator: _C.Generator) -> Iterator[None]:
    """Make kernels that take no generator draw from this one, leaving the CPU's unchanged."""
    host = torch.default_generator
    saved = host.get_state()
    host.set_state(generator.get_state())
    try:
        yield
    finally:
        generator.set_state(host.get_state())
        host.set_state(saved)
