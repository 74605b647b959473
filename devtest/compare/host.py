"""Reading the values of tensors and arrays on the CPU, exactly as they are stored.

``to_host`` turns any tensor into a plain one, and ``read`` turns a plain one into a NumPy array.
Neither changes its input.
"""

import contextlib
import struct
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch.utils.dlpack import to_dlpack

from devtest._compat import torch_tensors
from devtest.compare import fast_path
from devtest.compare.tolerance import EXACT
from devtest.tensors.dtype_sets import DTYPES_BY_NAME, numpy_to_torch_dtype_dict

Array = np.ndarray[Any, Any]
Dense = torch.Tensor | Array

PLAIN_TENSOR_TYPES = frozenset({torch.Tensor, torch.nn.Parameter})

OPAQUE_DTYPES = frozenset(
    DTYPES_BY_NAME[name]
    for name in (
        *["bits8", "bits16", "bits1x8", "bits2x4", "bits4x2", "float4_e2m1fn_x2"],
        *(f"{sign}int{width}" for sign in ("", "u") for width in range(1, 8)),
    )
)
"""The dtypes that hold only bits, which torch cannot convert to numbers."""

_TORCH_DTYPES = {np.dtype(kind): dtype for kind, dtype in numpy_to_torch_dtype_dict.items()}
# NumPy computes on these quickly. Any other dtype is widened, a block at a time.
_NATIVE_DTYPES = frozenset(_TORCH_DTYPES.values()) - {torch.float16}
_FLOAT16 = np.dtype(np.float16)

# const_data_ptr leaves a copy-on-write tensor shared, but older releases have only data_ptr.
address_of = getattr(torch.Tensor, "const_data_ptr", torch.Tensor.data_ptr)


def to_host(tensor: torch.Tensor, verify: bool = True) -> torch.Tensor:
    """Return a tensor's values as a plain, dense tensor on the CPU, which may share its memory.

    A nested tensor is padded with zeros, and a quantized one is dequantized. ``verify`` is as in
    ``plain_copy``.
    """
    tensor = tensor.detach()
    if tensor.is_nested:
        tensor = tensor.to_padded_tensor(0)
    if tensor.is_quantized:
        tensor = tensor.dequantize()
    if tensor.layout is not torch.strided:
        tensor = tensor.to_dense()
    return unwrapped(plain_copy(tensor, verify)).cpu().resolve_conj().resolve_neg()


def overrides_operators(value: object) -> bool:
    """Return whether ``value`` is of a tensor subclass that implements operators itself."""
    if type(value) in PLAIN_TENSOR_TYPES or not isinstance(value, torch.Tensor):
        return False
    return torch_tensors.has_operator_hooks(type(value))


def plain_copy(tensor: torch.Tensor, verify: bool = True) -> torch.Tensor:
    """Copy a subclass that overrides operators into a plain tensor. Return others unchanged.

    With ``verify``, raise ``TypeError`` unless the subclass finds the copy equal to itself.
    """
    if not overrides_operators(tensor):
        return tensor
    copy = torch.zeros(tensor.shape, dtype=tensor.dtype, device=tensor.device)
    with torch.no_grad():
        copy.copy_(tensor)
    if verify and not fast_path.surely_close(tensor, copy, EXACT, True):
        raise TypeError(f"{type(tensor).__name__} cannot be copied to a plain tensor to compare.")
    return copy


def unwrapped(tensor: torch.Tensor) -> torch.Tensor:
    """Return a plain tensor, without torch's wrappers. A subclass must not override operators."""
    if type(tensor) not in PLAIN_TENSOR_TYPES:
        tensor = tensor.as_subclass(torch.Tensor)
    return torch_tensors.without_internal_wrappers(tensor)


def untraced(tensor: torch.Tensor) -> torch.Tensor:
    """Return the real tensor behind a fake or functional one. A meta tensor is returned as it is.

    Raises:
        RuntimeError: If the tensor is fake and its values are unknown. This must not count as a
            mismatch, or ``assertNotEqual`` would pass.
    """
    if type(tensor) in PLAIN_TENSOR_TYPES:
        return tensor
    tensor = torch_tensors.without_functional_subclass(tensor)
    if tensor.is_meta or not torch_tensors.is_fake(tensor):
        return tensor
    if (known := torch_tensors.known_values(tensor)) is not None:
        return known
    if tensor.numel() == 0:
        return torch.empty([int(size) for size in tensor.shape], dtype=tensor.dtype, device="cpu")
    raise RuntimeError(
        "A fake tensor has no values to compare. FakeTensorMode, torch.export and other tracers "
        "make such tensors.\nCompare the results of a real run, or only the shapes and dtypes."
    )


