"""Judging a result by what its dtype can do, in place of a tolerance tuned by hand."""

import dataclasses
import math
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any

import numpy as np
import torch

from devtest.compare.comparison import compare, isolated
from devtest.compare.host import (
    Array,
    has_memory,
    overrides_operators,
    plain_copy,
    read,
    untraced,
    unwrapped,
)
from devtest.compare.messages import format_mismatches
from devtest.compare.tolerance import is_inexact
from devtest.errors import UsageError
from devtest.numerics.error_models import EXACT_VALUES, describe_mismatches, root_mean_square
from devtest.tensors.dtype_sets import dtype_name

__unittest = __tracebackhide__ = True

_FLOAT32_STEP = 2.0**-23
# Generous, since the reference rounds as much as the result, and still far below float32's.
_FLOAT64_STEP = 256 * 2.0**-52


def assert_accurate(
    actual: Any, exact: Any, *, terms: int = 4096, scale: float = 0.0, allow_empty: bool = False
) -> None:
    """Assert that ``actual`` is as accurate as its dtype allows.

    Each element's error, the root mean square of the errors and their bias must be what rounding
    explains. NaNs and infinities must match, and integers must be equal.

    Args:
        actual: A tensor on any device, an array, or lists, tuples and dicts of them.
        exact: The same computation in float64, on the very inputs that gave ``actual``.
        terms: How many values are added up in one element. A smaller number is stricter.
        scale: The usual size of such results, for those that have all cancelled to much less.
        allow_empty: Accept results that hold no number, because they are empty or all NaN.

    Raises:
        AssertionError: With each condition that failed, and by how much.
        UsageError: If ``exact`` is too coarse to judge by, or there was nothing to judge.
    """
    if not (terms >= 1 and math.isfinite(terms)):
        raise UsageError(f"`terms` counts the values in a sum, so it cannot be {terms!r}.")
    if not 0 <= scale < math.inf:
        raise UsageError(f"`scale` is a finite magnitude, so it cannot be {scale!r}.")
    failures, has_numbers = [], False
    with isolated(), np.errstate(all="ignore"):
        for result, truth, where in _pairs(actual, exact, ()):
            if lines := "\n".join(_objections(result, truth, terms, scale)):
                headline = f"The result is not as accurate as {dtype_name(result.dtype)} allows!"
                failures.append(f"{headline}{where}\n{lines}")
            has_numbers |= bool((truth == truth).any())
    if failures:
        raise AssertionError("\n\n".join(failures))
    if not (has_numbers or allow_empty):
        raise UsageError(
            "assert_accurate had no number to judge: the results are empty or all NaN.\n"
            "Check the inputs, or pass allow_empty=True if that is intended."
        )


def _pairs(
    actual: Any, exact: Any, path: tuple[str, ...]
) -> Iterator[tuple[torch.Tensor, torch.Tensor, str]]:
    """Yield the matching leaves of two containers, and the words that locate them."""
    where = f"  At {', '.join(path)}." if path else ""
    if isinstance(actual, Mapping) and isinstance(exact, Mapping):
        if actual.keys() != exact.keys():
            raise AssertionError(f"The keys differ: {list(actual)} != {list(exact)}.{where}")
        for key in actual:
            yield from _pairs(actual[key], exact[key], (*path, f"key {key!r}"))
    elif isinstance(actual, list | tuple) and isinstance(exact, list | tuple):
        if len(actual) != len(exact):
            raise AssertionError(f"The lengths differ: {len(actual)} != {len(exact)}.{where}")
        for index, pair in enumerate(zip(actual, exact, strict=True)):
            yield from _pairs(pair[0], pair[1], (*path, f"index {index}"))
    elif not (actual is None and exact is None):
        yield _on_host(actual, "actual", where), _on_host(exact, "exact", where), where


