"""``assert_close``: the strict front on the comparison engine."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, Literal

from devtest._base import introspection
from devtest.compare import host
from devtest.compare.comparison import CompareOptions, Comparison, compare
from devtest.compare.handlers import BY_RELATED_TYPE, BY_SAME_TYPE
from devtest.compare.messages import format_mismatches
from devtest.compare.mismatch import Index, OtherMismatch, ScalarMismatch, TensorMismatch, summarize
from devtest.compare.tolerance import NanRule, checked_tolerances, given_tolerance

__unittest = __tracebackhide__ = True

_NAN_RULES: dict[object, NanRule] = {False: False, True: "by part", "relaxed": True}


@dataclasses.dataclass(frozen=True)
class Diagnostics:
    """What a three-argument ``msg`` callable learns about the first pair that is not close."""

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

    The inputs are numbers, tensors or arrays of related types, or containers of them. Give both
    ``rtol`` and ``atol``, or neither for the defaults of the dtype. With ``equal_nan=True`` a
    complex NaN must be in the same part on both sides; with ``"relaxed"`` it may be in either.
    Sparse tensors must be stored alike, though ``check_is_coalesced=False`` coalesces them first.

    A ``msg`` string is added to the diagnosis. A callable returns the whole message, given either
    the diagnosis or ``(actual, expected, diagnostics)``.

    >>> import torch
    >>> from devtest import assert_close
    >>> assert_close({"x": torch.tensor([1.0, 2.0])}, {"x": torch.tensor([1.0, 2.000001])})
    >>> assert_close([torch.tensor([1, 2, 3])], [torch.tensor([1, 2, 6])])
    Traceback (most recent call last):
    AssertionError: Tensor-likes are not equal!  At index 0.
    Mismatched elements: 1 / 3 (33.3%)
    Greatest absolute difference: 3 at index (2,): 3 vs 6
    Greatest relative difference: 0.5 at index (2,)
    """
    if rtol is not None or atol is not None:
        rtol, atol = checked_tolerances(rtol, atol)
    rules = _rules(
        allow_subclasses,
        rtol,
        atol,
        equal_nan,
        check_dtype=check_dtype,
        check_device=check_device,
        check_layout=check_layout,
        check_stride=check_stride,
        check_is_coalesced=check_is_coalesced,
    )
    comparison = compare(actual, expected, rules)
    if comparison.total:
        raise AssertionError(_message(comparison, msg))


@functools.lru_cache(maxsize=256, typed=True)
def _rules(
    allow_subclasses: bool, rtol: float | None, atol: float | None, equal_nan: object, **checks: Any
) -> CompareOptions:
    if equal_nan not in _NAN_RULES:
        raise ValueError(f"equal_nan must be False, True or 'relaxed', but got {equal_nan!r}.")
    return CompareOptions(
        handlers=BY_RELATED_TYPE if allow_subclasses else BY_SAME_TYPE,
        given=given_tolerance(rtol, atol),
        obeys_floor=True,
        nan=_NAN_RULES[equal_nan],
        check_sparse_structure=True,
        **checks,
    )


def _message(comparison: Comparison, msg: Any) -> str:
    if not callable(msg):
        return (
            format_mismatches(comparison)
            if msg is None
            else f"{format_mismatches(comparison)}\n{msg}"
        )
    if not _takes_three(msg):
        return str(msg(format_mismatches(comparison)))
    first = comparison.mismatches[0]
    if isinstance(first, OtherMismatch):
        return format_mismatches(comparison)
    return str(msg(*first.leaves, _diagnostics(first)))


def _takes_three(function: Callable[..., str]) -> bool:
    try:
        introspection.signature(function).bind("the diagnosis")
    except TypeError:
        return True
    except ValueError:  # A builtin with no signature, such as str.format.
        pass
    return False


@host.denormals_preserved()
def _diagnostics(mismatch: ScalarMismatch | TensorMismatch) -> Diagnostics:
    if isinstance(mismatch, ScalarMismatch):
        size, deviation = 1, summarize([(0, mismatch.actual, mismatch.expected)], ())
    else:
        size, deviation = math.prod(mismatch.shape), mismatch.deviation
    absolute = deviation.worst
    relative = deviation.greatest_relative or absolute
    return Diagnostics(
        number_of_elements=size,
        total_mismatches=deviation.wrong,
        max_abs_diff=absolute.absolute(),
        max_abs_diff_idx=absolute.at,
        atol=float(mismatch.tolerance.atol),
        max_rel_diff=relative.relative(),
        max_rel_diff_idx=relative.at,
        rtol=float(mismatch.tolerance.rtol),
    )
