"""``assert_accurate``: tolerances derived from a result's dtype, instead of tuned by hand."""

import dataclasses
import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

from devtest.compare.comparison import compare, isolated
from devtest.compare.host import Array, has_memory, read, to_host, untraced
from devtest.compare.tolerance import is_inexact
from devtest.errors import UsageError
from devtest.numerics.error_models import EXACT_VALUES, describe_mismatches, root_mean_square
from devtest.tensors.dtype_sets import dtype_name

__unittest = __tracebackhide__ = True

_FLOAT32_ROUNDING = 2.0**-23
# This is many ulps, because a float64 reference has as much rounding error as the result.
_FLOAT64_ROUNDING = 256 * 2.0**-52


def assert_accurate(
    actual: Any, exact: Any, *, terms: int = 4096, scale: float = 0.0, allow_empty: bool = False
) -> None:
    """Assert that a result is as accurate as its dtype allows, given the exact result.

    Three things must be no larger than rounding explains: the error of each element, the root mean
    square of the errors, and their bias. NaNs and infinities must match, and so must integers.

    Args:
        actual: A tensor on any device, an array, or lists, tuples and dicts of them.
        exact: The same computation in float64, on the same inputs that gave ``actual``.
        terms: How many values are summed into one element. A smaller number is stricter.
        scale: The usual magnitude of such results. Pass it if all of them may cancel to much less.
        allow_empty: Accept results that hold no number, because they are empty or all NaN.

    Raises:
        AssertionError: With each condition that failed, and by how much.
        UsageError: If ``exact`` has too little precision, or there is no number to check.

    Example:
        >>> from devtest import assert_accurate
        >>> x = torch.linspace(-3, 3, 200).bfloat16()
        >>> exact = torch.tanh(x.double())
        >>> assert_accurate(torch.tanh(x), exact)
        >>> assert_accurate(torch.tanh(x) * 1.01, exact)  # doctest: +ELLIPSIS
        Traceback (most recent call last):
        AssertionError: The result is not as accurate as bfloat16 allows!
        ...
    """
    if not (terms >= 1 and math.isfinite(terms)):
        raise UsageError(f"`terms` counts the values in a sum, so it cannot be {terms!r}.")
    if not 0 <= scale < math.inf:
        raise UsageError(f"`scale` is a finite magnitude, so it cannot be {scale!r}.")
    failures, has_numbers = [], False
    with isolated(), np.errstate(all="ignore"):
        for result, reference, where in _leaf_pairs(actual, exact, ()):
            if lines := "\n".join(_find_problems(result, reference, terms, scale)):
                headline = f"The result is not as accurate as {dtype_name(result.dtype)} allows!"
                failures.append(f"{headline}{where}\n{lines}")
            has_numbers |= bool((reference == reference).any())
    if failures:
        raise AssertionError("\n\n".join(failures))
    if not (has_numbers or allow_empty):
        raise UsageError(
            "assert_accurate had no number to check: the results are empty or all NaN.\n"
            "Check the inputs, or pass allow_empty=True if that is intended."
        )


def _leaf_pairs(
    actual: Any, exact: Any, path: tuple[str, ...]
) -> Iterator[tuple[torch.Tensor, torch.Tensor, str]]:
    """Yield the matching leaves of two containers, and the text that says where they are."""
    where = f"  At {', '.join(path)}." if path else ""
    if isinstance(actual, Mapping) and isinstance(exact, Mapping):
        if actual.keys() != exact.keys():
            raise AssertionError(f"The keys differ: {list(actual)} != {list(exact)}.{where}")
        for key in actual:
            yield from _leaf_pairs(actual[key], exact[key], (*path, f"key {key!r}"))
    elif isinstance(actual, list | tuple) and isinstance(exact, list | tuple):
        if len(actual) != len(exact):
            raise AssertionError(f"The lengths differ: {len(actual)} != {len(exact)}.{where}")
        for index, pair in enumerate(zip(actual, exact, strict=True)):
            yield from _leaf_pairs(pair[0], pair[1], (*path, f"index {index}"))
    elif not (actual is None and exact is None):
        yield _to_cpu_tensor(actual, "actual", where), _to_cpu_tensor(exact, "exact", where), where


