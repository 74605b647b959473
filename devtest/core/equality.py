"""``assertEqual``, and the decorators that loosen its tolerances for one test."""

import functools
import unittest
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import torch

from devtest._base.running_test import ToleranceOverride
from devtest.compare.comparison import CompareOptions, compare
from devtest.compare.handlers import BY_VALUE
from devtest.compare.legacy import legacy_compare_scalars, legacy_compare_tensors
from devtest.compare.objects import short_repr
from devtest.compare.tolerance import Tolerance, checked_tolerance, given_tolerance, is_inexact
from devtest.core.marks import Decorator, Function, Mark, MarkContext, decorator_factory
from devtest.errors import UsageError

__unittest = __tracebackhide__ = True

Message = str | Callable[[str], str] | None

_make_options = functools.partial(CompareOptions, handlers=BY_VALUE, uses_tolerance_floor=True)
_DEFAULT_OPTIONS = _make_options()
_OVERRIDES = "_devtest_overrides"
"""The attribute in which tolerance marks leave a test's overrides, each with a priority."""


class EqualityAssertions(unittest.TestCase):
    """The assertions of ``TestCase`` that compare values within a tolerance."""

    precision: float = 0
    """A lower bound on ``atol`` for floating-point values. ``atol=0, rtol=0`` ignores it."""
    rel_tol: float = 0
    """A lower bound on ``rtol``, which works like ``precision``."""
    _tolerance_overrides: tuple[ToleranceOverride, ...] = ()

    def assertEqual(
        self,
        x: Any,
        y: Any,
        msg: Message = None,
        *,
        atol: float | None = None,
        rtol: float | None = None,
        equal_nan: bool = True,
        exact_dtype: bool = True,
        exact_device: bool = False,
        exact_layout: bool = False,
        exact_stride: bool = False,
        exact_is_coalesced: bool = False,
    ) -> None:
        """Assert that two values are equal within a tolerance: ``|x - y| <= atol + rtol * |y|``.

        The values may be tensors, NumPy arrays and numbers, in any mix, inside sequences, mappings
        and dataclasses. Anything else is compared with ``==``. ``precisionOverride``,
        ``toleranceOverride``, ``self.precision`` and ``self.rel_tol`` loosen the tolerance, whether
        it is given or not, except that ``atol=0, rtol=0`` stays exact.

        Args:
            x: The actual value.
            y: The expected value.
            msg: A string to add to the description of the mismatch, or a function that takes that
                description and returns the message.
            atol: The absolute tolerance. Give both ``atol`` and ``rtol``, or neither for the
                defaults of the dtype.
            rtol: The relative tolerance.
            equal_nan: Whether NaN equals NaN.
            exact_dtype: Whether tensors must have the same dtype.
            exact_device: Whether tensors must be on the same device.
            exact_layout: Whether tensors must have the same layout, such as strided or COO.
            exact_stride: Whether tensors must have the same strides.
            exact_is_coalesced: Whether COO tensors must agree in ``is_coalesced()``.

        Raises:
            AssertionError: If the values differ. It says where, and by how much.

        Example:
            >>> import torch, devtest
            >>> self = devtest.TestCase()
            >>> self.assertEqual({"loss": torch.tensor(0.1) * 3}, {"loss": 0.3})
            >>> self.assertEqual(torch.tensor([1.0, 2.0]), [1.0, 2.05], atol=0.1, rtol=0)
            >>> self.assertEqual(torch.ones(2), torch.zeros(2))  # doctest: +ELLIPSIS
            Traceback (most recent call last):
            AssertionError: Tensor-likes are not close!...
        """
        stricter = exact_device or exact_layout or exact_stride or exact_is_coalesced
        looser = self.precision or self.rel_tol or self._tolerance_overrides
        if atol is None and rtol is None and equal_nan and exact_dtype and not (stricter or looser):
            options = _DEFAULT_OPTIONS
        else:
            options = self._compare_options(
                rtol,
                atol,
                nan=bool(equal_nan),
                check_dtype=exact_dtype,
                check_device=exact_device,
                check_layout=exact_layout,
                check_stride=exact_stride,
                check_is_coalesced=exact_is_coalesced,
            )
        comparison = compare(x, y, options)
        if comparison.mismatch_count:
            raise self.failureException(self._failure_message(msg, comparison.describe()))

    def assertNotEqual(  # type: ignore[override]
        self, x: Any, y: Any, msg: Message = None, **options: Any
    ) -> None:
        """Assert that ``assertEqual`` fails on the same arguments.

        Args:
            x: The actual value.
            y: The value that it must differ from.
            msg: As in ``assertEqual``.
            **options: The keyword arguments of ``assertEqual``.
        """
        try:
            self.assertEqual(x, y, **options)
        except self.failureException:
            return
        shown = "\n".join(map(short_repr, (x, y)))
        description = f"The values were expected to differ, but they match:\n{shown}"
        raise self.failureException(self._failure_message(msg, description))

    def _compareTensors(
        self,
        a: torch.Tensor,
        b: torch.Tensor,
        *,
        rtol: float | None = None,
        atol: float | None = None,
        equal_nan: bool = True,
        exact_dtype: bool = True,
        exact_device: bool = False,
    ) -> tuple[bool, str | None]:
        """Return whether two tensors match, and if they do not, why."""
        checks = {"nan": equal_nan, "check_dtype": exact_dtype, "check_device": exact_device}
        return legacy_compare_tensors(a, b, self._compare_options(rtol, atol, **checks))

    def _compareScalars(
        self,
        a: complex,
        b: complex,
        *,
        rtol: float | None = None,
        atol: float | None = None,
        equal_nan: bool = True,
    ) -> tuple[bool, str | None]:
        """Return whether two numbers match, and if they do not, why."""
        return legacy_compare_scalars(a, b, self._compare_options(rtol, atol, nan=equal_nan))

    def _get_assert_msg(self, msg: object, debug_msg: str | None = None) -> str | None:
        """Put the caller's message on the line after the description of the mismatch."""
        return debug_msg if msg is None else f"{debug_msg or ''}\n{msg}"

    def _failure_message(self, msg: Message, description: str) -> str | None:
        if msg is None:
            return description
        if callable(msg):
            return msg(description)
        return self._get_assert_msg(msg, description) if self.longMessage else msg

    def _compare_options(
        self, rtol: float | None, atol: float | None, **checks: bool
    ) -> CompareOptions:
        given, overrides = given_tolerance(rtol, atol), self._tolerance_overrides
        return _cached_options(given, self.rel_tol, self.precision, overrides, **checks)