def _on_host(value: Any, role: str, where: str) -> torch.Tensor:
    if isinstance(value, torch.Tensor):
        if value.is_meta or value.is_nested or value.is_quantized:
            raise UsageError(f"`{role}` is a meta, nested or quantized tensor.{where}")
        tensor = untraced(value).detach().to_dense()
        try:
            tensor = plain_copy(tensor if overrides_operators(tensor) else unwrapped(tensor)).cpu()
        except (AssertionError, RuntimeError, TypeError) as error:  # It is not a verdict.
            raise UsageError(f"The values of `{role}` cannot be read: {error}{where}") from error
        if tensor.numel() and not has_memory(tensor):
            raise UsageError(f"`{role}` has no values: it is batched by vmap, or was freed.{where}")
        return tensor
    array = np.asarray(value)
    if array.dtype.kind not in "biufc" or np.ma.is_masked(value):
        raise UsageError(
            f"`{role}` must be a tensor, an array or a number, not {type(value).__name__}.{where}"
        )
    size = min(array.itemsize, 16 if array.dtype.kind == "c" else 8)  # torch has no long double.
    return torch.from_numpy(array.astype(f"{array.dtype.kind}{size}"))


def _objections(
    result: torch.Tensor, truth: torch.Tensor, terms: int, scale: float
) -> Iterator[str]:
    """Word each way in which one tensor falls short."""
    if result.shape != truth.shape:
        yield f"Its shape is {tuple(result.shape)}, and should be {tuple(truth.shape)}."
        return
    if not is_inexact(result.dtype):
        if (comparison := compare(result, truth, EXACT_VALUES)).total:
            yield format_mismatches(comparison)
        return
    dtype = result.dtype.to_real()
    info = torch.finfo(dtype)
    if is_inexact(truth.dtype) and torch.finfo(truth.dtype.to_real()).bits < min(2 * info.bits, 64):
        raise UsageError(
            f"`exact` is {dtype_name(truth.dtype)}, which is too coarse to judge a "
            f"{dtype_name(result.dtype)} result.\n"
            "Compute it from inputs widened to float64, and pass it second."
        )
    wide = torch.complex128 if result.is_complex() or truth.is_complex() else torch.float64
    actual, exact = (read(x.to(wide)).reshape(x.shape) for x in (result, truth))
    got, wanted = _parts(actual), _parts(exact)
    rounded = torch.tensor(wanted, device="cpu").to(dtype).double().numpy()

    def elements(wrong: Array) -> str:
        return describe_mismatches(actual, exact, wrong.any(axis=1).reshape(exact.shape))

    # Within a rounding or two of the largest value, overflow is neither required nor a fault.
    reach = np.abs(wanted) / info.max
    overflows = (reach > 1 - 2 * info.eps) & (got == np.copysign(math.inf, wanted))
    in_range = reach <= 1 + 2 * info.eps
    judged = in_range & np.isfinite(got)
    same = (got == rounded) | (np.isnan(got) & np.isnan(rounded))
    if (wrong := ~(judged | overflows | same)).any():
        yield f"NaNs, infinities and values beyond {info.max:.6g} must match.\n{elements(wrong)}"
    judged &= ~_is_mask(np.where(judged, wanted, 0), same)
    if not judged.any():
        return

    sizes = np.hypot.reduce(np.abs(np.where(judged, wanted, 0)), axis=1, keepdims=True)
    errors = _Errors(
        got[judged],
        wanted[judged],
        np.nan_to_num(rounded, nan=0, posinf=info.max, neginf=-info.max)[judged],
        np.broadcast_to(sizes, got.shape)[judged],
        info,
        terms,
        scale,
    )
    if outliers := errors.outliers():
        wrong[:] = False
        wrong[judged] = outliers[1]
        yield f"{outliers[0]}\n{elements(wrong)}"
    if overall := [*errors.spread(), *errors.bias()]:
        yield from overall
        if not outliers:
            wrong[:] = False
            wrong[judged] = errors.actual != errors.rounded
            yield f"Of the elements that are not correctly rounded:\n{elements(wrong)}"
    if outliers or overall:
        name = dtype_name(result.dtype)
        yield f"Allowed for: sums of {terms} terms.  One eps of {name} is {info.eps:.3g}."


