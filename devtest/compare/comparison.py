"""``compare``, its options, and the state that it keeps while it walks two values."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from devtest._base.running_test import RunningTest, ToleranceOverride
from devtest._compat.torch_ops import (
    dispatch_mode_depth,
    exclude_from_compile,
    in_func_transform,
    modes_and_transforms_suspended,
)
from devtest.compare.fast_path import all_true
from devtest.compare.host import SMALLEST_DENORMAL, denormals_are_flushed, denormals_preserved
from devtest.compare.mismatch import LeafPath, Mismatch, OtherMismatch
from devtest.compare.tolerance import NanRule, Tolerance, default_tolerance, is_inexact

Handler = Callable[["Comparison", Any, Any, LeafPath], None]

MAX_REPORTED = 10


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class CompareOptions:
    """The options of a comparison. ``assertEqual`` and ``assert_close`` differ only in these."""

    handlers: Mapping[tuple[type, type], Handler]
    """The function that compares each pair of types."""
    explicit_tolerance: Tolerance | None = None
    """The tolerance that the call specifies, which replaces the dtype's default."""
    overrides: tuple[ToleranceOverride, ...] = ()
    uses_tolerance_floor: bool = False
    """Whether an expectations file may loosen the tolerance, as it does in a test's assertions."""
    nan: NanRule = True
    check_dtype: bool = True
    check_device: bool = False
    check_layout: bool = False
    check_stride: bool = False
    check_is_coalesced: bool = False
    check_sparse_structure: bool = False
    """Whether sparse tensors must store the same entries, and not only have the same values."""
    _tolerances: dict[Any, Tolerance] = dataclasses.field(default_factory=dict, init=False)

    def tolerance(
        self, first: torch.dtype, second: torch.dtype, tensor_dtype: torch.dtype | None = None
    ) -> Tolerance:
        """Return the tolerance between values of two dtypes.

        When a tensor is compared with a number, an override may also match ``tensor_dtype``.
        """
        key = first, second, tensor_dtype
        try:
            found = self._tolerances[key]
        except KeyError:
            found = self._tolerances[key] = self._with_overrides(*key)
        floor = RunningTest.current.tolerance_floor
        if floor and self.uses_tolerance_floor and (is_inexact(first) or is_inexact(second)):
            rtol, atol, origin, _ = floor
            if rtol >= found.rtol or atol >= found.atol:
                return Tolerance(max(rtol, found.rtol), max(atol, found.atol), origin)
        return found

    def _with_overrides(
        self, first: torch.dtype, second: torch.dtype, tensor_dtype: torch.dtype | None
    ) -> Tolerance:
        dtypes = first, second, tensor_dtype
        found = self.explicit_tolerance or default_tolerance(first, second)
        if torch.bool in dtypes or (self.explicit_tolerance and found.is_exact):
            return found
        for rtol, atol, origin, dtype in self.overrides:
            applies = dtype in dtypes if dtype else is_inexact(first) or is_inexact(second)
            if applies and (rtol > found.rtol or atol > found.atol):
                found = Tolerance(max(rtol, found.rtol), max(atol, found.atol), origin)
        return found


class Comparison:
    """One walk over two values. Handlers call ``visit`` on the parts, and ``report`` mismatches.

    The initial state is in class attributes, which makes an instance cheap to create.
    """

    mismatches: tuple[Mismatch, ...] = ()
    """The first ``MAX_REPORTED`` mismatches, in the order in which they were found."""
    mismatch_count = 0
    """The number of mismatches, including those that were not kept."""
    open_containers: set[tuple[int, int]] | None = None
    unread_results: list[torch.Tensor] | None = None
    """Boolean tensors that a device is still computing. If one is False, the walk is repeated."""

    def __init__(self, options: CompareOptions, defer_sync: bool = True) -> None:
        self.options, self.defer_sync = options, defer_sync

    def visit(self, actual: Any, expected: Any, path: LeafPath) -> None:
        """Compare two values with the handler for their types."""
        self.options.handlers[type(actual), type(expected)](self, actual, expected, path)

    def report(self, mismatch: Mismatch) -> None:
        self.mismatch_count += 1
        if self.mismatch_count <= MAX_REPORTED:
            self.mismatches += (mismatch,)

    def report_other(self, path: LeafPath, headline: str, detail: str = "") -> None:
        self.report(OtherMismatch(path, headline, detail))

    def read_or_defer(self, flag: torch.Tensor) -> bool:
        """Read a device's result. With ``defer_sync``, assume True and check it after the walk."""
        if not self.defer_sync:
            return bool(flag)
        self.unread_results = self.unread_results or []
        self.unread_results.append(flag)
        return True

    def check_equal(self, attribute: str, actual: object, expected: object, path: LeafPath) -> bool:
        """Return whether two values of an attribute are equal, and report it if they are not."""
        if actual == expected:
            return True
        headline = f"The values for attribute '{attribute}' do not match: {actual} != {expected}."
        self.report_other(path, headline)
        return False

    def describe(self) -> str:
        """Describe the mismatches that were kept, and count the rest."""
        if not denormals_are_flushed():  # Entering the context is too slow to do it every time.
            return self._describe()
        with denormals_preserved():
            return self._describe()

    def _describe(self) -> str:
        if self.mismatch_count == 1:
            return self.mismatches[0].describe()
        parts = [mismatch.describe() for mismatch in self.mismatches]
        if omitted := self.mismatch_count - len(parts):
            parts.append(f"... and {omitted} more, of {self.mismatch_count} mismatches in all.")
        return "\n\n".join(parts)


@contextlib.contextmanager
def isolated() -> Iterator[None]:
    """Suspend the test's dispatch modes, function transforms and flushing of denormals."""
    with denormals_preserved(), modes_and_transforms_suspended():
        yield


def compare(
    actual: Any, expected: Any, options: CompareOptions, is_isolated: bool = False
) -> Comparison:
    """Walk two values and return the comparison. They match if its ``mismatch_count`` is 0."""
    # `not SMALLEST_DENORMAL` is denormals_are_flushed(), inlined for speed.
    if not is_isolated and (dispatch_mode_depth() or in_func_transform() or not SMALLEST_DENORMAL):
        with isolated():
            return compare(actual, expected, options, is_isolated=True)
    comparison = Comparison(options)
    try:
        # This is comparison.visit(), inlined for speed.
        options.handlers[type(actual), type(expected)](comparison, actual, expected, None)
        if comparison.unread_results and not all_true(comparison.unread_results):
            comparison = Comparison(options, defer_sync=False)
            comparison.visit(actual, expected, None)
    except AssertionError as error:  # From torch or a subclass. It is not a mismatch.
        raise RuntimeError(f"The values could not be compared: {error}") from error
    return comparison


exclude_from_compile(compare)
