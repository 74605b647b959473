"""check_op on modules: their parameters, buffers, modes and caches."""

import threading

import pytest
import torch
import torch.nn.functional as F
from opcheck.searching import findings, function, passes, randn
from torch import nn

from devtest import OpCheckWarning, check_op

SAMPLES = [(randn(4, 16),)]
FORWARD = {"derivatives": 0}


def variant(base, forward, *args, **kwargs):
    return type(base.__name__, (base,), {"forward": forward})(*args, **kwargs)


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.Sequential(nn.Linear(16, 8), nn.BatchNorm1d(8), nn.GELU()),
        lambda: nn.Sequential(nn.LayerNorm(16), nn.Dropout(0.2)),
    ],
)
def test_a_copy_of_the_reference_passes_and_is_left_alone(make):
    module, reference = make(), make()
    before = {name: x.clone() for name, x in module.state_dict().items()}
    assert passes(module, SAMPLES, torch_ref=reference).checked["first derivative"]
    assert module.training and all(
        torch.equal(x, before[k]) for k, x in module.state_dict().items()
    )
    assert all(x.grad is None for x in module.parameters())


def test_a_parameter_that_starts_as_ones_is_randomized():
    module = variant(nn.LayerNorm, lambda self, x: F.layer_norm(x, (16,), None, self.bias), 16)
    assert findings(module, SAMPLES, torch_ref=nn.LayerNorm(16), **FORWARD)[0].check == "values"


def test_a_parameter_that_the_module_lacks_is_randomized():
    module = nn.LayerNorm(16, elementwise_affine=False)
    assert findings(module, SAMPLES, torch_ref=nn.LayerNorm(16), **FORWARD)[0].check == "values"


def test_parameters_of_other_names_are_paired():
    def seeded(make):
        torch.manual_seed(0)
        return make()

    module = seeded(lambda: nn.Sequential(nn.Linear(16, 16), nn.Linear(16, 16)))
    reference = seeded(
        lambda: nn.Sequential(nn.Identity(), nn.Identity(), *(nn.Linear(16, 16) for _ in "ab"))
    )
    passes(module, SAMPLES, torch_ref=reference, **FORWARD)


def test_a_parameter_in_another_form_keeps_its_values():
    reference, module = nn.Linear(16, 8), variant(nn.Module, lambda self, x: x @ self.w + self.bias)
    module.w, module.bias = nn.Parameter(reference.weight.detach().T.contiguous()), reference.bias
    with pytest.warns(OpCheckWarning, match="other values of w, weight"):
        check_op(module, SAMPLES, torch_ref=reference, depth=0)


@pytest.mark.parametrize("has_reference", [True, False])
def test_the_gradient_of_a_parameter_is_checked(has_reference):
    scale = function(torch.mul, lambda grad, x, w: (grad * w, (grad * x).mean(0))).apply
    module = variant(nn.RMSNorm, lambda self, x: scale(x, self.weight), 16)
    reference = variant(nn.RMSNorm, lambda self, x: x * self.weight, 16) if has_reference else None
    (finding,) = findings(module, SAMPLES, torch_ref=reference, depth=0)
    assert "The gradient of self.weight" in finding.detail


def batch_norm(self, x, is_training, momentum):
    statistics = self.running_mean, self.running_var
    return F.batch_norm(x, *statistics, self.weight, self.bias, is_training, momentum)


@pytest.mark.parametrize(
    ("forward", "cause"),
    [
        (lambda self, x: batch_norm(self, x, True, 0.1 * self.training), "self.training=False"),
        (lambda self, x: batch_norm(self, x, self.training, 0.9), "sample 0"),
    ],
)
def test_both_modes_and_the_running_statistics_are_checked(forward, cause):
    module = variant(nn.BatchNorm1d, forward, 16)
    assert cause in findings(module, SAMPLES, torch_ref=nn.BatchNorm1d(16), **FORWARD)[0].cause


def test_dropout_that_stays_on_in_eval_mode_is_found():
    module = variant(nn.Dropout, lambda self, x: F.dropout(x, self.p))
    assert "training=False" in findings(module, SAMPLES, torch_ref=nn.Dropout(), **FORWARD)[0].cause


class Caching(nn.Linear):
    def __init__(self, key, cached):
        super().__init__(16, 8)
        self.key, self.cached, self.cache = key, cached, {}

    def forward(self, x):
        if self.cached == "result":
            return self.cache.setdefault(self.key(x), super().forward(x)).clone()
        if (key := self.key(self.weight)) not in self.cache:
            self.cache = {key: self.weight.T.clone()}
        return x @ self.cache[key] + self.bias


@pytest.mark.parametrize("cached", ["result", "weight"])
@pytest.mark.parametrize("key", [lambda x: x.shape, torch.Tensor.data_ptr])
def test_a_stale_cache_is_found(key, cached):
    assert findings(Caching(key, cached), SAMPLES, torch_ref=nn.Linear(16, 8), **FORWARD)


def test_a_cache_that_follows_its_weight_passes():
    module = Caching(lambda w: (w.data_ptr(), w._version), "weight")
    passes(module, SAMPLES, torch_ref=nn.Linear(16, 8), **FORWARD)


def test_a_table_that_is_built_for_the_first_length_is_reproduced():
    def forward(self, x):
        if not hasattr(self, "table"):
            self.table = torch.arange(len(x))
        return x + F.pad(self.table, (0, len(x)))[: len(x), None]

    reference = variant(nn.Module, lambda self, x: x + torch.arange(len(x))[:, None])
    assert findings(variant(nn.Module, forward), SAMPLES, torch_ref=reference, **FORWARD)


class Table(nn.Module):
    def __init__(self, build):
        super().__init__()
        self.build, self.table = build, None

    def forward(self, x):
        self.table = self.build(x) if self.table is None else self.table
        return (x * self.table).to(x.dtype)


@pytest.mark.parametrize(
    ("build", "first"),
    [(lambda x: randn(16).to(x.dtype), "in bfloat16"), (lambda x: randn(16), "inference_mode")],
)
def test_what_the_first_call_leaves_behind_is_checked(build, first):
    reference = variant(nn.Module, lambda self, x: x * randn(16))
    assert first in findings(Table(build), SAMPLES, torch_ref=reference, depth=0)[0].detail


def test_modules_that_cannot_be_copied_whole_are_checked():
    module = nn.Linear(16, 3)
    module.lock, module.last = threading.Lock(), module(randn(2, 16))
    assert passes(module, SAMPLES, depth=0).checked["first derivative"]
    with pytest.warns(OpCheckWarning, match="its parameters"):
        check_op(nn.LazyLinear(3), SAMPLES, depth=0, **FORWARD)


def test_a_reproduction_passes_once_the_bug_is_fixed():
    reference = nn.Linear(16, 8, bias=False)
    module = variant(nn.Module, lambda self, x: x @ self.w.T + self.error)
    module.w, module.error = nn.Parameter(reference.weight.detach().clone()), 1
    (finding,) = findings(module, SAMPLES, torch_ref=reference, depth=0, **FORWARD)
    module.error = 0
    exec(finding.reproduction, {"op": module, "torch_ref": reference})
