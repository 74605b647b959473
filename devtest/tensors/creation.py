"""Creating test tensors: ``make_tensor``, noncontiguous and sparse ones, and scalars from bytes.

Suites have tolerances tuned to the values of ``torch.testing.make_tensor``. So ``make_tensor``
draws the same values as torch does, and then moves only those that fall outside the range.
"""

import functools
import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from devtest._compat.torch_tensors import mark_uncoalesced
from devtest.tensors.dtype_sets import dtype_name, integral_types

Device = str | torch.device | int | None
_Sampler = Callable[[tuple[int, ...], Device], torch.Tensor]
"""Draws a tensor of a shape on a device. Its dtype and range are fixed."""

_REQUIRED: Any = object()
_SIGN_BIT = 2**63
_SIGNED = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}
# From this release on, uniform_ on the CPU is known never to round up to its upper bound.
_CPU_EXCLUDES_HIGH = torch.__version__ >= "2.13"


def make_tensor(
    *shape: Any,
    dtype: torch.dtype = _REQUIRED,
    device: Device = _REQUIRED,
    low: float | None = None,
    high: float | None = None,
    requires_grad: bool = False,
    noncontiguous: bool = False,
    exclude_zero: bool = False,
    memory_format: torch.memory_format | None = None,
) -> torch.Tensor:
    """Return a tensor of values drawn uniformly from ``[low, high)``.

    For the same seed, the values are those of ``torch.testing.make_tensor``, except any that torch
    would round to outside the range.

    Args:
        *shape: The sizes, as separate integers or as one sequence. The form
            ``make_tensor(shape, device, dtype)`` is accepted too.
        dtype: A bool, integer, floating or complex dtype. It is required.
        device: The device of the result. It is required.
        low: The inclusive lower bound, by default -9, or 0 for bools. Both bounds apply to each
            part of a complex number, and are clamped to what the dtype can hold.
        high: The exclusive upper bound, by default 9, or 10 for integers, or 2 for bools. A range
            for bools that holds only nonzero integers gives True.
        requires_grad: Whether the result requires grad. It is ignored for integers and bools.
        noncontiguous: Whether to leave a gap before each element, if there are two or more.
        exclude_zero: Whether to replace zeros with 1, or with the smallest normal float. If that
            is out of range, a small value that is in range is used.
        memory_format: The memory format of the result. It cannot be used with ``noncontiguous``.

    Raises:
        ValueError: If a bound is NaN, or the dtype has no value in the range.
        TypeError: If the dtype is quantized or packed.

    Example:
        >>> import torch
        >>> from devtest import make_tensor
        >>> x = make_tensor(2, 3, dtype=torch.float16, device="cpu", low=1, high=2)
        >>> x.shape, bool(x.min() >= 1), bool(x.max() < 2)
        (torch.Size([2, 3]), True, True)
        >>> make_tensor((2, 3), dtype=torch.int8, device="cpu", noncontiguous=True).stride()
        (6, 2)
    """
    if dtype is _REQUIRED or device is _REQUIRED:
        shape, device, dtype = _take_positional(shape, device, dtype)
    if len(shape) == 1 and isinstance(shape[0], (tuple, list, Sequence)):
        shape = tuple(shape[0])
    if noncontiguous:
        if memory_format is not None:
            raise ValueError(
                "The parameters `noncontiguous` and `memory_format` are mutually exclusive, "
                f"but got {noncontiguous=} and {memory_format=}"
            )
        if noncontiguous := math.prod(shape) > 1:
            shape = (*shape[:-1], shape[-1] * 2)
    draw = _sampler(dtype, _as_number(low), _as_number(high), bool(exclude_zero))
    result = draw(shape, device)
    if noncontiguous:
        result = result[..., 1::2]
    elif memory_format is not None:
        result = result.clone(memory_format=memory_format)
    if requires_grad and dtype in FLOAT_FORMATS:
        result.requires_grad = True
    return result


def _take_positional(
    arguments: tuple[Any, ...], device: Device, dtype: torch.dtype
) -> tuple[tuple[Any, ...], Device, torch.dtype]:
    """Split the device and the dtype off ``(shape, device, dtype)``, unless they are keywords."""
    if dtype is _REQUIRED and arguments and isinstance(arguments[-1], torch.dtype):
        arguments, dtype = arguments[:-1], arguments[-1]
    if device is _REQUIRED and len(arguments) == 2:
        size, last = arguments
        if isinstance(last, str | torch.device) or isinstance(size, Sequence):
            arguments, device = (size,), last
    if dtype is _REQUIRED or device is _REQUIRED:
        raise TypeError(
            f"make_tensor() is missing its {'dtype' if dtype is _REQUIRED else 'device'}. Write "
            "make_tensor(shape, dtype=..., device=...) or make_tensor(shape, device, dtype)."
        )
    return arguments, device, dtype


def _as_number(bound: Any) -> Any:
    return bound.item() if hasattr(bound, "item") else bound


