"""Named sets of dtypes, for ``@dtypes`` and operators, and each dtype's counterpart in NumPy.

The members and their order are those of torch's framework. ``x_types_and(*dtypes)`` is
``x_types()`` followed by ``dtypes``; the ``get_all_`` functions return a new list each time.
"""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch

from devtest.errors import UsageError


class DtypeSet(tuple[torch.dtype, ...]):
    """A tuple of dtypes. Adding an iterable of dtypes to it gives another ``DtypeSet``."""

    __slots__ = ()

    def __add__(self, other: Iterable[torch.dtype]) -> "DtypeSet":  # type: ignore[override]
        return DtypeSet((*self, *checked_dtypes(other, "A dtype set")))


def checked_dtypes(dtypes: Iterable[torch.dtype], source: str) -> DtypeSet:
    """Return the dtypes as a ``DtypeSet``, or raise an error that names ``source``."""
    if isinstance(dtypes, str) or not isinstance(dtypes, Iterable):
        raise UsageError(
            f"{source} takes an iterable of dtypes, not {dtypes!r}. "
            "Write, for example, floating_types() or (torch.float32,)."
        )
    members = DtypeSet(dtypes)
    for member in members:
        if not isinstance(member, torch.dtype):
            raise UsageError(
                f"{source} was given {member!r}, which is not a dtype. "
                "Pass values such as torch.float32, and unpack a collection with *."
            )
    return members


def _dispatch_dtypes(dtypes: Iterable[torch.dtype] = ()) -> DtypeSet:
    """Return a set of the given dtypes. Unlike ``custom_types``, this takes one iterable.

    Args:
        dtypes: The members, in order.
    """
    return checked_dtypes(dtypes, "_dispatch_dtypes")


DTYPES_BY_NAME = {name: x for name, x in vars(torch).items() if isinstance(x, torch.dtype)}
"""Every dtype under each of its names in torch, including aliases such as ``half``."""


def dtype_name(dtype: torch.dtype) -> str:
    """Return a dtype's name, such as ``"float32"`` for ``torch.float32``.

    Args:
        dtype: Any torch dtype.
    """
    return str(dtype).removeprefix("torch.")


float_to_corresponding_complex_type_map = {
    real: real.to_complex() for real in (torch.float16, torch.float32, torch.float64)
}


def empty_types() -> DtypeSet:
    """Return a set with no dtypes."""
    return DtypeSet()


def custom_types(*dtypes: torch.dtype) -> DtypeSet:
    """Return a set of exactly the given dtypes.

    Args:
        *dtypes: The members, in order.
    """
    return empty_types() + dtypes


def integral_types() -> DtypeSet:
    """Return uint8 and the signed integers."""
    return DtypeSet((torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64))


def floating_types() -> DtypeSet:
    """Return float32 and float64."""
    return DtypeSet((torch.float32, torch.float64))


def floating_types_and_half() -> DtypeSet:
    """Return float32, float64 and float16."""
    return floating_types_and(torch.float16)


def complex_types() -> DtypeSet:
    """Return complex64 and complex128."""
    return DtypeSet((torch.complex64, torch.complex128))


def double_types() -> DtypeSet:
    """Return float64 and complex128."""
    return DtypeSet((torch.float64, torch.complex128))


def float8_types() -> DtypeSet:
    """Return the four signed 8-bit floats."""
    e4m3 = DtypeSet((torch.float8_e4m3fn, torch.float8_e4m3fnuz))
    return e4m3 + DtypeSet((torch.float8_e5m2, torch.float8_e5m2fnuz))


def floating_and_complex_types() -> DtypeSet:
    """Return float32, float64, complex64 and complex128."""
    return floating_types() + complex_types()


def all_types() -> DtypeSet:
    """Return the floating and integral types: no bool, 16-bit float or complex type."""
    return floating_types() + integral_types()


def all_types_and_half() -> DtypeSet:
    """Return ``all_types()`` and float16."""
    return all_types_and(torch.float16)


def all_types_and_complex() -> DtypeSet:
    """Return ``all_types()``, complex64 and complex128."""
    return all_types() + complex_types()