def _to_cpu_tensor(value: Any, role: str, where: str) -> torch.Tensor:
    if isinstance(value, torch.Tensor):
        if value.is_meta or value.is_nested or value.is_quantized:
            raise UsageError(f"`{role}` is a meta, nested or quantized tensor.{where}")
        tensor = untraced(value)
        try:
            tensor = to_host(tensor)
        except (AssertionError, RuntimeError, TypeError) as error:  # Not a failed comparison.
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


def _find_problems(
    result: torch.Tensor, reference: torch.Tensor, terms: int, scale: float
) -> Iterator[str]:
    """Yield a description of each way in which one tensor is not accurate enough."""
    if result.shape != reference.shape:
        yield f"Its shape is {tuple(result.shape)}, and should be {tuple(reference.shape)}."
        return
    if not is_inexact(result.dtype):
        if (comparison := compare(result, reference, EXACT_VALUES)).mismatch_count:
            yield comparison.describe()
        return
    dtype = result.dtype.to_real()
    info = torch.finfo(dtype)
    needed_bits = min(2 * info.bits, 64)
    if is_inexact(reference.dtype) and torch.finfo(reference.dtype.to_real()).bits < needed_bits:
        raise UsageError(
            f"`exact` is {dtype_name(reference.dtype)}, which is too coarse to check a "
            f"{dtype_name(result.dtype)} result.\n"
            "Compute it from inputs widened to float64, and pass it second."
        )
    wide = torch.complex128 if result.is_complex() or reference.is_complex() else torch.float64
    actual, exact = (read(x.to(wide)).reshape(x.shape) for x in (result, reference))
    got, wanted = _real_parts(actual), _real_parts(exact)
    rounded = torch.tensor(wanted, device="cpu").to(dtype).double().numpy()

    def elements(wrong: Array) -> str:
        return describe_mismatches(actual, exact, wrong.any(axis=1).reshape(exact.shape))

    # Within a rounding or two of the largest value, overflow is allowed but not required.
    fraction_of_max = np.abs(wanted) / info.max
    overflows = (fraction_of_max > 1 - 2 * info.eps) & (got == np.copysign(math.inf, wanted))
    in_range = fraction_of_max <= 1 + 2 * info.eps
    checked = in_range & np.isfinite(got)
    same = (got == rounded) | (np.isnan(got) & np.isnan(rounded))
    if (wrong := ~(checked | overflows | same)).any():
        yield f"NaNs, infinities and values beyond {info.max:.6g} must match.\n{elements(wrong)}"
    checked &= ~_is_mask_fill(np.where(checked, wanted, 0), same)
    if not checked.any():
        return

    sizes = np.hypot.reduce(np.abs(np.where(checked, wanted, 0)), axis=1, keepdims=True)
    sizes = np.broadcast_to(sizes, got.shape)[checked]
    rounded = np.nan_to_num(rounded[checked], nan=0, posinf=info.max, neginf=-info.max)
    errors = _ErrorStatistics(got[checked], wanted[checked], rounded, sizes, info, terms, scale)
    wrong[:] = False
    if outliers := errors.outliers():
        headline, wrong[checked] = outliers
        yield f"{headline}\n{elements(wrong)}"
    overall = [*errors.check_rms(), *errors.check_bias()]
    yield from overall
    if overall and not outliers:
        wrong[checked] = errors.actual != rounded
        yield f"Of the elements that are not correctly rounded:\n{elements(wrong)}"
    if outliers or overall:
        name = dtype_name(result.dtype)
        yield f"Allowed for: sums of {terms} terms.  One eps of {name} is {info.eps:.3g}."


