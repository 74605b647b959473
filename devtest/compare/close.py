"""``assert_close``, the strict comparison that needs no ``TestCase``."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, Literal

from devtest._base import introspection
from devtest.compare import host
from devtest.compare.comparison import CompareOptions, Comparison, compare
from devtest.compare.handlers import BY_RELATED_TYPE, BY_SAME_TYPE
from devtest.compare.mismatch import Index, OtherMismatch, ScalarMismatch, TensorMismatch, summarize
from devtest.compare.tolerance import NanRule, given_tolerance

__unittest = __tracebackhide__ = True

_NAN_RULES: dict[object, NanRule] = {False: False, True: "by part", "relaxed": True}


@dataclasses.dataclass(frozen=True)
class Diagnostics:
    """What a ``msg`` callable of three arguments is told about the first mismatch."""

    number_of_elements: int
    total_mismatches: int
    max_abs_diff: float
    max_abs_diff_idx: Index
    atol: float
    max_rel_diff: float
    max_rel_diff_idx: Index
    rtol: float


def assert_close(
    actual: Any,
    expected: Any,
    *,
    allow_subclasses: bool = True,
    rtol: float | None = None,
    atol: float | None = None,
    equal_nan: bool | Literal["relaxed"] = False,
    check_device: bool = True,
    check_dtype: bool = True,
    check_layout: bool = True,
    check_stride: bool = False,
    check_is_coalesced: bool = True,
    msg: str | Callable[[str], str] | Callable[[Any, Any, Diagnostics], str] | None = None,
) -> None:
    """Assert that ``|actual - expected| <= atol + rtol * |expected|`` for every element.

    An infinity is close only to itself. The default tolerances depend on the dtype. If the two
    dtypes differ, the looser tolerances apply.

    ==========================  ==========  ==========
    dtype                       rtol        atol
    ==========================  ==========  ==========
    float16, complex32          ``1e-3``    ``1e-5``
    bfloat16                    ``1.6e-2``  ``1e-5``
    float32, complex64          ``1.3e-6``  ``1e-5``
    quantized dtypes            ``1.3e-6``  ``1e-5``
    float64, complex128         ``1e-7``    ``1e-7``
    Python float and complex    ``1e-7``    ``1e-7``
    integers, bool, float8      ``0``       ``0``
    ==========================  ==========  ==========

    Args:
        actual: A number, a tensor or a NumPy array, or nested sequences, mappings and dataclasses
            of them.
        expected: The reference, with the same structure and related types.
        allow_subclasses: Whether one side may be of a subclass of the other's type, as a
            ``Parameter`` is of ``Tensor``.
        rtol: The relative tolerance. Give both ``rtol`` and ``atol``, or neither.
        atol: The absolute tolerance.
        equal_nan: Whether NaN matches NaN. With ``True``, a complex NaN must be in the same part
            on both sides. With ``"relaxed"``, it may be in either.
        check_device: Whether tensors must be on the same device.
        check_dtype: Whether the dtypes must be the same.
        check_layout: Whether tensors must have the same layout, such as strided or sparse COO.
        check_stride: Whether strided tensors must have the same strides.
        check_is_coalesced: Whether sparse COO tensors must agree in ``is_coalesced()``. If False,
            both are coalesced first. Either way, sparse tensors must store the same entries.
        msg: A string to append to the message, or a callable that returns the whole message. The
            callable takes either the default message or ``(actual, expected, diagnostics)``. The
            last has ``number_of_elements``, ``total_mismatches``, ``max_abs_diff``,
            ``max_abs_diff_idx``, ``max_rel_diff``, ``max_rel_diff_idx``, ``atol`` and ``rtol``.

    Raises:
        AssertionError: If the values are not close, or a checked attribute differs.
        ValueError: If the tolerances are invalid, or an input is of an unsupported type.

    Example:
        >>> import torch
        >>> from devtest import assert_close
        >>> assert_close({"x": torch.tensor([1.0, 2.0])}, {"x": torch.tensor([1.0, 2.000001])})
        >>> assert_close(torch.tensor(1.01), torch.tensor(1.0), rtol=0.02, atol=0)
        >>> assert_close([torch.tensor([1, 2, 3])], [torch.tensor([1, 2, 6])])
        Traceback (most recent call last):
        AssertionError: Tensor-likes are not equal!  At index 0.
        Mismatched elements: 1 / 3 (33.3%)
        Greatest absolute difference: 3 at index (2,): 3 vs 6
        Greatest relative difference: 0.5 at index (2,)
    """
    given = given_tolerance(rtol, atol)
    if equal_nan not in _NAN_RULES:
        raise ValueError(f"equal_nan must be False, True or 'relaxed', but got {equal_nan!r}.")
    options = _cached_options(
        allow_subclasses,
        explicit_tolerance=given,
        nan=_NAN_RULES[equal_nan],
        check_dtype=check_dtype,
        check_device=check_device,
        check_layout=check_layout,
        check_stride=check_stride,
        check_is_coalesced=check_is_coalesced,
    )
    comparison = compare(actual, expected, options)
    if comparison.mismatch_count:
        raise AssertionError(_message(comparison, msg))


@functools.lru_cache(maxsize=256)
def _cached_options(allow_subclasses: bool, **options: Any) -> CompareOptions:
    table = BY_RELATED_TYPE if allow_subclasses else BY_SAME_TYPE
    return CompareOptions(
        handlers=table, uses_tolerance_floor=True, check_sparse_structure=True, **options
    )


def _message(comparison: Comparison, msg: Any) -> str:
    description, first = comparison.describe(), comparison.mismatches[0]
    if not callable(msg):
        return description if msg is None else f"{description}\n{msg}"
    if not _takes_diagnostics(msg):
        return str(msg(description))
    if isinstance(first, OtherMismatch):
        return description
    return str(msg(*first.originals, _diagnostics(first)))


def _takes_diagnostics(function: Callable[..., str]) -> bool:
    try:
        introspection.signature(function).bind("the default message")
    except TypeError:
        return True
    except ValueError:  # A builtin with no signature, such as str.format.
        pass
    return False


@host.denormals_preserved()
def _diagnostics(mismatch: ScalarMismatch | TensorMismatch) -> Diagnostics:
    if isinstance(mismatch, ScalarMismatch):
        size, summary = 1, summarize(0, mismatch.actual, mismatch.expected, ())
    else:
        size, summary = math.prod(mismatch.shape), mismatch.summary
    absolute = summary.worst
    relative = summary.greatest_relative or absolute
    return Diagnostics(
        number_of_elements=size,
        total_mismatches=summary.wrong,
        max_abs_diff=absolute.absolute(),
        max_abs_diff_idx=absolute.at,
        atol=float(mismatch.tolerance.atol),
        max_rel_diff=relative.relative(),
        max_rel_diff_idx=relative.at,
        rtol=float(mismatch.tolerance.rtol),
    )
