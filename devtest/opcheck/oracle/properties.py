"""Judging a random or non-unique result by the property that defines it."""

import contextvars
import traceback
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from devtest.numerics.error_models import root_mean_square

_UNIT = contextvars.ContextVar("unit", default=1e-11)


def assert_near(actual: Any, expected: Any, slack: float = 1.0) -> None:
    """Inside an ``OpInfo``'s ``verify``, assert that two arrays agree as the dtype in use allows.

    The error is set against each element's size plus the typical size of ``expected``, to which a
    number or a smaller array is broadcast.
    """
    actual = np.asarray(actual)
    expected = np.broadcast_to(expected, actual.shape) + 0.0
    allowed = slack * _UNIT.get() * (np.abs(expected) + root_mean_square(expected[expected != 0]))
    wrong = ~(np.abs(actual - expected) <= allowed + 1e-37) & (actual != expected)
    if wrong.any():
        first = tuple(map(int, np.argwhere(wrong)[0]))
        raise AssertionError(
            f"{wrong.sum()} of {wrong.size} elements are off. At {first} there is "
            f"{actual[first]:.9g}, where {expected[first]:.9g} is due."
        )


def property_objection(
    verify: Callable[..., Any],
    outputs: Sequence[Any],
    arguments: tuple[tuple[Any, ...], dict[str, Any]],
    unit: float,
) -> str | None:
    """Describe how the outputs fail ``verify``, if they do."""
    args, kwargs = arguments
    token = _UNIT.set(unit)
    try:
        verdict = verify(outputs[0] if len(outputs) == 1 else tuple(outputs), *args, **kwargs)
    except Exception as error:
        return f"The result lacks its defining property: {_described(error)}"
    finally:
        _UNIT.reset(token)
    return None if verdict is None or np.all(verdict) else "verify() says that the result is wrong."


def _described(error: Exception) -> str:
    """A bare ``assert`` has no message, so its place and source stand in."""
    frames = [f for f in traceback.extract_tb(error.__traceback__) if f.filename != __file__]
    place = f"`{frames[0].line}` in {frames[0].name}. " if frames else ""
    kind = "" if isinstance(error, AssertionError) else f"{type(error).__name__}: "
    return f"{place}{kind}{error}".strip()
