"""Random numbers: a CPU generator for each device, and ``torch.Generator("sim")``."""

import weakref
from typing import Any, Self

import torch
from torch import _C

from devtest.sim.dispatch import COUNT, NAME, index_of, uncompiled

# A kernel gets a new Python object for its generator, so generators are looked up by address.
by_address: weakref.WeakValueDictionary[int, "SimGenerator"] = weakref.WeakValueDictionary()


class SimGenerator(_C.Generator):
    """A CPU generator that reports sim as its device."""

    _index: int

    def __new__(cls, index: int) -> Self:
        generator = super().__new__(cls)
        generator._index = index
        by_address[generator._cdata] = generator  # type: ignore[attr-defined]
        return generator

    @property
    def device(self) -> torch.device:  # type: ignore[override]
        return torch.device(NAME, self._index)

    def clone_state(self) -> "SimGenerator":
        return _restored(self._index, self.get_state())

    def __reduce__(self) -> tuple[Any, ...]:
        return _restored, (self._index, self.get_state())


def _restored(index: int, state: torch.Tensor) -> SimGenerator:
    generator = SimGenerator(index)
    generator.set_state(state)
    return generator


defaults = tuple(map(SimGenerator, range(COUNT)))


class _GeneratorMeta(type(_C.Generator)):  # type: ignore[misc]
    """Makes ``isinstance`` and ``issubclass`` treat the replacement as torch's own class."""

    def __instancecheck__(cls, instance: object) -> bool:
        return cls.__subclasscheck__(type(instance))

    def __subclasscheck__(cls, subclass: type) -> bool:
        return type.__subclasscheck__(_C.Generator if cls is Generator else cls, subclass)


class Generator(_C.Generator, metaclass=_GeneratorMeta):
    """A replacement for ``torch.Generator``, whose constructor rejects a device made in Python."""

    __module__ = "torch"

    @uncompiled
    def __new__(cls, device: Any = "cpu") -> Any:
        if torch.device(device).type == NAME:
            return SimGenerator(index_of(device))
        return _C.Generator.__new__(_C.Generator if cls is Generator else cls, device)  # type: ignore[call-arg]


def install() -> None:
    for generator in defaults:  # Apply any torch.manual_seed from before sim existed.
        generator.manual_seed(torch.initial_seed())
    torch.Generator = Generator  # type: ignore[misc]
