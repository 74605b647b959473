"""The rules of a comparison, and its state while it walks two values."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from devtest._base.running_test import RunningTest
from devtest._compat.torch_ops import (
    count_dispatch_modes,
    exclude_from_compile,
    in_func_transform,
    modes_and_transforms_suspended,
)
from devtest.compare import host
from devtest.compare.fast_path import all_true
from devtest.compare.host import SMALLEST_DENORMAL
from devtest.compare.mismatch import LeafPath, Mismatch, OtherMismatch
from devtest.compare.tolerance import (
    NanRule,
    Tolerance,
    ToleranceOverride,
    default_tolerance,
    is_inexact,
    loosened,
)

Handler = Callable[["Comparison", Any, Any, LeafPath], None]

MOST_REPORTED = 10


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class CompareOptions:
    """Everything in which ``assertEqual``, ``assert_close`` and their options differ."""

    handlers: Mapping[tuple[type, type], Handler]
    """Which function compares which pair of types."""
    given: Tolerance | None = None
    overrides: tuple[ToleranceOverride, ...] = ()
    obeys_floor: bool = False
    """True for the comparisons that a test makes, and False for devtest's own exact checks."""
    nan: NanRule = True
    check_dtype: bool = True
    check_device: bool = False
    check_layout: bool = False
    check_stride: bool = False
    check_is_coalesced: bool = False
    check_sparse_structure: bool = False
    _tolerances: dict[Any, Tolerance] = dataclasses.field(default_factory=dict, init=False)

    def tolerance(
        self, first: torch.dtype, second: torch.dtype, holder: torch.dtype | None = None
    ) -> Tolerance:
        """Return the tolerance between values of two dtypes."""
        key = first, second, holder
        found = self._tolerances.get(key)
        if found is None:
            found = self.given or default_tolerance(first, second)
            if not (self.given and self.given.is_exact):
                found = loosened(found, self.overrides, *key)
            self._tolerances[key] = found
        floor = RunningTest.current.tolerance_floor
        if floor and self.obeys_floor and (is_inexact(first) or is_inexact(second)):
            rtol, atol, origin = floor
            if rtol >= found.rtol or atol >= found.atol:
                return Tolerance(max(rtol, found.rtol), max(atol, found.atol), origin)
        return found


class Comparison:
    """One walk over two values. Handlers call ``visit`` on the parts, and ``report`` mismatches.

    Most walks end at their first leaf with nothing to note, so all state starts on the class.
    """

    mismatches: tuple[Mismatch, ...] = ()
    """The first few, in the order met."""
    total = 0
    open_containers: set[tuple[int, int]] | None = None
    promises: list[torch.Tensor] | None = None
    """Flags that a device is still computing. If one is False, the walk must be redone."""

    def __init__(self, rules: CompareOptions, patient: bool = True) -> None:
        self.rules, self.patient = rules, patient

    def visit(self, actual: Any, expected: Any, path: LeafPath) -> None:
        self.rules.handlers[type(actual), type(expected)](self, actual, expected, path)

    def report(self, mismatch: Mismatch) -> None:
        self.total += 1
        if self.total <= MOST_REPORTED:
            self.mismatches += (mismatch,)

    def relies_on(self, flag: torch.Tensor) -> bool:
        """Take a device's flag as true for now if this walk is patient, or else wait for it."""
        if not self.patient:
            return bool(flag)
        self.promises = self.promises or []
        self.promises.append(flag)
        return True

    def agree(self, attribute: str, actual: object, expected: object, path: LeafPath) -> bool:
        """Say whether two values of an attribute are equal, and report it if they are not."""
        if actual == expected:
            return True
        headline = f"The values for attribute '{attribute}' do not match: {actual} != {expected}."
        self.report(OtherMismatch(path, headline))
        return False


@contextlib.contextmanager
def isolated() -> Iterator[None]:
    """Suspend the test's dispatch modes, function transforms and flushing of denormals."""
    with host.denormals_preserved(), modes_and_transforms_suspended():
        yield


def compare(
    actual: Any, expected: Any, rules: CompareOptions, is_isolated: bool = False
) -> Comparison:
    """Walk two values and return the finished comparison. They match if ``total`` is 0."""
    if not is_isolated and (count_dispatch_modes() or in_func_transform() or not SMALLEST_DENORMAL):
        with isolated():
            return compare(actual, expected, rules, is_isolated=True)
    comparison = Comparison(rules)
    try:
        rules.handlers[type(actual), type(expected)](comparison, actual, expected, None)
        if comparison.promises and not all_true(comparison.promises):
            comparison = Comparison(rules, patient=False)
            comparison.visit(actual, expected, None)
    except AssertionError as error:  # It would pass for a verdict, in assertNotEqual above all.
        raise RuntimeError(f"The values could not be compared: {error}") from error
    return comparison


exclude_from_compile(compare)
