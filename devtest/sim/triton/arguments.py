"""Converting a launch's arguments to the values that its kernel sees."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton.language.semantic import TritonSemantic
from triton.runtime.jit import TensorWrapper

from devtest.sim.triton.builder import Value, builder, constant
from devtest.sim.triton.call_cache import KernelTensor, like, unwrap, wrap
from devtest.sim.triton.pointers import RegionTable


class ArgumentConverter:
    """Converts arguments, and adds a region for each tensor.

    Args:
        regions: The launch's regions.
        place: Gets an argument's position, name and tensor. Returns the tensor whose memory to use.
    """

    def __init__(
        self, regions: RegionTable, place: Callable[[int, str, torch.Tensor], torch.Tensor]
    ) -> None:
        self._regions, self._place, self._position = regions, place, 0

    def convert_all(self, values: dict[str, Any], specialization: list[Any]) -> dict[str, Any]:
        """Convert each value to the type that Triton has chosen for it."""
        converted = {}
        for position, (name, value) in enumerate(values.items()):
            self._position = position
            converted[name] = self._convert(name, value, specialization[position][0])
        return converted

    def _convert(self, name: str, value: Any, type_name: Any) -> Any:
        if type_name == "constexpr" or value is None:
            return unwrap(value)
        if isinstance(type_name, tuple):
            pairs = enumerate(zip(value, type_name, strict=True))
            items = [self._convert(f"{name}[{n}]", item, kind) for n, (item, kind) in pairs]
            return value._make(items) if hasattr(value, "_make") else tuple(items)
        if type_name.startswith("tensordesc"):
            return self._descriptor(name, value, type_name.partition("<")[2].partition("[")[0])
        template = _template(type_name)
        dtype = template.dtype
        if not dtype.is_ptr():
            # An annotation may give an integer a type that is too narrow for it.
            number = Value(np.array([value]), tl.int64 if isinstance(value, int) else tl.float64)
            return like(template, builder.cast_impl(number, dtype))
        return like(template, constant(self._pointer(name, value), dtype))

    def _pointer(self, name: str, value: Any) -> int:
        if isinstance(value, TensorWrapper):
            value = value.base
        if isinstance(value, torch.Tensor):
            return self._regions.add(name, self._place(self._position, name, value)).origin
        address = value if isinstance(value, int) else value.data_ptr()
        # Triton takes any object with a `data_ptr`. A library's wrapper usually holds its tensor.
        for held in getattr(value, "__dict__", {}).values():
            if isinstance(held, torch.Tensor):
                storage = held.untyped_storage()
                if 0 <= (offset := address - storage.data_ptr()) < storage.nbytes():
                    tensor = self._place(self._position, name, held)
                    region = self._regions.add(name, tensor, is_whole_storage=True)
                    region.origin = region.base + offset
                    return region.origin
        return int(self._regions.with_tags(np.array([address]))[0])

    def _descriptor(self, name: str, descriptor: Any, element: str) -> Any:
        base = self._convert(name, descriptor.base, f"*{element}")
        layout = descriptor.shape, descriptor.strides, wrap(descriptor.block_shape)
        return TritonSemantic(builder).make_tensor_descriptor(base, *layout, descriptor.padding)


@functools.cache
def _template(type_name: str) -> KernelTensor:
    return KernelTensor(None, tl.str_to_ty(type_name, None))
