"""Named sets of dtypes, for ``@dtypes`` and for descriptions of operators.

The members and their order are those of torch's framework. ``x_types_and(*dtypes)`` is
``x_types()`` followed by ``dtypes``; the ``get_all_`` functions return a new list each time.
"""

from collections.abc import Iterable

import torch

from devtest.errors import UsageError


class DtypeSet(tuple[torch.dtype, ...]):
    """A tuple that holds only dtypes, and stays one under ``+``."""

    __slots__ = ()

    def __add__(self, other: Iterable[torch.dtype]) -> "DtypeSet":  # type: ignore[override]
        return DtypeSet((*self, *checked_dtypes(other, "A dtype set")))


def checked_dtypes(dtypes: Iterable[torch.dtype], source: str) -> DtypeSet:
    """Collect an iterable of dtypes, or raise. ``source`` says what they were given to."""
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


DTYPES_BY_NAME = {name: x for name, x in vars(torch).items() if isinstance(x, torch.dtype)}
"""Every dtype under each of its names in torch, including aliases such as ``half``."""


def dtype_name(dtype: torch.dtype) -> str:
    """Return ``"float32"`` for ``torch.float32``."""
    return str(dtype).removeprefix("torch.")


float_to_corresponding_complex_type_map = {
    real: real.to_complex() for real in (torch.float16, torch.float32, torch.float64)
}


def empty_types() -> DtypeSet:
    return DtypeSet()


def custom_types(*dtypes: torch.dtype) -> DtypeSet:
    return empty_types() + dtypes


def integral_types() -> DtypeSet:
    """Return uint8 and the signed integers."""
    return DtypeSet((torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64))


def integral_types_and(*dtypes: torch.dtype) -> DtypeSet:
    return integral_types() + dtypes


def floating_types() -> DtypeSet:
    """Return float32 and float64."""
    return DtypeSet((torch.float32, torch.float64))


def floating_types_and(*dtypes: torch.dtype) -> DtypeSet:
    return floating_types() + dtypes


def floating_types_and_half() -> DtypeSet:
    return floating_types_and(torch.float16)


def complex_types() -> DtypeSet:
    """Return complex64 and complex128."""
    return DtypeSet((torch.complex64, torch.complex128))


def complex_types_and(*dtypes: torch.dtype) -> DtypeSet:
    return complex_types() + dtypes


def double_types() -> DtypeSet:
    """Return float64 and complex128."""
    return DtypeSet((torch.float64, torch.complex128))


def float8_types() -> DtypeSet:
    """Return the four signed 8-bit floats."""
    e4m3 = DtypeSet((torch.float8_e4m3fn, torch.float8_e4m3fnuz))
    return e4m3 + DtypeSet((torch.float8_e5m2, torch.float8_e5m2fnuz))


def float8_types_and(*dtypes: torch.dtype) -> DtypeSet:
    return float8_types() + dtypes


def floating_and_complex_types() -> DtypeSet:
    return floating_types() + complex_types()


def floating_and_complex_types_and(*dtypes: torch.dtype) -> DtypeSet:
    return floating_and_complex_types() + dtypes


def all_types() -> DtypeSet:
    """Return the floating and integral types: no bool, 16-bit float or complex type."""
    return floating_types() + integral_types()


def all_types_and(*dtypes: torch.dtype) -> DtypeSet:
    return all_types() + dtypes


def all_types_and_half() -> DtypeSet:
    return all_types_and(torch.float16)


def all_types_and_complex() -> DtypeSet:
    return all_types() + complex_types()


def all_types_and_complex_and(*dtypes: torch.dtype) -> DtypeSet:
    return all_types_and_complex() + dtypes


def all_types_complex_float8_and(*dtypes: torch.dtype) -> DtypeSet:
    return all_types_and_complex() + float8_types() + dtypes


def get_all_int_dtypes() -> list[torch.dtype]:
    return list(integral_types())


def get_all_fp_dtypes(
    include_half: bool = True, include_bfloat16: bool = True
) -> list[torch.dtype]:
    optional = {torch.float16: include_half, torch.bfloat16: include_bfloat16}
    return [*floating_types(), *(dtype for dtype, wanted in optional.items() if wanted)]


def get_all_complex_dtypes(
    include_complex32: bool = False, include_bcomplex32: bool = False
) -> list[torch.dtype]:
    """``bcomplex32`` came with torch 2.14, and is left out before that."""
    wanted = {"complex32": include_complex32, "bcomplex32": include_bcomplex32}
    narrow = [vars(torch)[name] for name in wanted if wanted[name] and name in vars(torch)]
    return [*narrow, *complex_types()]


def get_all_qint_dtypes() -> list[torch.dtype]:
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
    """Return the integral and floating dtypes, and the other kinds that are switched on."""
    return [
        *integral_types(),
        *get_all_fp_dtypes(include_half, include_bfloat16),
        *([torch.bool] if include_bool else []),
        *(get_all_complex_dtypes(include_complex32, include_bcomplex32) if include_complex else []),
        *(get_all_qint_dtypes() if include_qint else []),
    ]


def get_all_math_dtypes(device: str | torch.device) -> list[torch.dtype]:
    """Return the integral, floating and complex dtypes, with float16 on CUDA only."""
    on_cuda = str(device).startswith("cuda")
    return get_all_dtypes(include_half=on_cuda, include_bfloat16=False, include_bool=False)
