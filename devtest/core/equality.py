"""``assertEqual`` and its kin: the lenient front on the comparison engine."""

import functools
import unittest
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import torch

from devtest.compare.comparison import CompareOptions, compare
from devtest.compare.handlers import BY_VALUE
from devtest.compare.messages import format_mismatches
from devtest.compare.objects import short_repr
from devtest.compare.tolerance import (
    ToleranceOverride,
    checked_tolerance,
    checked_tolerances,
    given_tolerance,
    is_inexact,
)
from devtest.core.marks import Decorator, Function, Mark, MarkContext, decorator_factory
from devtest.errors import UsageError

__unittest = __tracebackhide__ = True

Message = str | Callable[[str], str] | None

_DEFAULT_RULES = CompareOptions(handlers=BY_VALUE, obeys_floor=True)


class EqualityAssertions(unittest.TestCase):
    precision: float = 0
    """The least ``atol`` of this test's floating comparisons, except with ``atol=0, rtol=0``."""
    rel_tol: float = 0
    """Likewise for ``rtol``."""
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
        """Assert that ``|x - y| <= atol + rtol * |y|`` at every leaf of two values.

        The leaves are tensors, arrays and numbers, in any mix, inside sequences, mappings and
        dataclasses. Anything else must be equal by ``==``. Give both ``atol`` and ``rtol``, or
        neither for the defaults of the dtype. The test's overrides and ``self.precision`` loosen
        either, except that ``atol=0, rtol=0`` stays exact. A ``msg`` string is added to the
        diagnosis; a callable is given the diagnosis and returns the message.
        """
        stricter = exact_device or exact_layout or exact_stride or exact_is_coalesced
        looser = self.precision or self.rel_tol or self._tolerance_overrides
        if atol is rtol is None and equal_nan and exact_dtype and not (stricter or looser):
            rules = _DEFAULT_RULES
        else:
            rules = self._comparison_rules(
                rtol,
                atol,
                nan=bool(equal_nan),
                check_dtype=exact_dtype,
                check_device=exact_device,
                check_layout=exact_layout,
                check_stride=exact_stride,
                check_is_coalesced=exact_is_coalesced,
            )
        comparison = compare(x, y, rules)
        if comparison.total:
            raise self.failureException(self._with_diagnosis(msg, format_mismatches(comparison)))

    def assertNotEqual(  # type: ignore[override]
        self, x: Any, y: Any, msg: Message = None, **options: Any
    ) -> None:
        """Assert that ``assertEqual`` fails on the same arguments."""
        try:
            self.assertEqual(x, y, **options)
        except self.failureException:
            return
        shown = "\n".join(map(short_repr, (x, y)))
        diagnosis = f"The values were expected to differ, but they match:\n{shown}"
        raise self.failureException(self._with_diagnosis(msg, diagnosis))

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
        from devtest.compare.legacy import legacy_compare_tensors

        checks = {"check_dtype": exact_dtype, "check_device": exact_device}
        return legacy_compare_tensors(
            a, b, self._comparison_rules(rtol, atol, nan=equal_nan, **checks)
        )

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
        from devtest.compare.legacy import legacy_compare_scalars

        return legacy_compare_scalars(a, b, self._comparison_rules(rtol, atol, nan=equal_nan))

    def _get_assert_msg(self, msg: object, debug_msg: str | None = None) -> str | None:
        """Put the caller's message on the line after the diagnosis."""
        return debug_msg if msg is None else f"{debug_msg or ''}\n{msg}"

    def _with_diagnosis(self, msg: Message, diagnosis: str) -> str | None:
        if msg is None:
            return diagnosis
        if callable(msg):
            return msg(diagnosis)
        return self._get_assert_msg(msg, diagnosis) if self.longMessage else msg

    def _comparison_rules(
        self, rtol: float | None, atol: float | None, **options: bool
    ) -> CompareOptions:
        if rtol is not None or atol is not None:
            rtol, atol = checked_tolerances(rtol, atol)
        return _rules(
            rtol, atol, self.rel_tol, self.precision, self._tolerance_overrides, **options
        )


