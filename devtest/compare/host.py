"""Reading tensors as NumPy arrays, without copying or changing them."""

from typing import Any

import numpy as np
import torch
from torch.utils.dlpack import to_dlpack

Array = np.ndarray[Any, Any]
Dense = torch.Tensor | Array

# NumPy computes on these quickly. Any other dtype is widened, a block at a time.
_NATIVE = frozenset(
    (torch.bool, torch.float32, torch.float64, torch.complex64, torch.complex128)
    + (torch.int8, torch.int16, torch.int32, torch.int64)
    + (torch.uint8, torch.uint16, torch.uint32, torch.uint64)
)
_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}
_FLOAT16 = np.dtype(np.float16)


class _Exported:
    """What ``np.from_dlpack`` needs, at a third of the cost of ``Tensor.__dlpack__``."""

    __slots__ = ("tensor",)

    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor = tensor

    def __dlpack__(self, **options: object) -> Any:
        return to_dlpack(self.tensor)


def has_memory(tensor: torch.Tensor) -> bool:
    """Say whether a tensor's values are really at its address, which a wrapper's are not."""
    try:
        return tensor.data_ptr() > tensor.storage_offset() * tensor.element_size()
    except RuntimeError:
        return False


def view(values: Dense) -> Dense:
    """Return an array over the same memory if NumPy can compute on that, or else ``values``."""
    if isinstance(values, np.ndarray) or values.dtype not in _NATIVE or not values.is_cpu:
        return values
    if values.is_conj() or values.is_neg():
        return values
    # Tensor.numpy() would leave the storage impossible to resize.
    return np.from_dlpack(_Exported(values))  # type: ignore[arg-type]


def bits(values: Dense) -> Array | None:
    """Return the bit patterns of floats narrower than 32 bits, which are slow to compare."""
    if isinstance(values, np.ndarray):
        return values.view(np.int16) if values.dtype == _FLOAT16 else None
    narrow = values.dtype.is_floating_point and values.dtype.itemsize < 4
    if narrow and values.is_cpu and not values.is_neg():
        return np.asarray(view(values.view(_BITS[values.dtype.itemsize])))
    return None


def read(block: Dense) -> Array:
    """Return a block's values as a contiguous array, widened to at least 32 bits if floating."""
    if isinstance(block, np.ndarray):
        if not block.dtype.isnative:
            block = block.astype(block.dtype.newbyteorder("="))
        if block.dtype != _FLOAT16:
            return block if block.flags.c_contiguous else _gathered(block)
        block = torch.from_numpy(block.copy())  # NumPy's own conversion is 20 times slower.
    if block.is_quantized:
        block = block.dequantize()
    block = block.cpu()
    if block.dtype not in _NATIVE:
        block = block.to(torch.complex64 if block.dtype.is_complex else torch.float32)
    return read(view(block.resolve_conj().resolve_neg()))


def _gathered(block: Array) -> Array:
    # The rows of a transposed tile are far apart and evict each other, unless packed first.
    packed = block.copy(order="K")
    return packed if packed.flags.c_contiguous else packed.copy(order="C")
