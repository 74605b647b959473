"""Decorators that loosen the tolerances of one test."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch

from devtest.compare.tolerance import Override, amount, is_inexact
from devtest.core.marks import Context, Decorator, Function, Mark, factory
from devtest.errors import UsageError

_ATTRIBUTE = "_devtest_overrides"
_RANKS = {"precisionOverride": 0, "toleranceOverride": 1}


class tol(NamedTuple):
    """One entry of ``toleranceOverride``."""

    atol: float
    rtol: float


@factory
def precisionOverride(d: Mapping[torch.dtype, float]) -> Mark:
    """Set the least ``atol``, by dtype: ``@precisionOverride({torch.half: 1e-2})``.

    It also raises an ``atol`` that ``assertEqual`` is given, unless that call has both terms at 0.
    In a test with a ``dtype`` argument, that dtype's entry holds for all its floating values.
    Otherwise, and always for integers, an entry holds for values of the dtype that it names.
    """
    return _Loosen("precisionOverride", {dtype: tol(atol, 0) for dtype, atol in _entries(d)})


@factory
def toleranceOverride(d: Mapping[torch.dtype, tol]) -> Mark:
    """Like ``precisionOverride``, which it beats, with a ``tol(atol, rtol)`` for each dtype."""
    return _Loosen("toleranceOverride", dict(_entries(d)))


def overrides_of(method: object) -> tuple[Override, ...]:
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
                Override(amount(t.rtol, "rtol"), amount(t.atol, "atol"), f"@{name} for {d}", d)
                for d, t in table.items()
            ]
        except (AttributeError, TypeError, ValueError) as error:
            entry = "a number" if name == "precisionOverride" else "a tol(atol, rtol)"
            raise UsageError(f"{error}\nGive {entry} for each dtype.") from None

    def decorators(self, context: Context) -> Iterable[Decorator]:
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