@functools.lru_cache(maxsize=256, typed=True)
def _rules(
    rtol: float | None,
    atol: float | None,
    rel_tol: float,
    precision: float,
    overrides: tuple[ToleranceOverride, ...],
    **options: Any,
) -> CompareOptions:
    terms = (
        checked_tolerance(rel_tol, "self.rel_tol"),
        checked_tolerance(precision, "self.precision"),
    )
    # A decorator sets the two attributes, and gets the credit while they are as it left them.
    origins = (o.origin for o in overrides if o.dtype is None and o[:2] == terms)
    own = ToleranceOverride(
        *terms, next(origins, "self.precision" if precision else "self.rel_tol")
    )
    named = tuple(override for override in overrides if override.dtype is not None)
    return CompareOptions(
        handlers=BY_VALUE,
        given=given_tolerance(rtol, atol),
        overrides=(own, *named),
        obeys_floor=True,
        **options,
    )


_ATTRIBUTE = "_devtest_overrides"
_RANKS = {"precisionOverride": 0, "toleranceOverride": 1}


class tol(NamedTuple):
    """One entry of ``toleranceOverride``."""

    atol: float
    rtol: float


@decorator_factory
def precisionOverride(d: Mapping[torch.dtype, float]) -> Mark:
    """Set the least ``atol``, by dtype: ``@precisionOverride({torch.half: 1e-2})``.

    It also raises an ``atol`` that ``assertEqual`` is given, unless that call has both terms at 0.
    In a test with a ``dtype`` argument, that dtype's entry holds for all its floating values.
    Otherwise, and always for integers, an entry holds for values of the dtype that it names.
    """
    return _Loosen("precisionOverride", {dtype: tol(atol, 0) for dtype, atol in _entries(d)})


@decorator_factory
def toleranceOverride(d: Mapping[torch.dtype, tol]) -> Mark:
    """Like ``precisionOverride``, which it beats, with a ``tol(atol, rtol)`` for each dtype."""
    return _Loosen("toleranceOverride", dict(_entries(d)))


def overrides_of(method: object) -> tuple[ToleranceOverride, ...]:
    """Return a resolved test's overrides. One with no dtype is for all floating values."""
    found = getattr(method, _ATTRIBUTE, None)
    if found is None:
        return ()
    ranked = sorted(found, key=lambda entry: entry[0])
    return tuple({override.dtype: override for _, override in ranked}.values())


class _Loosen(Mark):
    def __init__(self, name: str, table: Mapping[torch.dtype, tol]) -> None:
        self._rank = _RANKS[name]
        try:
            self._overrides = [
                ToleranceOverride(
                    checked_tolerance(t.rtol, "rtol"),
                    checked_tolerance(t.atol, "atol"),
                    f"@{name} for {d}",
                    d,
                )
                for d, t in table.items()
            ]
        except (AttributeError, TypeError, ValueError) as error:
            entry = "a number" if name == "precisionOverride" else "a tol(atol, rtol)"
            raise UsageError(f"{error}\nGive {entry} for each dtype.") from None

    def decorators(self, context: MarkContext) -> Iterable[Decorator]:
        dtype, overrides = context.arguments.get("dtype"), self._overrides
        if isinstance(dtype, torch.dtype):
            own = [entry._replace(dtype=None) for entry in overrides if entry.dtype is dtype]
            overrides = own + [o for o in overrides if o.dtype and not is_inexact(o.dtype)]

        def record(function: Function) -> Function:
            ranked = [(self._rank, override) for override in overrides]
            setattr(function, _ATTRIBUTE, (*getattr(function, _ATTRIBUTE, ()), *ranked))
            return function

        return [record] if overrides else []


def _entries(table: object) -> Iterable[tuple[torch.dtype, Any]]:
    if not (isinstance(table, Mapping) and all(isinstance(key, torch.dtype) for key in table)):
        raise UsageError(f"{table!r} is not a dict keyed by dtype.\nWrite {{torch.float32: ...}}.")
    return table.items()
