"""Helpers for iterating over a test's inputs."""

import itertools
import unittest
from collections.abc import Iterable
from typing import Any, TypeVar

import torch

T = TypeVar("T")


def first_sample(self: unittest.TestCase, samples: Iterable[T]) -> T:
    """Return the first of ``samples``, or skip the test if there is none.

    Args:
        self: The running test. It is not used.
        samples: The samples, as from ``op.sample_inputs``.
    """
    for sample in samples:
        return sample
    raise unittest.SkipTest("needs at least one sample")


def iter_indices(tensor: torch.Tensor) -> Iterable[int | tuple[int, ...]]:
    """Return the index of each element: an int for a vector, and otherwise a tuple.

    Args:
        tensor: The tensor to index. One with no dimensions gives no indices.
    """
    if tensor.dim() > 1:
        return itertools.product(*map(range, tensor.shape))
    return range(len(tensor) if tensor.dim() else 0)


def is_iterable(obj: Any) -> bool:
    """Say whether ``iter(obj)`` works. For a 0-d tensor it does not, despite its ``__iter__``.

    Args:
        obj: Any object.
    """
    try:
        iter(obj)
    except TypeError:
        return False
    return True