def _real_parts(values: Array) -> Array:
    """Return a row for each element: its value, or its real and imaginary parts."""
    return values.ravel().view(np.float64).reshape(-1, values.itemsize // 8)


def _is_mask_fill(exact: Array, same: Array) -> Array:
    """Mark fill values such as attention's -1e9, whose size would hide every other error."""
    lowest = exact.min(initial=0)
    fill: Array = (exact == lowest) & same
    return fill & bool(lowest <= -1e4 and np.abs(exact[~fill]).max(initial=0) < -lowest / 100)


@dataclasses.dataclass(eq=False)
class _ErrorStatistics:
    """The three conditions of ``assert_accurate``, on finite real values."""

    actual: Array
    exact: Array
    rounded: Array
    sizes: Array
    """The magnitude of each exact value, or of the complex number that it is part of."""
    info: torch.finfo
    terms: int
    scale: float

    def __post_init__(self) -> None:
        info = self.info
        # float16's subnormals are in common use. Those of other dtypes may be flushed to zero.
        flushed = (info.tiny < 1e-30) & (self.actual == 0) & (np.abs(self.exact) < info.tiny)
        self._errors = np.where(flushed, 0, self.actual - self.exact)
        self._exact_rms = root_mean_square(self.exact)
        # Below this size an element's error counts as absolute, since its terms may have cancelled.
        self._typical = max(self._exact_rms, self.scale)
        # The relative error of the arithmetic before the last rounding, in 32 bits or more.
        rounding = _FLOAT64_ROUNDING if info.bits == 64 else _FLOAT32_ROUNDING
        # With only a few values, all may be small through cancellation, so allow more error.
        margin = max(1, 16 / self.exact.size)
        self._accumulated_error = rounding * (4 + math.sqrt(self.terms) / 2) * margin
        self._sampling_error = _sampling_error(self.rounded)

    def outliers(self) -> tuple[str, Array] | None:
        """Return a description and a mask of the elements whose own error is too large, if any."""
        eps = self.info.eps
        units = eps * self.sizes + eps * self._typical + eps * self.info.tiny
        limit = 2 + 2 * self._accumulated_error / eps
        in_eps = np.abs(self._errors) / units
        if (worst := in_eps.max()) <= limit:
            return None
        return f"Worst element: off by {worst:.3g} eps (up to {limit:.3g} allowed)", in_eps > limit

    def check_rms(self) -> Iterator[str]:
        """Yield a problem if the root mean square error is well above that of one rounding."""
        unit = self.info.eps * max(self._typical, self.info.tiny)
        rms = root_mean_square(self._errors) / unit
        # The typical gap between adjacent values of the dtype, at the size of these results.
        sizes = np.maximum(self.sizes, max(self.info.tiny, self.scale))
        gap = root_mean_square(np.ldexp(self.info.eps, np.frexp(sizes)[1] - 1))
        rounding = (2.5 + 4 * self._sampling_error) * (gap / unit / math.sqrt(12))
        limit = rounding + self._accumulated_error * self._typical / unit
        if rms > limit:
            yield f"Root mean square error: {rms:.3g} eps (up to {limit:.3g} allowed)"

    def check_bias(self) -> Iterator[str]:
        """Yield a problem if the errors have one sign, as after a wrong factor or truncation."""
        size, eps = self._exact_rms, self.info.eps
        if size <= self.info.tiny:
            return
        beyond_rounding = (self._errors - (self.rounded - self.exact)) / size
        bias = np.mean(beyond_rounding * (self.exact / size)) / eps
        accumulated = self._accumulated_error / eps * self._typical / size
        limit = 0.125 + 1.5 * self._sampling_error + accumulated
        if abs(bias) > limit:
            way, sign = ("large", "+") if bias > 0 else ("small", "-")
            yield (
                f"Bias: too {way} by {abs(bias):.3g} eps (up to {limit:.3g} allowed), "
                f"as if multiplied by 1 {sign} {abs(bias) * eps:.3g}"
            )


def _sampling_error(rounded: Array) -> float:
    """Return the factor by which averaging over all the values reduces a random rounding error.

    That is 1 / sqrt(n) for n similar values. Equal values count as one, since they have the same
    error, and small values count less.
    """
    values, counts = np.unique(rounded, return_counts=True)
    if not (peak := np.abs(values).max()):
        return 1.0
    weights = counts * np.square(values / peak)
    return float(np.linalg.norm(weights) / weights.sum())
