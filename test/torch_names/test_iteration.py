import itertools
import unittest

import pytest
import torch
from harness import run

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


def test_coalescedonoff_runs_both_ways_and_says_which_failed():
    seen = []
    source = """
        class T(TestCase):
            @devtest.coalescedonoff
            @devtest.dtypes(torch.int8)
            def test_it(self, device, dtype, coalesced):
                seen.append((device, dtype, coalesced))
                assert coalesced
        devtest.instantiate_device_type_tests(T, globals(), only_for="cpu")
    """
    outcomes = run(source, seen=seen)
    assert seen == [("cpu", torch.int8, True), ("cpu", torch.int8, False)]
    assert "With coalesced=False." in outcomes.texts["TCPU.test_it_cpu_int8"]
