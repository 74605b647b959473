"""Going through a test's inputs: samples, indices and the two forms of a sparse tensor."""

import functools
import itertools
import unittest
from collections.abc import Iterable
from typing import Any, TypeVar

import torch

from devtest._base import introspection
from devtest.core.global_state import with_note
from devtest.core.marks import Function, each_test

T = TypeVar("T")


def first_sample(self: unittest.TestCase, samples: Iterable[T]) -> T:
    """Return the first of ``samples``, or skip the test if there is none."""
    for sample in samples:
        return sample
    raise unittest.SkipTest("needs at least one sample")


def iter_indices(tensor: torch.Tensor) -> Iterable[int | tuple[int, ...]]:
    """Give each element's index: an int for a vector, else a tuple. A 0-d tensor has none."""
    if tensor.dim() > 1:
        return itertools.product(*map(range, tensor.shape))
    return range(len(tensor) if tensor.dim() else 0)


def is_iterable(obj: Any) -> bool:
    """Say whether ``obj`` can be looped over. A 0-d tensor cannot, although its type can."""
    try:
        iter(obj)
    except TypeError:
        return False
    return True


@each_test
def coalescedonoff(test: Function) -> Function:
    """Run a test with ``coalesced=True``, then with ``coalesced=False``."""

    @functools.wraps(test)
    def both_ways(*args: Any, **kwargs: Any) -> Any:
        for coalesced in (True, False):
            with with_note(f"With coalesced={coalesced}."):
                result = test(*args, coalesced=coalesced, **kwargs)
        return result

    signature = introspection.signature(test)
    left = [value for name, value in signature.parameters.items() if name != "coalesced"]
    vars(both_ways)["__signature__"] = signature.replace(parameters=left)
    return both_ways
