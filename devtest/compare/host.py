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
_FLOAT16 = np.dtype(np.float16)

# Unlike data_ptr, which is all that older releases have, this leaves a copy-on-write tensor shared.
address_of = getattr(torch.Tensor, "const_data_ptr", torch.Tensor.data_ptr)


class _Exported:
    """What ``np.from_dlpack`` needs, at a third of the cost of ``Tensor.__dlpack__``.

    ``Tensor.numpy`` is no alternative: it leaves the caller's storage impossible to resize.
    """

    __slots__ = ("tensor",)

    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor = tensor

    def __dlpack__(self, **options: object) -> Any:
        return to_dlpack(self.tensor)


def has_memory(tensor: torch.Tensor) -> bool:
    """Say whether a tensor's values are really at its address, which a wrapper's are not."""
    try:
        return bool(address_of(tensor))
    except RuntimeError:
        return False


def view(values: Dense) -> Dense:
    """Return an array over the same memory if NumPy can compute on that, or else ``values``."""
    if isinstance(values, np.ndarray) or values.dtype not in _NATIVE or not values.is_cpu:
        return values
    return values if values.is_conj() or values.is_neg() else np.from_dlpack(_Exported(values))


def read(block: Dense) -> Array:
    """Return a block's values as a contiguous array, widened to at least 32 bits if floating."""
    if isinstance(block, np.ndarray):
        if not block.dtype.isnative:
            block = block.astype(block.dtype.newbyteorder("="))
        if block.dtype is not _FLOAT16:
            return np.ascontiguousarray(block)
        block = torch.from_numpy(block.copy())  # NumPy's own conversion is 20 times slower.
    if not block.is_cpu:
        block = block.cpu()
    if block.dtype not in _NATIVE:
        if block.is_quantized:
            block = block.dequantize()
        elif block.requires_grad:
            block = block.detach()
        wide = block.to(torch.complex64) if block.dtype.is_complex else block.float()
        return wide.contiguous().numpy()
    if block.is_conj() or block.is_neg():
        block = block.resolve_conj().resolve_neg()
    return np.ascontiguousarray(np.from_dlpack(_Exported(block)))


def bit_patterns(block: Dense) -> Dense | None:
    """View floats of one or two bytes as integers, which are much quicker to compare."""
    if isinstance(block, np.ndarray):
        return block.view(np.int16) if block.dtype is _FLOAT16 else None
    if block.dtype in _NATIVE or not block.dtype.is_floating_point or block.is_neg():
        return None
    return block.view(torch.int16 if block.itemsize == 2 else torch.uint8)
