"""Exact checks for operators that select elements.

``check_op`` would otherwise treat a wrong choice between tied elements as rounding error.
"""

from typing import Any

import numpy as np

from devtest.opinfo.info import Function
from devtest.tensors import tree


def verify_exactly(ref: Function) -> Function:
    """Return a ``verify`` that requires exact equality wherever the reference is not None."""

    def verify(result: Any, *args: Any, **kwargs: Any) -> None:
        for actual, expected in zip(
            tree.leaves(result), tree.leaves(ref(*args, **kwargs)), strict=True
        ):
            if expected is not None:
                np.testing.assert_array_equal(actual, expected)

    return verify


def has_ties(rows: Any) -> bool:
    ordered = np.sort(rows)
    return bool((ordered[..., 1:] == ordered[..., :-1]).any())


def assert_indices_select(rows: Any, indices: Any, values: Any) -> None:
    """Assert that the indices in each row are distinct, and select these values."""
    assert indices.shape == values.shape
    assert ((indices >= 0) & (indices < rows.shape[-1])).all()
    assert not has_ties(indices)
    np.testing.assert_array_equal(np.take_along_axis(rows, indices, -1), values)
