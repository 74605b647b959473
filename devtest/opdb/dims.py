"""torch's rules for ``dim``, ``keepdim`` and ``dtype``, for references in NumPy."""

from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from devtest.opinfo.info import Function


def require(condition: object, what: str = "valid arguments") -> None:
    """Refuse an input that NumPy would accept and torch does not."""
    if not condition:
        raise ValueError(f"The operator needs {what}.")


def axes_of(x: Any, dim: Any) -> tuple[int, ...]:
    """Return the axes that ``dim`` names. Naming none means all, and a scalar takes 0 and -1."""
    named = () if dim is None else normalize_axis_tuple(dim, max(x.ndim, 1))
    return tuple(named) if named and x.ndim else tuple(range(x.ndim))


def accumulating(x: Any, dtype: Any = None) -> Any:
    """Return the array in the type in which torch adds or multiplies it."""
    return x.astype(dtype or (x.dtype if x.dtype.kind in "fc" else np.int64))


def reducing(function: Function) -> Function:
    """Turn a NumPy reduction into a reference, which passes on any further keywords."""

    def ref(
        x: Any, dim: Any = None, keepdim: bool = False, *, dtype: Any = None, **more: Any
    ) -> Any:
        return function(accumulating(x, dtype), axis=axes_of(x, dim), keepdims=keepdim, **more)

    return ref


def as_rows(x: Any, dim: int | None) -> Any:
    """Move ``dim`` to the end. None stands for all the elements, and a scalar is a row of one."""
    return x.ravel() if dim is None else np.moveaxis(np.atleast_1d(x), dim, -1)


def from_rows(rows: Any, x: Any, dim: int) -> Any:
    """Undo ``as_rows(x, dim)``, on rows of any length."""
    return np.moveaxis(rows, -1, dim) if x.ndim else rows.reshape(())


def one_per_row(values: Any, x: Any, dim: int | None, keepdim: bool) -> Any:
    """Shape the one result that each of ``as_rows(x, dim)`` gave."""
    return np.expand_dims(values, axes_of(x, dim)) if keepdim else values
