"""What ``diff_models`` does with state that is neither a parameter nor a buffer."""

import copy
import random
import threading
from collections import defaultdict, deque

import numpy as np
import pytest
import torch
from torch import nn

from devtest import diff_models


class Custom(nn.Module):
    def __init__(self, compute, state=None):
        super().__init__()
        self.linear, self.compute, self.state = nn.Linear(32, 32), compute, state

    def forward(self, x):
        return self.compute(self.state, self.linear(x))


class Cache:
    def __init__(self):
        self.past = []


def is_cleared(reference):
    return diff_models(reference, copy.deepcopy(reference).bfloat16(), torch.randn(8, 32)).passed


@pytest.mark.parametrize(
    ("state", "past_of"),
    [
        (deque(maxlen=9), lambda state: state),
        ({"keys": []}, lambda state: state["keys"]),
        (defaultdict(list), lambda state: state["keys"]),
        (([], []), lambda state: state[0]),
        (Cache(), lambda state: state.past),
    ],
)
def test_a_cache_of_any_kind_is_left_empty(state, past_of):
    def compute(state, x):
        past_of(state).append(x)
        return torch.cat(list(past_of(state)))

    assert is_cleared(Custom(compute, state))
    assert not past_of(state)


@pytest.mark.parametrize("kind", [list, tuple])
def test_a_tensor_in_a_container_is_not_changed(kind):
    model = Custom(lambda state, x: x * state[0].add_(1).to(x.dtype), kind([torch.ones(1)]))
    assert is_cleared(model)
    assert model.state[0].item() == 1


def test_modules_keep_sharing_a_container():
    shared = {}
    writer = Custom(lambda state, x: state.setdefault("skip", x), shared)
    assert is_cleared(nn.Sequential(writer, Custom(lambda state, x: x + state["skip"], shared)))
    assert not shared


@pytest.mark.parametrize("source", [random, np.random])
def test_both_models_draw_the_same_from_other_libraries(source):
    source.seed(0)
    expected = source.random()
    source.seed(0)
    assert is_cleared(Custom(lambda _, x: x * (1 + source.random())))
    assert source.random() == expected


def test_a_modules_own_generator_is_restored():
    def compute(generator, x):
        return x + torch.randn(x.shape, dtype=x.dtype, generator=generator)

    before = (generator := torch.Generator()).get_state()
    assert is_cleared(Custom(compute, generator))
    assert torch.equal(generator.get_state(), before)


def test_a_result_as_low_as_a_mask_is_compared():
    assert is_cleared(Custom(lambda _, x: x.sum() - 30_000))


def test_a_candidate_may_keep_its_first_layer_wide():
    reference = nn.Sequential(Custom(lambda _, x: x), nn.Linear(32, 256))
    candidate = copy.deepcopy(reference)
    candidate[0].compute = lambda _, x: x.bfloat16()
    candidate[1].bfloat16()
    assert diff_models(reference, candidate, torch.randn(8, 32)).passed


def test_an_argument_that_cannot_be_copied_is_passed_on():
    class Guarded(nn.ReLU):
        def forward(self, x, lock):
            with lock:
                return x.relu_()

    x = -torch.ones(4)
    assert diff_models(Guarded(), Guarded(), x, lock=threading.Lock()).passed
    assert x.sum() == -4


@pytest.mark.parametrize("plain", [lambda x: x.abs().mean().item(), lambda x: x.float().numpy()])
def test_a_result_that_is_no_tensor_is_compared(plain):
    reference = Custom(lambda _, x: (x, plain(x)))
    assert is_cleared(reference)
    candidate = copy.deepcopy(reference)
    candidate.compute = lambda _, x: (x, 1.1 * plain(x))
    assert diff_models(reference, candidate, torch.randn(8, 32)).guilty == [""]