def lacks_data(tensor: torch.Tensor) -> bool:
    """Return whether a tensor is meta or fake."""
    return tensor.is_meta or torch_tensors.is_fake(tensor)


def is_dtensor(tensor: torch.Tensor) -> bool:
    """Return whether a tensor is a ``DTensor``, without importing that slow module."""
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def has_memory(tensor: torch.Tensor) -> bool:
    """Return whether a tensor has a data pointer. Wrappers and freed tensors do not."""
    try:
        return bool(address_of(tensor))
    except RuntimeError:
        return False


def is_readable(values: Any) -> bool:
    """Return whether ``values`` is an array or a plain tensor of numbers in the CPU's memory."""
    if type(values) is np.ndarray:
        return True
    return (
        type(values) in PLAIN_TENSOR_TYPES
        and values.is_cpu
        and not (values.is_quantized or values.is_nested)
        and values.dtype not in OPAQUE_DTYPES
        and has_memory(values)
    )


def torch_dtype(values: Any) -> torch.dtype | None:
    """Return the torch dtype of a tensor or an array, or None if torch has no such dtype."""
    dtype = values.dtype
    if type(dtype) is torch.dtype:
        return dtype
    return _TORCH_DTYPES.get(dtype) or _TORCH_DTYPES.get(dtype.newbyteorder("="))


def as_tensor(values: Dense) -> torch.Tensor:
    """Copy an array into a tensor. Return a tensor unchanged."""
    if isinstance(values, torch.Tensor):
        return values
    return torch.from_numpy(np.array(values, dtype=values.dtype.newbyteorder("=")))


class _DLPackExport:
    """An argument for ``np.from_dlpack`` that costs a third of ``Tensor.__dlpack__``.

    ``Tensor.numpy`` is not used because it makes the tensor's storage impossible to resize.
    """

    __slots__ = ("tensor",)

    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor = tensor

    def __dlpack__(self, **options: object) -> Any:
        return to_dlpack(self.tensor)


def view(values: Dense) -> Dense:
    """Return an array over the same memory if NumPy can compute on that, or else ``values``."""
    if isinstance(values, np.ndarray) or values.dtype not in _NATIVE_DTYPES or not values.is_cpu:
        return values
    return values if values.is_conj() or values.is_neg() else np.from_dlpack(_DLPackExport(values))


def read(block: Dense) -> Array:
    """Return a block's values as a contiguous array, with floats widened to at least 32 bits."""
    if isinstance(block, np.ndarray):
        if not block.dtype.isnative:
            block = block.astype(block.dtype.newbyteorder("="))
        if block.dtype is not _FLOAT16:
            return np.ascontiguousarray(block)
        block = torch.from_numpy(block.copy())  # NumPy's own conversion is 20 times slower.
    if not block.is_cpu:
        block = block.cpu()
    if block.dtype not in _NATIVE_DTYPES:
        if block.is_quantized:
            block = block.dequantize()
        elif block.requires_grad:
            block = block.detach()
        wide = block.to(torch.complex64) if block.dtype.is_complex else block.float()
        return wide.contiguous().numpy()
    if block.is_conj() or block.is_neg():
        block = block.resolve_conj().resolve_neg()
    return np.ascontiguousarray(np.from_dlpack(_DLPackExport(block)))


def are_narrow_floats(x: Any, y: Any) -> bool:
    """Return whether two blocks have the same 8- or 16-bit float dtype, and no negative bit set."""
    dtype = x.dtype
    if dtype is not y.dtype or dtype.itemsize > 2:
        return False
    if isinstance(x, np.ndarray):
        return dtype is _FLOAT16
    return dtype.is_floating_point and not (x.is_neg() or y.is_neg())


def read_bits(block: Any) -> Array:
    """Read narrow floats as integers, which is faster than widening them."""
    if isinstance(block, np.ndarray):
        return read(block.view(np.int16))
    return read(block.view(torch.int16 if block.itemsize == 2 else torch.uint8))


# After torch.set_flush_denormal(True), the processor reads denormal numbers as zero, in torch,
# NumPy and Python alike. That would hide a difference between them.

SMALLEST_DENORMAL: float = struct.unpack("<d", (1).to_bytes(8, "little"))[0]
"""Reads as zero while the thread flushes denormals. It is built from bytes because a literal would
be parsed as zero if they were flushed during the import."""


def denormals_are_flushed() -> bool:
    """Return whether this thread reads denormals as zero. torch has no getter for that."""
    return not SMALLEST_DENORMAL


@contextlib.contextmanager
def denormals_preserved() -> Iterator[None]:
    """Turn the flushing of denormals off in this thread. It also works as a decorator."""
    was_flushing = denormals_are_flushed() and torch.set_flush_denormal(False)
    try:
        yield
    finally:
        if was_flushing:
            torch.set_flush_denormal(True)
