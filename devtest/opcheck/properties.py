"""Checking a random or non-unique result with an ``OpInfo``'s ``verify`` function."""

import contextvars
import traceback
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from devtest.numerics.error_models import root_mean_square

_RTOL = contextvars.ContextVar("rtol", default=1e-11)


def assert_near(actual: Any, expected: Any, slack: float = 1.0) -> None:
    """Assert that two arrays agree as closely as the dtype under test allows.

    Use it inside an ``OpInfo``'s ``verify``, which gets float64 arrays whatever the dtype under
    test. Elsewhere it uses the tolerance of float64. The allowed error is relative to the size of
    each element plus the root mean square of the nonzero elements of ``expected``.

    Args:
        actual: An array that is computed from the operator's result.
        expected: An array or a number, which is broadcast to the shape of ``actual``.
        slack: A factor on the allowed error.

    Raises:
        AssertionError: If an element differs by more than that.
    """
    actual = np.asarray(actual)
    expected = np.broadcast_to(expected, actual.shape) + 0.0
    allowed = slack * _RTOL.get() * (np.abs(expected) + root_mean_square(expected[expected != 0]))
    wrong = ~(np.abs(actual - expected) <= allowed + 1e-37) & (actual != expected)
    if wrong.any():
        first = tuple(map(int, np.argwhere(wrong)[0]))
        raise AssertionError(
            f"{wrong.sum()} of {wrong.size} elements differ. At index {first} there is "
            f"{actual[first]:.9g} instead of {expected[first]:.9g}."
        )


def find_violation(
    verify: Callable[..., Any], outputs: Sequence[Any], arguments: tuple[Any, Any], rtol: float
) -> str | None:
    """Describe how the outputs fail ``verify``, or return None. ``assert_near`` uses ``rtol``."""
    args, kwargs = arguments
    token = _RTOL.set(rtol)
    try:
        verdict = verify(outputs[0] if len(outputs) == 1 else tuple(outputs), *args, **kwargs)
    except Exception as error:
        return f"The result lacks its defining property: {_describe_with_source(error)}"
    finally:
        _RTOL.reset(token)
    return None if verdict is None or np.all(verdict) else "verify() says that the result is wrong."


def _describe_with_source(error: Exception) -> str:
    """Describe an error with the line that raised it, since a bare ``assert`` has no message."""
    frames = [f for f in traceback.extract_tb(error.__traceback__) if f.filename != __file__]
    location = f"`{frames[0].line}` in {frames[0].name}. " if frames else ""
    kind = "" if isinstance(error, AssertionError) else f"{type(error).__name__}: "
    return f"{location}{kind}{error}".strip()
