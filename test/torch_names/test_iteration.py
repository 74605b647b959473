import itertools
import unittest

import pytest
import torch

import devtest


def test_first_sample_takes_one_or_skips():
    assert devtest.first_sample(None, itertools.count(5)) == 5
    with pytest.raises(unittest.SkipTest):
        devtest.first_sample(None, [])


@pytest.mark.parametrize(
    ("shape", "indices"), [((), []), ((2,), [0, 1]), ((2, 1), [(0, 0), (1, 0)]), ((2, 0), [])]
)
def test_iter_indices(shape, indices):
    assert list(devtest.iter_indices(torch.empty(shape))) == indices


def test_is_iterable():
    values = ("text", torch.ones(1), torch.ones(()), 1)
    assert list(map(devtest.is_iterable, values)) == [True, True, False, False]