def noncontiguous_like(t: torch.Tensor) -> torch.Tensor:
    """Return a copy of a tensor with a gap in memory before each element.

    The gaps hold NaN (12 for integers, True for bools), which shows in the result of a kernel that
    ignores strides. The copy is a leaf, and requires grad if the original does.

    Args:
        t: The tensor. If it is not contiguous, it is returned as it is.
    """
    if t.layout is not torch.strided or not t.is_contiguous():
        return t
    gap = math.nan if t.is_floating_point() or t.is_complex() else 12
    spaced = t.new_full((*t.shape, 2), gap)[..., 1]
    return spaced.copy_(t.detach()).requires_grad_(t.requires_grad)


def random_coo(
    shape: Sequence[int],
    sparse_dim: int,
    nnz: int,
    coalesced: bool,
    device: Device,
    dtype: torch.dtype,
) -> torch.Tensor:
    """Return a sparse tensor of ``nnz`` values in [-1, 1). If uncoalesced, indices are repeated."""
    if nnz and 0 in shape[:sparse_dim]:
        raise ValueError(f"A tensor of shape {tuple(shape)} has no room for entries. Pass nnz=0.")
    values = make_tensor(nnz, *shape[sparse_dim:], device=device, dtype=dtype, low=-1, high=1)
    extents = torch.tensor(shape[:sparse_dim], device=device).view(sparse_dim, 1)
    indices = (torch.rand(sparse_dim, nnz, device=device) * extents).long()
    if not coalesced:
        indices[:, nnz // 2 :] = indices[:, : nnz - nnz // 2].clone()
    tensor = torch.sparse_coo_tensor(indices, values, tuple(shape), check_invariants=True)
    return tensor.coalesce() if coalesced else mark_uncoalesced(tensor)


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


# Which values of a dtype lie in a range


class FloatFormat(NamedTuple):
    """The finite values of a floating dtype, or of one part of a complex dtype."""

    fraction_bits: int
    tiny: float
    max: float

    def snap(self, value: float, rounding: Callable[[float], int]) -> float:
        """Round to a value of this format with ``math.floor``, ``math.ceil`` or ``round``."""
        exponent = math.frexp(max(abs(value), self.tiny))[1] - 1
        spacing = math.ldexp(1.0, exponent - self.fraction_bits)
        return rounding(value / spacing) * spacing

    def ends(self, low: float, high: float) -> tuple[float, float]:
        """Return the least value that is at least ``low`` and the greatest below ``high``."""
        least = self.snap(max(low, -self.max), math.ceil)
        if least < low:  # An integer that float64 rounded down.
            least = self.snap(math.nextafter(least, math.inf), math.ceil)
        greatest = self.snap(min(high, self.max), math.floor)
        if greatest >= high:
            below = math.nextafter(greatest, -math.inf)
            greatest = self.snap(below, math.floor) if math.isfinite(below) else below
        return least, greatest


# The numbers of fraction bits are listed because finfo.eps is wrong for float8_e5m2fnuz.
FLOAT_FORMATS = {
    dtype: FloatFormat(bits, torch.finfo(dtype).tiny, torch.finfo(dtype).max)
    for bits, dtypes in {
        2: (torch.float8_e5m2, torch.float8_e5m2fnuz),
        3: (torch.float8_e4m3fn, torch.float8_e4m3fnuz),
        7: (torch.bfloat16,),
        10: (torch.float16, torch.complex32),
        23: (torch.float32, torch.complex64),
        52: (torch.float64, torch.complex128),
    }.items()
    for dtype in dtypes
}


# The half-open range of each dtype. That of int64 leaves out the greatest value: torch.randint
# cannot draw it, and drawing in another way would change the values that a seed gives.
INTEGER_LIMITS = {
    dtype: (torch.iinfo(dtype).min, torch.iinfo(dtype).max + 1)
    for dtype in (*integral_types(), *_SIGNED)
} | {torch.bool: (0, 2), torch.int64: (-(2**63), 2**63 - 1)}


def _check_range(dtype: torch.dtype, low: float, high: float, limits: tuple[float, float]) -> None:
    """Raise unless ``low < high`` and the range overlaps the ``limits`` of the dtype."""
    if low != low or high != high:
        raise ValueError(f"`low` and `high` cannot be NaN, but got {low=} and {high=}")
    if low >= high:
        raise ValueError(f"`low` must be less than `high`, but got {low} >= {high}")
    if high < limits[0] or low >= limits[1]:
        raise ValueError(
            f"The value interval specified by `low` and `high` is [{low}, {high}), "
            f"but {dtype} only supports [{limits[0]}, {limits[1]})"
        )


def _check_not_empty(
    dtype: torch.dtype, low: float, high: float, ends: tuple[float, float], exclude_zero: bool
) -> None:
    """Raise if there is no value to draw. ``ends`` are the least and the greatest allowed."""
    if ends[0] > ends[1]:
        raise ValueError(f"{dtype} has no value in [{low}, {high}). Widen the range.")
    if exclude_zero and ends == (0, 0):
        raise ValueError(
            f"{dtype} has no value but zero in [{low}, {high}). "
            "Widen the range, or drop `exclude_zero`."
        )


def _nearest_nonzero(step: float, least: float, greatest: float) -> float:
    """Return the substitute for zero: ``step``, or else the nearest nonzero value in range."""
    return max(least, min(step, greatest)) if greatest > 0 else min(greatest, max(-step, least))


# Drawing the values


@functools.lru_cache(maxsize=1024)
def _sampler(
    dtype: torch.dtype, low: float | None, high: float | None, exclude_zero: bool
) -> _Sampler:
    """Validate the range, and return a function that draws tensors from it."""
    if dtype is torch.bool:
        low, high = 0 if low is None else low, 2 if high is None else high
        holds_an_integer = low < high and (high - low >= 1 or math.ceil(low) < high)
        if holds_an_integer and not low <= 0 < high:
            low, high = 1, 2
    low = -9 if low is None else low
    if dtype in INTEGER_LIMITS:
        return _integer_sampler(dtype, low, 10 if high is None else high, exclude_zero)
    if dtype in FLOAT_FORMATS:
        return _float_sampler(dtype, low, 9 if high is None else high, exclude_zero)
    raise TypeError(
        f"The requested dtype '{dtype}' is not supported by torch.testing.make_tensor() or by "
        "devtest's. Pass a bool, integer, floating or complex dtype, and convert the result."
    )


def _integer_sampler(dtype: torch.dtype, low: float, high: float, exclude_zero: bool) -> _Sampler:
    limits = INTEGER_LIMITS[dtype]
    _check_range(dtype, low, high, limits)
    start, stop = math.ceil(max(low, limits[0])), math.ceil(min(high, limits[1]))
    _check_not_empty(dtype, low, high, (start, stop - 1), exclude_zero)

    def draw(shape: tuple[int, ...], device: Device) -> torch.Tensor:
        if stop < _SIGN_BIT:
            result = torch.randint(start, stop, shape, dtype=dtype, device=device)
        else:  # torch takes its bounds as int64: draw 2**63 lower, then flip the sign bit.
            result = torch.empty(shape, dtype=torch.int64, device=device)
            result.random_(start - _SIGN_BIT, stop - _SIGN_BIT if stop < 2 * _SIGN_BIT else None)
            result = result.bitwise_xor_(-_SIGN_BIT).view(dtype)
        if exclude_zero and start <= 0 < stop:
            # The wide unsigned types have almost no kernels.
            _replace_zeros(result.view(_SIGNED.get(dtype, dtype)), 1 if stop > 1 else -1)
        return result

    return draw


def _float_sampler(dtype: torch.dtype, low: float, high: float, exclude_zero: bool) -> _Sampler:
    form, is_float8 = FLOAT_FORMATS[dtype], dtype.itemsize == 1
    is_constant = low == high and not is_float8
    if is_constant:
        low = high = float(min(max(low, -form.max), form.max))
        ends = (-form.max, form.max)
    else:
        _check_range(dtype, low, high, (-form.max, form.max))
        ends = form.ends(low, high)
        _check_not_empty(dtype, low, high, ends, exclude_zero)
        low, high = max(low, -form.max), min(high, form.max)
    # uniform_ refuses a range whose width overflows the dtype.
    scale = 2 if high - low >= form.max and not is_float8 else 1
    low, high = low / scale, high / scale
    # Clamping is skipped on the CPU if no value can be out of range. The least value that uniform_
    # gives is `low`, rounded first to float32 or wider, and then to the dtype.
    working = max(form, FLOAT_FORMATS[torch.float32])
    lowest = scale * form.snap(working.snap(low, round), round)
    in_range_on_cpu = _CPU_EXCLUDES_HIGH and not is_float8 and ends[0] <= lowest <= ends[1]
    zero_substitute = _nearest_nonzero(form.tiny, *ends)

    def draw(shape: tuple[int, ...], device: Device) -> torch.Tensor:
        result = torch.empty(shape, dtype=torch.float32 if is_float8 else dtype, device=device)
        parts = torch.view_as_real(result) if dtype.is_complex else result
        parts.uniform_(low, high)
        if scale != 1:
            parts.mul_(scale)
        if exclude_zero:
            if is_float8:
                result.copy_(result.to(dtype))
            _replace_zeros(result, zero_substitute)
        if is_constant:
            warnings.warn(
                "Passing `low==high` to `torch.testing.make_tensor` for floating or complex types "
                "is deprecated, and devtest's make_tensor follows it. Use `torch.full` instead.",
                FutureWarning,
                stacklevel=3,
            )
        elif not (in_range_on_cpu if result.is_cpu else result.is_meta):
            parts.clamp_(*ends)
            if exclude_zero and 0 in ends:
                _replace_zeros(result, zero_substitute)
        return result.to(dtype) if is_float8 else result

    return draw


def _replace_zeros(tensor: torch.Tensor, value: float) -> None:
    tensor.masked_fill_(tensor == 0, value)
