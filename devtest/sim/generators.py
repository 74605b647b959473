"""The random number generators of the simulated devices. Kernels draw from a CPU generator.

On CUDA, the state is a seed and an offset, which DTensor edits and checkpoints store. So the CPU
generator is seeded from those two for each kernel. On sim, the state is the CPU generator's own.
"""

import contextlib
import ctypes
import dataclasses
import struct
import weakref
from collections.abc import Callable, Iterator
from typing import Any, Self

import torch
from torch import _C
from torch.utils._python_dispatch import _disable_current_modes

from devtest._base.simulation import MAX_GPUS
from devtest.sim import dispatch, native, streams
from devtest.sim.dispatch import HOST, simulator

_SEED_AND_OFFSET = struct.Struct("=QQ")
_OFFSET_PER_KERNEL = 4
_SEED_PER_OFFSET = 0x9E3779B1  # It keeps the kernels of nearby seeds from sharing numbers.

# A kernel gets a new Python object for its generator, so generators are looked up by address.
_by_address = weakref.WeakValueDictionary[int, "DeviceGenerator"]()
default_generators: list["DeviceGenerator"] = []


@dataclasses.dataclass
class _State:
    host: _C.Generator = dataclasses.field(default_factory=_C.Generator)
    seed: int = _C.Generator().initial_seed()
    offset: int = 0


class DeviceGenerator(_C.Generator):
    """A generator that the CPU's operators refuse."""

    _state: _State
    _index: int

    def __new__(cls, index: int) -> Self:
        generator = super().__new__(cls)
        generator._index, generator._state = index, _State()
        native.relabel_generator(generator, streams.device_type_number(), index)
        _by_address[generator._cdata] = generator  # type: ignore[attr-defined]
        return generator

    def run_kernel(self, kernel: Callable[[_C.Generator], Any]) -> Any:
        """Call a kernel with the CPU generator that it must draw from, and return its result."""
        state = self._state
        if not simulator.is_cuda:
            return kernel(state.host)
        host = state.host.manual_seed((state.seed + state.offset * _SEED_PER_OFFSET) % 2**64)
        state.offset += _OFFSET_PER_KERNEL
        before, result = host.get_state(), kernel(host)
        if host.get_state().equal(before):  # It drew nothing, as rrelu outside training.
            state.offset -= _OFFSET_PER_KERNEL
        return result

    def __reduce__(self) -> tuple[Any, ...]:
        return _generator_with_state, (self._index, self.get_state())

    @property
    def device(self) -> torch.device:  # type: ignore[override]
        return dispatch.device_at(self._index)

    def manual_seed(self, seed: int) -> Self:
        state = self._state
        state.seed, state.offset = state.host.manual_seed(seed).initial_seed(), 0
        return self

    def seed(self) -> int:
        return self.manual_seed(self._state.host.seed()).initial_seed()

    def initial_seed(self) -> int:
        return self._state.seed

    def get_offset(self) -> int:
        return self._state.offset

    def set_offset(self, offset: int) -> Self:
        if offset % _OFFSET_PER_KERNEL:
            raise RuntimeError("offset must be a multiple of 4")
        self._state.offset = offset
        return self

    def get_state(self) -> torch.Tensor:
        if not simulator.is_cuda:
            return self._state.host.get_state()
        data = _SEED_AND_OFFSET.pack(self._state.seed, self._state.offset)
        with _disable_current_modes():  # torch.compile saves the state under a fake mode.
            return torch.tensor(list(data), dtype=torch.uint8, device=HOST)

    def set_state(self, state: torch.Tensor) -> Self:
        if not (state.is_cpu and state.dtype is torch.uint8):
            raise TypeError("RNG state must be a torch.ByteTensor")
        if state.numel() == _SEED_AND_OFFSET.size:
            data = ctypes.string_at(state.contiguous().data_ptr(), state.numel())
            seed, offset = _SEED_AND_OFFSET.unpack(data)
            return self.manual_seed(seed).set_offset(offset)
        if simulator.is_cuda:
            raise RuntimeError("RNG state is wrong size")
        self._state.seed = self._state.host.set_state(state).initial_seed()
        return self

    def clone_state(self) -> _C.Generator:
        return _generator_with_state(self._index, self.get_state())

    def graphsafe_get_state(self) -> _C.Generator:
        return DeviceGenerator(self._index).graphsafe_set_state(self)

    def graphsafe_set_state(self, other: Any) -> Self:
        self._state = other._state
        return self


def _generator_with_state(index: int, state: torch.Tensor) -> _C.Generator:
    return DeviceGenerator(index).set_state(state)


def create_defaults() -> None:
    """Make each device's default generator. A ``torch.manual_seed`` may have come before."""
    seed = torch.initial_seed()
    default_generators[:] = (DeviceGenerator(i).manual_seed(seed) for i in range(MAX_GPUS))


def find_generator(given: Any, index: int) -> DeviceGenerator:
    """Return the generator that a kernel was given, or the device's default one for None."""
    if given is None:
        return default_generators[index]
    if (found := _by_address.get(given._cdata)) is None:
        raise RuntimeError(
            f"Expected a '{simulator.name}' device type for generator but found "
            f"'{given.device.type}'"
        )
    return found


@contextlib.contextmanager
def as_cpu_default(generator: _C.Generator) -> Iterator[None]:
    """Make kernels that take no generator draw from this one, leaving the CPU's unchanged.

    Other threads would see the swap, so the common operators have kernels that avoid it.
    """
    host = torch.default_generator
    saved = host.get_state()
    host.set_state(generator.get_state())
    try:
        yield
    finally:
        generator.set_state(host.get_state())
        host.set_state(saved)
