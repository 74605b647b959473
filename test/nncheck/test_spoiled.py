"""Each check passes on torch as it is, and fails once a module or an optimizer is spoiled."""

import sys

import pytest
import torch
import torch.nn.functional as F
from harness import Outcomes, slow
from torch import nn

from devtest import instantiate_device_type_tests, module_db, optim_db
from devtest.runner.worker.check_suites import suites_for

ENTRIES = {entry.name: entry for entry in (*module_db, *optim_db)}


def outcome(name, check, dtype):
    entry, scope, outcomes = ENTRIES[name], {"__name__": __name__}, Outcomes()
    (suite,) = suites_for([entry], __name__)
    instantiate_device_type_tests(suite, scope, only_for="cpu")
    scope[f"{suite.__name__}CPU"](f"test_{check}_{entry.formatted_name}_cpu_{dtype}").run(outcomes)
    return *outcomes.kinds.values(), *outcomes.texts.values()


def wrap(owner, name, spoiled):
    """Return a function that replaces an attribute. ``spoiled`` gets the original first."""

    def apply(monkeypatch):
        original = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *a, **k: spoiled(original, *a, **k))

    return apply


def result(module_cls, change):
    return wrap(module_cls, "forward", lambda f, m, *a, **k: change(f(m, *a, **k), m, *a))


def setting(module_cls, name, change):
    def forward(original, module, *args, **kwargs):
        setattr(module, name, change(kept := getattr(module, name)))
        try:
            return original(module, *args, **kwargs)
        finally:
            setattr(module, name, kept)

    return wrap(module_cls, "forward", forward)


def keyword(file, function, name, change):
    """Change a keyword of one form of an optimizer."""
    owner = sys.modules[f"torch.optim.{file}"]
    return wrap(owner, function, lambda f, *a, **k: f(*a, **k | {name: change(k[name])}))


def scaled_gradient(y, *_):
    return y.detach() + (y - y.detach()) * 1.25


def biased_running_variance(original, x, mean, variance, weight, bias, training, momentum, eps):
    y = original(x, mean, variance, weight, bias, training, momentum, eps)
    if training and variance is not None:
        variance.data -= momentum * (x.var((0, 2)) - x.var((0, 2), correction=0)).detach()
    return y


def no_bias_correction(original, params, grads, avgs, squares, maxima, steps, **options):
    original(params, grads, avgs, squares, maxima, [step + 10**6 for step in steps], **options)
    torch._foreach_add_(steps, 1)


def first_chunk_only(original, params, *args, **options):
    tails = [x.detach().flatten()[2**16 :] for x in params]
    kept = [x.clone() for x in tails]
    original(params, *args, **options)
    torch._foreach_copy_(tails, kept)


def ignoring_strides(original, module, x):
    return original(module, x.as_strided(x.shape, x.contiguous().stride()))


def never_counting(original, module, x):
    module.num_batches_tracked.zero_()
    return original(module, x)


