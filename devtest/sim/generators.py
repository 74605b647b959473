"""Random numbers: a CPU generator for each device, and ``torch.Generator("sim")``."""

import weakref
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import _C

from devtest.sim.dispatch import uncompiled
from devtest.sim.indices import COUNT, NAME, index_of
from devtest.sim.schemas import Schema

# A kernel gets a new Python object for its generator, so they are known by their addresses.
_on_sim: weakref.WeakValueDictionary[int, "SimGenerator"] = weakref.WeakValueDictionary()


class SimGenerator(_C.Generator):
    """A CPU generator that says it is on sim."""

    _index: int

    def __new__(cls, index: int) -> Self:
        generator = super().__new__(cls)
        generator._index = index
        _on_sim[generator._cdata] = generator  # type: ignore[attr-defined]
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


class _StandsForGenerator(type(_C.Generator)):  # type: ignore[misc]
    def __instancecheck__(cls, instance: object) -> bool:
        return cls.__subclasscheck__(type(instance))

    def __subclasscheck__(cls, subclass: type) -> bool:
        return type.__subclasscheck__(_C.Generator if cls is Generator else cls, subclass)


class Generator(_C.Generator, metaclass=_StandsForGenerator):
    """``torch.Generator``, whose own constructor cannot be taught a device from Python."""

    __module__ = "torch"

    @uncompiled
    def __new__(cls, device: Any = "cpu") -> Any:
        if torch.device(device).type == NAME:
            return SimGenerator(index_of(device))
        return _C.Generator.__new__(_C.Generator if cls is Generator else cls, device)  # type: ignore[call-arg]


def draw(
    function: Callable[..., Any], schema: Schema, index: int, args: list[Any], named: dict[str, Any]
) -> Any:
    """Call a random CPU kernel so that it uses the device's stream, and leaves the CPU's alone."""
    if "generator" not in schema.parameters:
        return _with_default_swapped(defaults[index], lambda: function(*args, **named))
    given = dict(zip(schema.parameters, args, strict=False), **named).get("generator")
    if given is None:
        return function(*args, **{**named, "generator": defaults[index]})
    if given._cdata not in _on_sim:
        raise RuntimeError(
            f"Expected a 'sim' device type for generator but found '{given.device.type}'"
        )
    return function(*args, **named)


def _with_default_swapped(generator: SimGenerator, call: Callable[[], Any]) -> Any:
    host = torch.default_generator
    saved = host.get_state()
    host.set_state(generator.get_state())
    try:
        return call()
    finally:
        generator.set_state(host.get_state())
        host.set_state(saved)


def install() -> None:
    for generator in defaults:  # As if an earlier torch.manual_seed had known of the device.
        generator.manual_seed(torch.initial_seed())
    torch.Generator = Generator  # type: ignore[misc]