@functools.lru_cache(maxsize=256, typed=True)
def _cached_options(
    given: Tolerance | None,
    rel_tol: float,
    precision: float,
    overrides: tuple[ToleranceOverride, ...],
    **checks: Any,
) -> CompareOptions:
    rtol = checked_tolerance(rel_tol, "self.rel_tol")
    atol = checked_tolerance(precision, "self.precision")
    # A tolerance decorator sets self.precision and self.rel_tol. If they still have its values,
    # name the decorator as the origin.
    origins = (o.origin for o in overrides if (o.rtol, o.atol, o.dtype) == (rtol, atol, None))
    origin = next(origins, "self.precision" if precision else "self.rel_tol")
    by_dtype = [override for override in overrides if override.dtype is not None]
    overrides = (ToleranceOverride(rtol, atol, origin), *by_dtype)
    return _make_options(explicit_tolerance=given, overrides=overrides, **checks)


class tol(NamedTuple):
    """The tolerances for one dtype in ``toleranceOverride``.

    Args:
        atol: The absolute tolerance.
        rtol: The relative tolerance.
    """

    atol: float
    rtol: float


@decorator_factory
def precisionOverride(d: Mapping[torch.dtype, float]) -> Mark:
    """Set a lower bound on the ``atol`` of a test's ``assertEqual`` calls, by dtype.

    It also raises an ``atol`` that is given in the call, except in ``atol=0, rtol=0``. In a test
    that has a ``dtype`` argument, the entry for that dtype applies to all floating-point values.
    In other tests, and always for integers, an entry applies only to values of its own dtype.

    Args:
        d: The ``atol`` for each dtype, such as ``{torch.half: 1e-2}``.
    """
    table = {dtype: tol(atol, 0) for dtype, atol in _keyed_by_dtype(d).items()}
    return _ToleranceMark("precisionOverride", table, "a number", priority=0)


@decorator_factory
def toleranceOverride(d: Mapping[torch.dtype, tol]) -> Mark:
    """Like ``precisionOverride``, but set ``rtol`` too. If a test has both, this one wins.

    Args:
        d: The tolerances for each dtype, such as ``{torch.half: tol(atol=1e-2, rtol=1e-3)}``.
    """
    return _ToleranceMark("toleranceOverride", _keyed_by_dtype(d), "a tol(atol, rtol)", priority=1)


def overrides_of(method: object) -> tuple[ToleranceOverride, ...]:
    """Return the overrides that marks have applied. With no dtype, one covers all floats."""
    if not (entries := getattr(method, _OVERRIDES, ())):
        return ()
    by_priority = sorted(entries, key=lambda entry: entry[0])
    return tuple({override.dtype: override for _, override in by_priority}.values())


class _ToleranceMark(Mark):
    def __init__(
        self, name: str, table: Mapping[torch.dtype, tol], value_form: str, priority: int
    ) -> None:
        self._priority, self._overrides = priority, []
        for dtype, entry in table.items():
            try:
                terms = checked_tolerance(entry.rtol, "rtol"), checked_tolerance(entry.atol, "atol")
            except (AttributeError, TypeError, ValueError) as error:
                raise UsageError(f"{error}\nGive {value_form} for each dtype.") from None
            self._overrides.append(ToleranceOverride(*terms, f"@{name} for {dtype}", dtype))

    def decorators(self, context: MarkContext) -> Iterable[Decorator]:
        dtype, overrides = context.arguments.get("dtype"), self._overrides
        if isinstance(dtype, torch.dtype):
            own = [entry._replace(dtype=None) for entry in overrides if entry.dtype is dtype]
            overrides = own + [o for o in overrides if o.dtype and not is_inexact(o.dtype)]

        def attach(function: Function) -> Function:
            entries = [(self._priority, override) for override in overrides]
            setattr(function, _OVERRIDES, (*getattr(function, _OVERRIDES, ()), *entries))
            return function

        return [attach] if overrides else []


def _keyed_by_dtype(table: object) -> Mapping[torch.dtype, Any]:
    if not (isinstance(table, Mapping) and all(isinstance(key, torch.dtype) for key in table)):
        raise UsageError(f"{table!r} is not a dict keyed by dtype.\nWrite {{torch.float32: ...}}.")
    return table
