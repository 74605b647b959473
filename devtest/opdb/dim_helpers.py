"""Helpers that give NumPy references torch's rules for ``dim``, ``keepdim`` and ``dtype``."""

from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from devtest.opinfo.info import Function


def require(condition: object, what: str = "valid arguments") -> None:
    """Raise ``ValueError`` for an input that NumPy would accept but torch rejects."""
    if not condition:
        raise ValueError(f"The operator needs {what}.")


def axes_of(x: Any, dim: Any) -> tuple[int, ...]:
    """Return the axes that ``dim`` selects. Empty means all, and a scalar accepts 0 and -1."""
    named = () if dim is None else normalize_axis_tuple(dim, max(x.ndim, 1))
    return tuple(named) if named and x.ndim else tuple(range(x.ndim))


def to_accumulation_dtype(x: Any, dtype: Any = None) -> Any:
    """Convert an array to the dtype in which torch accumulates its sum or product."""
    return x.astype(dtype or (x.dtype if x.dtype.kind in "fc" else np.int64))


def reduction_ref(function: Function) -> Function:
    """Wrap a NumPy reduction as a reference with torch's signature. Other keywords pass through."""

    def ref(
        x: Any, dim: Any = None, keepdim: bool = False, *, dtype: Any = None, **more: Any
    ) -> Any:
        return function(
            to_accumulation_dtype(x, dtype), axis=axes_of(x, dim), keepdims=keepdim, **more
        )

    return ref


def as_rows(x: Any, dim: int | None) -> Any:
    """Move ``dim`` to the end. None flattens the array, and a scalar becomes one row."""
    return x.ravel() if dim is None else np.moveaxis(np.atleast_1d(x), dim, -1)


def from_rows(rows: Any, x: Any, dim: int) -> Any:
    """Undo ``as_rows(x, dim)``, on rows of any length."""
    return np.moveaxis(rows, -1, dim) if x.ndim else rows.reshape(())


def with_keepdim(values: Any, x: Any, dim: int | None, keepdim: bool) -> Any:
    """Give the result of reducing each row of ``as_rows(x, dim)`` the shape that torch gives it."""
    return np.expand_dims(values, axes_of(x, dim)) if keepdim else values