ADAM = sys.modules["torch.optim.adam"]
NO_CORRECTION = wrap(ADAM, "_single_tensor_adam", no_bias_correction)
SHORT_STEP = wrap(
    sys.modules["torch.optim.lbfgs"], "_strong_wolfe", lambda f, *a, **k: (*f(*a, **k)[:2], 1e-3, 1)
)
BUGS = [
    (
        "nn.LayerNorm",
        "samples",
        "float32",
        setting(nn.LayerNorm, "eps", lambda x: min(x, 1e-6) if x < 0.1 else x),
    ),
    ("nn.BatchNorm1d", "samples", "float32", wrap(F, "batch_norm", biased_running_variance)),
    ("nn.SiLU", "first_derivative", "bfloat16", result(nn.SiLU, scaled_gradient)),
    ("Adam", "plain", "bfloat16", NO_CORRECTION),
    (
        "AdamW",
        "fused",
        "float32",
        keyword("adam", "_fused_adam", "eps", lambda x: 1e-7 if x == 1e-8 else x),
    ),
    ("SGD", "foreach", "float32", keyword("sgd", "_multi_tensor_sgd", "dampening", lambda x: 0)),
]
MORE_BUGS = [
    ("nn.Mish", "first_derivative", "float32", result(nn.Mish, lambda y, *_: y.detach())),
    ("nn.BatchNorm2d", "samples", "float32", wrap(nn.BatchNorm2d, "forward", never_counting)),
    ("nn.BatchNorm3d", "samples", "bfloat16", setting(nn.BatchNorm3d, "training", lambda x: True)),
    ("nn.GroupNorm", "samples", "bfloat16", setting(nn.GroupNorm, "eps", lambda x: x * 10)),
    (
        "nn.InstanceNorm2d",
        "samples",
        "float32",
        setting(nn.InstanceNorm2d, "momentum", lambda x: 1 - x),
    ),
    ("nn.GELU", "samples", "float32", setting(nn.GELU, "approximate", lambda x: "tanh")),
    ("nn.Dropout", "samples", "float32", setting(nn.Dropout, "p", lambda x: 1 - x)),
    ("nn.Dropout2d", "samples", "float32", wrap(F, "dropout2d", lambda f, *a: F.dropout(*a))),
    (
        "nn.Conv1d",
        "samples",
        "bfloat16",
        setting(nn.Conv1d, "padding_mode", lambda x: x.replace("circular", "reflect")),
    ),
    ("nn.LazyConv1d", "samples", "float32", result(nn.Conv1d, lambda y, m, x: y - m.bias[:, None])),
    (
        "nn.AvgPool2d",
        "samples",
        "float32",
        setting(nn.AvgPool2d, "count_include_pad", lambda x: True),
    ),
    (
        "nn.CrossEntropyLoss",
        "samples",
        "float32",
        setting(nn.CrossEntropyLoss, "ignore_index", lambda x: -100),
    ),
    (
        "nn.Embedding",
        "first_derivative",
        "float32",
        setting(nn.Embedding, "padding_idx", lambda x: None),
    ),
    (
        "nn.LSTM",
        "first_derivative",
        "float32",
        result(nn.LSTM, lambda y, *_: (scaled_gradient(y[0]), y[1])),
    ),
    (
        "nn.Transformer",
        "samples",
        "float32",
        wrap(F, "scaled_dot_product_attention", lambda f, *a: f(*a, scale=1.0)),
    ),
    (
        "nn.Tanh",
        "second_derivative",
        "float32",
        result(nn.Tanh, lambda y, m, x: y + (x - x.detach()) ** 2),
    ),
    ("nn.Softmax", "sizes", "float32", result(nn.Softmax, lambda y, m, x: y * (x.shape[-1] < 100))),
    ("nn.ReLU", "layouts", "float32", wrap(nn.ReLU, "forward", ignoring_strides)),
    (
        "nn.Linear",
        "samples",
        "float64",
        result(nn.Linear, lambda y, *_: y.to(torch.half).to(y.dtype)),
    ),
    ("Adam", "fused", "float32", wrap(ADAM, "_fused_adam", first_chunk_only)),
    (
        "Adam",
        "foreach",
        "float32",
        keyword("adam", "_multi_tensor_adam", "amsgrad", lambda x: False),
    ),
    (
        "AdamW",
        "plain",
        "bfloat16",
        keyword("adam", "_single_tensor_adam", "decoupled_weight_decay", lambda x: False),
    ),
    (
        "Adagrad",
        "sparse",
        "float32",
        keyword("adagrad", "_single_tensor_adagrad", "lr_decay", lambda x: 0),
    ),
    (
        "Adadelta",
        "foreach",
        "bfloat16",
        keyword("adadelta", "_multi_tensor_adadelta", "eps", lambda x: x * 2),
    ),
    (
        "Adafactor",
        "foreach",
        "float32",
        keyword("_adafactor", "_multi_tensor_adafactor", "d", lambda x: 1.0),
    ),
    ("ASGD", "plain", "float32", keyword("asgd", "_single_tensor_asgd", "t0", lambda x: x + 1)),
    (
        "Muon",
        "plain",
        "float32",
        keyword("_muon", "_single_tensor_muon", "nesterov", lambda x: False),
    ),
    (
        "Muon",
        "plain",
        "float32",
        keyword("_muon", "_single_tensor_muon", "ns_steps", lambda x: x - 1),
    ),
    (
        "NAdam",
        "foreach",
        "float32",
        keyword("nadam", "_multi_tensor_nadam", "momentum_decay", lambda x: 4e-3),
    ),
    (
        "RAdam",
        "plain",
        "float32",
        keyword("radam", "_single_tensor_radam", "maximize", lambda x: False),
    ),
    (
        "RMSprop",
        "foreach",
        "float32",
        keyword("rmsprop", "_multi_tensor_rmsprop", "centered", lambda x: False),
    ),
    (
        "Rprop",
        "plain",
        "float32",
        keyword("rprop", "_single_tensor_rprop", "step_size_max", lambda x: 50),
    ),
    ("SparseAdam", "plain", "float32", keyword("_functional", "sparse_adam", "eps", lambda x: 0.0)),
    ("LBFGS", "plain", "float32", SHORT_STEP),
    (
        "LBFGS",
        "plain",
        "float32",
        wrap(torch.optim.LBFGS, "_add_grad", lambda f, self, t, d: f(self, t * 1.01, d)),
    ),
]


@pytest.mark.parametrize(("name", "check", "dtype", "spoil"), BUGS + [slow(*x) for x in MORE_BUGS])
def test_a_spoiled_entry_fails(monkeypatch, name, check, dtype, spoil):
    assert outcome(name, check, dtype) == ("pass", "")
    spoil(monkeypatch)
    kind, text = outcome(name, check, dtype)
    assert kind == "fail", text


@pytest.mark.slow
def test_a_fault_in_one_form_leaves_the_others_green(monkeypatch):
    keyword("sgd", "_fused_sgd", "nesterov", lambda x: False)(monkeypatch)
    kinds = [outcome("SGD", form, "float32")[0] for form in ("plain", "foreach", "fused")]
    assert kinds == ["pass", "pass", "fail"]