def all_types_complex_float8_and(*dtypes: torch.dtype) -> DtypeSet:
    """Return ``all_types_and_complex()`` and ``float8_types()``, followed by more dtypes.

    Args:
        *dtypes: The dtypes to add.
    """
    return all_types_and_complex() + float8_types() + dtypes


def _extensible(base: Callable[[], DtypeSet]) -> Callable[..., DtypeSet]:
    """Make the function ``x_types_and`` from ``x_types``."""

    def extended(*dtypes: torch.dtype) -> DtypeSet:
        return base() + dtypes

    extended.__name__ = extended.__qualname__ = f"{base.__name__}_and"
    extended.__doc__ = f"""Return ``{base.__name__}()`` followed by more dtypes.

    Args:
        *dtypes: The dtypes to add.
    """
    return extended


integral_types_and = _extensible(integral_types)
floating_types_and = _extensible(floating_types)
complex_types_and = _extensible(complex_types)
float8_types_and = _extensible(float8_types)
floating_and_complex_types_and = _extensible(floating_and_complex_types)
all_types_and = _extensible(all_types)
all_types_and_complex_and = _extensible(all_types_and_complex)


def get_all_int_dtypes() -> list[torch.dtype]:
    """Return a list of uint8 and the signed integers."""
    return list(integral_types())


def get_all_fp_dtypes(
    include_half: bool = True, include_bfloat16: bool = True
) -> list[torch.dtype]:
    """Return a list of float32, float64 and the chosen 16-bit floats.

    Args:
        include_half: Whether to include float16.
        include_bfloat16: Whether to include bfloat16.
    """
    optional = {torch.float16: include_half, torch.bfloat16: include_bfloat16}
    return [*floating_types(), *(dtype for dtype, wanted in optional.items() if wanted)]


def get_all_complex_dtypes(
    include_complex32: bool = False, include_bcomplex32: bool = False
) -> list[torch.dtype]:
    """Return a list of the chosen 32-bit complex dtypes, complex64 and complex128.

    Args:
        include_complex32: Whether to include complex32.
        include_bcomplex32: Whether to include bcomplex32. It is ignored before torch 2.14.
    """
    wanted = {"complex32": include_complex32, "bcomplex32": include_bcomplex32}
    narrow = [DTYPES_BY_NAME[name] for name in wanted if wanted[name] and name in DTYPES_BY_NAME]
    return [*narrow, *complex_types()]


def get_all_qint_dtypes() -> list[torch.dtype]:
    """Return a list of the quantized dtypes."""
    return [torch.qint8, torch.quint8, torch.qint32, torch.quint4x2, torch.quint2x4]


def get_all_dtypes(
    include_half: bool = True,
    include_bfloat16: bool = True,
    include_bool: bool = True,
    include_complex: bool = True,
    include_complex32: bool = False,
    include_qint: bool = False,
    include_bcomplex32: bool = False,
) -> list[torch.dtype]:
    """Return a list of the integral dtypes, float32, float64 and the chosen others.

    Args:
        include_half: Whether to include float16.
        include_bfloat16: Whether to include bfloat16.
        include_bool: Whether to include bool.
        include_complex: Whether to include any complex dtype.
        include_complex32: Whether the complex dtypes include complex32.
        include_qint: Whether to include the quantized dtypes.
        include_bcomplex32: Whether the complex dtypes include bcomplex32, from torch 2.14 on.
    """
    dtypes = [*integral_types(), *get_all_fp_dtypes(include_half, include_bfloat16)]
    if include_bool:
        dtypes.append(torch.bool)
    if include_complex:
        dtypes += get_all_complex_dtypes(include_complex32, include_bcomplex32)
    if include_qint:
        dtypes += get_all_qint_dtypes()
    return dtypes


def get_all_math_dtypes(device: str | torch.device) -> list[torch.dtype]:
    """Return a list of the integral, floating and complex dtypes that a device computes in.

    Args:
        device: A device or its name. float16 is included for CUDA only.
    """
    on_cuda = str(device).startswith("cuda")
    return get_all_dtypes(include_half=on_cuda, include_bfloat16=False, include_bool=False)


# NumPy's dtypes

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
    """Return whether torch has a dtype that corresponds to a NumPy one.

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
