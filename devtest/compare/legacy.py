"""The implementation of ``TestCase._compareTensors`` and ``TestCase._compareScalars``.

They return (is_close, explanation), and compare the parts of a complex value separately. Suites
match their messages exactly, so the wording and its spelling must not change.
"""

import dataclasses
from typing import Any

import torch

from devtest.compare import host
from devtest.compare.comparison import CompareOptions, compare
from devtest.compare.mismatch import Mismatch, TensorMismatch
from devtest.compare.tolerance import EXACT, Tolerance, distances, is_close, is_infinite, is_time

LegacyResult = tuple[bool, str | None]

_ATTEMPTED = "Attempted to compare equality of tensors"


@host.denormals_preserved()
def legacy_compare_tensors(
    a: torch.Tensor, b: torch.Tensor, options: CompareOptions
) -> LegacyResult:
    if options.check_device and a.device != b.device:
        return False, f"{_ATTEMPTED} on different devices! Got devices {a.device} and {b.device}."
    if a.shape != b.shape:
        return False, f"{_ATTEMPTED} with different sizes. Got sizes {a.shape} and {b.shape}."
    if options.check_dtype and a.dtype is not b.dtype:
        return False, f"{_ATTEMPTED} with different dtypes. Got dtypes {a.dtype} and {b.dtype}."
    parts = [("", a, b)]
    if a.is_complex() or b.is_complex():
        given = options.tolerance(a.dtype, b.dtype)
        options = dataclasses.replace(
            options, explicit_tolerance=given, overrides=(), check_dtype=False
        )
        a_imag, b_imag = (x.imag if x.is_complex() else torch.zeros_like(x) for x in (a, b))
        parts = [
            ("Real parts failed to compare as equal! ", a.real, b.real),
            ("Imaginary parts failed to compare as equal! ", a_imag, b_imag),
        ]
    for preface, x, y in parts:
        comparison = compare(x, y, options)
        if comparison.mismatch_count:
            return False, preface + (_explain(comparison.mismatches[0], x) or comparison.describe())
    return True, None


@host.denormals_preserved()
def legacy_compare_scalars(a: Any, b: Any, options: CompareOptions) -> LegacyResult:
    if is_time(a) or is_time(b):  # item() would drop the unit.
        comparison = compare(a, b, options)
        return (False, comparison.describe()) if comparison.mismatch_count else (True, None)
    a, b = (x.item() if hasattr(x, "item") else x for x in (a, b))
    if isinstance(a, int) and isinstance(b, int):
        tolerance = options.explicit_tolerance or EXACT
    else:
        tolerance = options.tolerance(torch.float32, torch.float32)
    parts = [("", a, b)]
    if isinstance(a, complex) or isinstance(b, complex):
        a, b = complex(a), complex(b)
        parts = [(" the real part", a.real, b.real), (" the imaginary part", a.imag, b.imag)]
    for part, x, y in parts:
        if not is_close(x, y, tolerance, options.nan):
            return False, _explain_scalars(part, x, y, tolerance)
    return True, None


def _explain(mismatch: Mismatch, tensor: torch.Tensor) -> str | None:
    if not isinstance(mismatch, TensorMismatch):
        return None
    summary = mismatch.summary
    worst = summary.first_nan or summary.first_infinity or summary.worst
    index = worst.at if len(worst.at) > 1 else sum(worst.at)
    a, b = (int(x) if isinstance(x, bool) else x for x in (worst.actual, worst.expected))
    if isinstance(a, int) and isinstance(b, int):
        return (
            f"Found {summary.wrong} different element(s) (out of {tensor.numel()}), with the "
            f"greatest difference of {abs(a - b)} ({a} vs. {b}) occuring at index {index}."
        )
    rtol, atol = mismatch.tolerance.rtol, mismatch.tolerance.atol
    return (
        f"With rtol={rtol} and atol={atol}, found {summary.wrong} element(s) (out of "
        f"{tensor.numel()}) whose difference(s) exceeded the margin of error (including "
        f"{summary.nans} nan comparisons). The greatest difference was {worst.absolute()} "
        f"({a} vs. {b}), which occurred at index {index}."
    )


def _explain_scalars(part: str, a: float, b: float, tolerance: Tolerance) -> str:
    if a != a or b != b:
        return (
            f"Found {a} and {b} while comparing{part} and either one is nan and the other isn't, "
            "or both are nan and equal_nan is False"
        )
    if is_infinite(a) or is_infinite(b):
        return f"Comparing{part} {a} and {b}: an infinity matches only itself!"
    rtol, atol = tolerance.rtol, tolerance.atol
    return (
        f"Comparing{part} {a} and {b} gives a difference of {distances(a, b)[0]}, but the "
        f"allowed difference with rtol={rtol} and atol={atol} is only {atol + rtol * abs(b)}!"
    )
