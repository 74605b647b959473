"""``assertEqual`` and its kin: the lenient front on the comparison engine."""

import functools
import unittest
from collections.abc import Callable
from typing import Any

import torch

from devtest.compare.comparison import Rules, compare
from devtest.compare.handlers import BY_VALUE
from devtest.compare.objects import brief
from devtest.compare.tolerance import Override, amount, checked_terms, given_tolerance
from devtest.compare.wording import describe

__unittest = __tracebackhide__ = True

Message = str | Callable[[str], str] | None

_DEFAULT_RULES = Rules(handlers=BY_VALUE, obeys_floor=True)


class EqualityAssertions(unittest.TestCase):
    precision: float = 0
    """The least ``atol`` of this test's floating comparisons, except with ``atol=0, rtol=0``."""
    rel_tol: float = 0
    """Likewise for ``rtol``."""
    _tolerance_overrides: tuple[Override, ...] = ()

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
            raise self.failureException(self._with_diagnosis(msg, describe(comparison)))

    def assertNotEqual(  # type: ignore[override]
        self, x: Any, y: Any, msg: Message = None, **options: Any
    ) -> None:
        """Assert that ``assertEqual`` fails on the same arguments."""
        try:
            self.assertEqual(x, y, **options)
        except self.failureException:
            return
        shown = "\n".join(map(brief, (x, y)))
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
        from devtest.compare.verdict_pairs import judge_tensors

        checks = {"check_dtype": exact_dtype, "check_device": exact_device}
        return judge_tensors(a, b, self._comparison_rules(rtol, atol, nan=equal_nan, **checks))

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
        from devtest.compare.verdict_pairs import judge_scalars

        return judge_scalars(a, b, self._comparison_rules(rtol, atol, nan=equal_nan))

    def _get_assert_msg(self, msg: object, debug_msg: str | None = None) -> str | None:
        """Put the caller's message on the line after the diagnosis."""
        return debug_msg if msg is None else f"{debug_msg or ''}\n{msg}"

    def _with_diagnosis(self, msg: Message, diagnosis: str) -> str | None:
        if msg is None:
            return diagnosis
        if callable(msg):
            return msg(diagnosis)
        return self._get_assert_msg(msg, diagnosis) if self.longMessage else msg

    def _comparison_rules(self, rtol: float | None, atol: float | None, **options: bool) -> Rules:
        if rtol is not None or atol is not None:
            rtol, atol = checked_terms(rtol, atol)
        return _rules(
            rtol, atol, self.rel_tol, self.precision, self._tolerance_overrides, **options
        )


@functools.lru_cache(maxsize=256, typed=True)
def _rules(
    rtol: float | None,
    atol: float | None,
    rel_tol: float,
    precision: float,
    overrides: tuple[Override, ...],
    **options: Any,
) -> Rules:
    terms = amount(rel_tol, "self.rel_tol"), amount(precision, "self.precision")
    # A decorator sets the two attributes, and gets the credit while they are as it left them.
    origins = (o.origin for o in overrides if o.dtype is None and o[:2] == terms)
    own = Override(*terms, next(origins, "self.precision" if precision else "self.rel_tol"))
    named = tuple(override for override in overrides if override.dtype is not None)
    return Rules(
        handlers=BY_VALUE,
        given=given_tolerance(rtol, atol),
        overrides=(own, *named),
        obeys_floor=True,
        **options,
    )
