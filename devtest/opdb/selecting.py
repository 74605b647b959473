"""Exact checks for operators that pick elements, where the search would excuse any broken tie."""

from typing import Any

import numpy as np
from torch.utils._pytree import tree_leaves

from devtest.opinfo.info import Function


def exactly(ref: Function) -> Function:
    """Return a ``verify`` that allows nothing but the reference's result, wherever it has one."""

    def verify(result: Any, *args: Any, **kwargs: Any) -> None:
        for actual, expected in zip(
            tree_leaves(result), tree_leaves(ref(*args, **kwargs)), strict=True
        ):
            if expected is not None:
                np.testing.assert_array_equal(actual, expected)

    return verify


def has_ties(rows: Any) -> bool:
    ordered = np.sort(rows)
    return bool((ordered[..., 1:] == ordered[..., :-1]).any())


def assert_picks(rows: Any, indices: Any, values: Any) -> None:
    """Assert that the indices of each row are all different, and lead to these values."""
    assert indices.shape == values.shape
    assert ((indices >= 0) & (indices < rows.shape[-1])).all()
    assert not has_ties(indices)
    np.testing.assert_array_equal(np.take_along_axis(rows, indices, -1), values)
