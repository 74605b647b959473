"""Conversions between torch's dtypes and values and those of NumPy."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from devtest.tensors.dtype_sets import dtype_name, get_all_dtypes

_WIDE_UNSIGNED = (torch.uint16, torch.uint32, torch.uint64)

numpy_to_torch_dtype_dict: dict[Any, torch.dtype] = {
    np.dtype(dtype_name(dtype)).type: dtype
    for dtype in (*get_all_dtypes(include_bfloat16=False), *_WIDE_UNSIGNED)
}

torch_to_numpy_dtype_dict: dict[torch.dtype, Any] = {
    **{dtype: scalar_type for scalar_type, dtype in numpy_to_torch_dtype_dict.items()},
    # NumPy lacks these two, so they map to the narrowest types that hold all their values.
    torch.bfloat16: np.float32,
    torch.complex32: np.complex64,
}


def numpy_to_torch_dtype(np_dtype: Any) -> torch.dtype:
    """Return the torch dtype that corresponds to a NumPy one.

    Args:
        np_dtype: A NumPy dtype or scalar type, or anything else that ``np.dtype`` accepts.

    Raises:
        KeyError: If torch has no such dtype.
    """
    return numpy_to_torch_dtype_dict[np.dtype(np.dtype(np_dtype).str).type]


def has_corresponding_torch_dtype(np_dtype: Any) -> bool:
    """Say whether torch has a dtype that corresponds to a NumPy one.

    Args:
        np_dtype: A NumPy dtype or scalar type, or anything else that ``np.dtype`` accepts.
    """
    try:
        return numpy_to_torch_dtype(np_dtype) is not None
    except KeyError:
        return False


def to_numpy(value: torch.Tensor | torch.dtype) -> Any:
    """Return a tensor as a dense array, or a dtype as a scalar type, widened if NumPy lacks it."""
    if isinstance(value, torch.dtype):
        is_float8 = value.is_floating_point and value.itemsize == 1
        return np.float32 if is_float8 else torch_to_numpy_dtype_dict[value]
    wide_dtype = numpy_to_torch_dtype_dict[to_numpy(value.dtype)]
    return value.detach().cpu().to_dense().to(wide_dtype).numpy(force=True)


def bytes_to_scalar(
    byte_list: Sequence[int], dtype: torch.dtype, device: str | torch.device
) -> torch.Tensor:
    """Return the 0-d tensor that is stored as the given bytes.

    Args:
        byte_list: One integer from 0 to 255 for each byte, in the machine's byte order.
        dtype: The dtype of the result.
        device: The device of the result.
    """
    if len(byte_list) != dtype.itemsize or not all(0 <= byte <= 255 for byte in byte_list):
        raise ValueError(
            f"A {dtype_name(dtype)} takes {dtype.itemsize} bytes, each from 0 to 255, "
            f"but got {list(byte_list)}."
        )
    stored = torch.tensor(byte_list, dtype=torch.uint8, device="cpu")
    # A bool that is stored as anything but 0 or 1 is undefined behaviour in a kernel.
    value = stored.bool() if dtype is torch.bool else stored.view(dtype)
    return value.reshape(()).to(device)
