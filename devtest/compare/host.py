"""Reading tensors as NumPy arrays, without copying or changing them."""

import contextlib
import struct
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch.utils.dlpack import to_dlpack

from devtest.compare import fast_path
from devtest.compare.tolerance import EXACT
from devtest.tensors.conversion import numpy_to_torch_dtype_dict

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


_ARRAY_DTYPES = {np.dtype(kind): dtype for kind, dtype in numpy_to_torch_dtype_dict.items()}


# Containers of bits, which torch cannot turn into numbers.
OPAQUE_DTYPES = frozenset(
    getattr(torch, name)
    for name in (
        *["bits8", "bits16", "bits1x8", "bits2x4", "bits4x2", "float4_e2m1fn_x2"],
        *(f"{sign}int{width}" for sign in ("", "u") for width in range(1, 8)),
    )
)


def torch_dtype(values: Any) -> torch.dtype | None:
    """Return the dtype of a tensor or array in torch's terms, or None if torch has none such."""
    dtype = values.dtype
    if type(dtype) is torch.dtype:
        return dtype
    return _ARRAY_DTYPES.get(dtype) or _ARRAY_DTYPES.get(dtype.newbyteorder("="))


def as_tensor(values: Dense) -> torch.Tensor:
    """Copy an array into a tensor, for a tensor on the other side that NumPy cannot read."""
    if isinstance(values, torch.Tensor):
        return values
    return torch.from_numpy(np.array(values, dtype=values.dtype.newbyteorder("=")))


def is_readable(values: Any) -> bool:
    """Say whether ``values`` are plain numbers in the host's memory."""
    if type(values) is np.ndarray:
        return True
    return (
        type(values) in PLAIN_TENSOR_TYPES
        and values.is_cpu
        and not (values.is_quantized or values.is_nested)
        and values.dtype not in OPAQUE_DTYPES
        and has_memory(values)
    )


PLAIN_TENSOR_TYPES = frozenset({torch.Tensor, torch.nn.Parameter})


_PASSIVE_HOOKS = (
    vars(torch.Tensor)["__torch_function__"].__func__,
    # Without these private names, a passive subclass only takes the slower path of an active one.
    getattr(torch._C, "_disabled_torch_function_impl", None),
    getattr(torch._C, "_disabled_torch_dispatch_impl", None),
)


def overrides_operators(values: object) -> bool:
    """Say whether ``values`` is a tensor whose class decides for itself what operators do."""
    if type(values) in PLAIN_TENSOR_TYPES or not isinstance(values, torch.Tensor):
        return False
    hooks = (type(values).__torch_function__, type(values).__torch_dispatch__)
    return any(getattr(hook, "__func__", hook) not in _PASSIVE_HOOKS for hook in hooks)


def unwrapped(tensor: torch.Tensor) -> torch.Tensor:
    """Return the plain tensor behind a passive subclass or one of torch's internal wrappers."""
    if type(tensor) not in PLAIN_TENSOR_TYPES:
        tensor = tensor.as_subclass(torch.Tensor)
    functorch = torch._C._functorch
    while functorch.is_gradtrackingtensor(tensor):
        tensor = functorch.get_unwrapped(tensor)
    if tensor.is_cpu and torch._is_functional_tensor(tensor):
        torch._sync(tensor)
        return unwrapped(torch._from_functional_tensor(tensor))
    return (
        torch.zeros((), dtype=tensor.dtype, device="cpu").expand(tensor.shape)
        if tensor._is_zerotensor()
        else tensor
    )


def is_dtensor(tensor: torch.Tensor) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def plain_copy(tensor: torch.Tensor) -> torch.Tensor:
    """Return the values of an active subclass as a plain tensor, and any other as it is."""
    if not overrides_operators(tensor):
        return tensor
    copy = torch.zeros(tensor.shape, dtype=tensor.dtype, device=tensor.device)
    with torch.no_grad():
        copy.copy_(tensor)
    if not fast_path.screen_plainly(tensor, copy, EXACT, True):
        raise TypeError(f"{type(tensor).__name__} cannot be copied to a plain tensor to compare.")
    return copy


SMALLEST: float = struct.unpack("<d", (1).to_bytes(8, "little"))[0]
"""The smallest float, which is false while this thread flushes. A literal might parse as zero."""


def denormals_are_flushed() -> bool:
    """Say whether this thread takes denormals for zero. torch has no getter for that."""
    return not SMALLEST


@contextlib.contextmanager
def denormals_preserved() -> Iterator[None]:
    """Turn flushing off in this thread, for a block or for each call of a function."""
    was_flushing = denormals_are_flushed() and torch.set_flush_denormal(False)
    try:
        yield
    finally:
        if was_flushing:
            torch.set_flush_denormal(True)


def is_fake(tensor: torch.Tensor) -> bool:
    return type(tensor) not in PLAIN_TENSOR_TYPES and _is_instance(
        tensor, "fake_tensor", "FakeTensor"
    )


def untraced(tensor: Any) -> torch.Tensor:
    """Return the tensor with the values that ``tensor`` stands for. A meta tensor stays as it is.

    Raises:
        RuntimeError: If it is fake, and torch does not know its values. That is not a mismatch,
            or ``assertNotEqual`` would pass.
    """
    if type(tensor) in PLAIN_TENSOR_TYPES:
        return tensor  # type: ignore[no-any-return]
    if _is_instance(tensor, "functional_tensor", "FunctionalTensor"):
        return untraced(tensor.from_functional())
    if tensor.is_meta or not is_fake(tensor):
        return tensor  # type: ignore[no-any-return]
    for name in ("constant", "real_tensor"):
        if isinstance(known := getattr(tensor, name, None), torch.Tensor):
            return known
    if tensor.numel() == 0:
        return torch.empty([int(size) for size in tensor.shape], dtype=tensor.dtype, device="cpu")
    raise RuntimeError(
        "A fake tensor has no values to compare. FakeTensorMode, torch.export and other tracers "
        "make such tensors.\nCompare the results of a real run, or only the shapes and dtypes."
    )


def _is_instance(tensor: torch.Tensor, module: str, name: str) -> bool:
    """The classes are private. If one has moved, its instances refuse to be read on their own."""
    return isinstance(tensor, getattr(sys.modules.get(f"torch._subclasses.{module}"), name, ()))