def _parts(values: Array) -> Array:
    """Return a row for each element: its value, or its real and imaginary parts."""
    return values.ravel().view(np.float64).reshape(-1, values.itemsize // 8)


def _is_mask(exact: Array, same: Array) -> Array:
    """Mark a fill such as attention's -1e9, whose size would excuse every other error."""
    lowest = exact.min(initial=0)
    fill: Array = (exact == lowest) & same
    return fill & bool(lowest <= -1e4 and np.abs(exact[~fill]).max(initial=0) < -lowest / 100)


@dataclasses.dataclass(frozen=True, eq=False)
class _Errors:
    """The three conditions, on finite real values."""

    actual: Array
    exact: Array
    rounded: Array
    sizes: Array
    """The magnitude of each exact value, or of the complex number that it is part of."""
    info: torch.finfo
    terms: int
    scale: float

    def outliers(self) -> tuple[str, Array] | None:
        """Word the elements that are too far off by themselves, and mark them."""
        eps = self.info.eps
        units = eps * self.sizes + eps * self._typical + self._least_step
        limit = 2 + 2 * self._drift / eps
        counts = np.abs(self._errors) / units
        if (worst := counts.max()) <= limit:
            return None
        return f"Worst element: off by {worst:.3g} eps (up to {limit:.3g} allowed)", counts > limit

    def spread(self) -> Iterator[str]:
        """Object if the errors are, on the whole, well above those of rounding once."""
        unit = max(self.info.eps * self._typical, self._least_step)
        spread = root_mean_square(self._errors) / unit
        rounding = self._step / unit / math.sqrt(12)
        limit = (2.5 + 4 * self._luck) * rounding + self._drift * self._typical / unit
        if spread > limit:
            yield f"Root mean square error: {spread:.3g} eps (up to {limit:.3g} allowed)"

    def bias(self) -> Iterator[str]:
        """Object if the values lean one way, as a wrong factor or truncation makes them."""
        if not (size := root_mean_square(self.exact)) > self.info.tiny:
            return
        eps = self.info.eps
        beyond_rounding = (self._errors - (self.rounded - self.exact)) / size
        bias = np.mean(beyond_rounding * (self.exact / size)) / eps
        limit = 0.125 + 1.5 * self._luck + self._drift / eps * self._typical / size
        if abs(bias) > limit:
            way = "large" if bias > 0 else "small"
            yield (
                f"Bias: too {way} by {abs(bias):.3g} eps (up to {limit:.3g} allowed), "
                f"as if multiplied by 1 {'+' if bias > 0 else '-'} {abs(bias) * eps:.3g}"
            )

    @cached_property
    def _errors(self) -> Array:
        # float16's subnormals are within common use; those of the wider ranges may be flushed.
        may_flush = self.info.tiny < 1e-30
        flushed = may_flush & (self.actual == 0) & (np.abs(self.exact) < self.info.tiny)
        return np.where(flushed, 0, self.actual - self.exact)

    @cached_property
    def _typical(self) -> float:
        """The size below which an element's error is absolute, since it may have cancelled."""
        return max(root_mean_square(self.exact), self.scale)

    @property
    def _least_step(self) -> float:
        return self.info.tiny * self.info.eps

    @cached_property
    def _step(self) -> float:
        """The usual gap between neighbouring values of the dtype, here."""
        sizes = np.maximum(self.sizes, max(self.info.tiny, self.scale))
        return root_mean_square(np.ldexp(self.info.eps, np.frexp(sizes)[1] - 1))

    @property
    def _drift(self) -> float:
        """The relative error of the arithmetic before the last rounding, in 32 bits or more."""
        step = _FLOAT64_STEP if self.info.bits == 64 else _FLOAT32_STEP
        # A few values say little about their typical size: all of them may have cancelled.
        return step * (4 + math.sqrt(self.terms) / 2) * max(1, 16 / self.exact.size)

    @cached_property
    def _luck(self) -> float:
        """How much of one value's error is left in an average: 1 / sqrt(n), for n that differ.

        Equal values err alike, and small ones hardly count.
        """
        values, counts = np.unique(self.rounded, return_counts=True)
        if not (peak := np.abs(values).max()):
            return 1.0
        weights = counts * np.square(values / peak)
        return float(np.linalg.norm(weights) / weights.sum())
