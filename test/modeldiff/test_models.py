import copy

import pytest
import torch
import torch.nn.functional as F
from modeldiff import planted
from torch import nn

from devtest import UsageError, assert_models_close, diff_models, diff_runs, record

WIDTH = 64


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.proj = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.softmax = nn.Softmax(-1)
        self.scaling = 1.0

    def forward(self, x, mask):
        q, k, v = self.qkv(x).unflatten(-1, (3, 4, -1)).permute(2, 0, 3, 1, 4)
        if mask is None:
            y = F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=self.scaling)
        else:
            y = self.softmax(q @ k.mT * self.scaling + mask) @ v
        return self.proj(y.transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.attn = nn.LayerNorm(WIDTH), Attention()
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 256), nn.GELU(), nn.Linear(256, WIDTH))

    def forward(self, x, mask):
        x = x + self.attn(self.norm(x), mask=mask)
        return x + self.mlp(self.norm(x))


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(50, WIDTH)
        self.layers = nn.ModuleList(Block() for _ in range(3))
        self.is_fused = False

    def forward(self, tokens):
        x, length = self.embed(tokens), tokens.shape[1]
        mask = x.new_full((length, length), torch.finfo(x.dtype).min).triu(1)
        for layer in self.layers:
            x = layer(x, None if self.is_fused else mask)
        return {"logits": (x @ self.embed.weight.T).float()}


def tokens():
    return torch.randint(50, (2, 24))


def pair(dtype=torch.bfloat16, model=None):
    reference = model or Transformer()
    return reference, copy.deepcopy(reference).to(dtype)


def huge_eps(module):
    module.eps = 0.05


BUGS = {
    planted.scale_by_2_percent: "layers.1.mlp.0",
    planted.wrong_attention_scale: "layers.2.attn",
    planted.quick_gelu: "layers.1.mlp.1",
    planted.stale_last_row: "layers.0.attn.proj",
    planted.one_wild_element: "layers.2.mlp",
    planted.weights_in_8_bits: "layers.1.attn.qkv",
    huge_eps: "layers.1.norm",
}


@pytest.mark.parametrize("is_fused", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float64])
def test_a_correct_model_passes(dtype, is_fused):
    reference, candidate = pair(dtype)
    candidate.is_fused = is_fused
    assert_models_close(reference, candidate, tokens())
    assert_models_close(candidate, reference, tokens())


@pytest.mark.parametrize("is_fused", [False, True])
@pytest.mark.parametrize("bug", BUGS, ids=lambda bug: bug.__name__)
def test_a_bug_is_attributed_to_its_module_alone(bug, is_fused):
    reference, candidate = pair()
    candidate.is_fused = is_fused
    bug(candidate.get_submodule(BUGS[bug]))
    assert diff_models(reference, candidate, tokens()).guilty == [BUGS[bug]]


def test_recordings_pass_bfloat16_and_find_4_percent():
    (reference, candidate), x = pair(), tokens()

    def run(model, folder):
        with record(model, folder):
            model(x)
        return folder

    assert diff_runs(run(reference, "a"), run(candidate, "b")).passed
    planted.after(candidate.layers[1].mlp, lambda y: y * 1.04)
    assert diff_runs("a", run(candidate, "c")).first_divergence == "layers.1.mlp:output"


def test_two_bugs_the_report_and_the_saved_inputs():
    (reference, candidate), x = pair(), tokens()
    planted.wrong_attention_scale(candidate.layers[1].attn)
    planted.quick_gelu(candidate.layers[2].mlp[1])
    result = diff_models(reference, candidate, x)
    assert result.guilty == ["layers.1.attn", "layers.2.mlp.1"]
    last = result.steps[-1]
    assert last.row.passed and last.total_error > 2 * last.row.measured.error
    with pytest.raises(
        AssertionError, match=r"(?s)divergence: layers.1.attn\n.*2 of 32 modules diverge"
    ):
        assert_models_close(reference, candidate, x)
    assert_models_close(reference, candidate, x, thresholds={"*.attn": 0.2, "layers.2.mlp": 0.2})

    result.save_inputs("case.pt")
    case = torch.load("case.pt", weights_only=True)
    modules = (model.get_submodule(case["module"]) for model in (reference, candidate))
    assert diff_models(*modules, *case["args"], **case["kwargs"]).first_divergence == ""


def test_the_model_itself_has_a_truthy_name():
    name = diff_models(nn.ReLU(), nn.Tanh(), torch.randn(9)).first_divergence
    assert name == "" and name


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(
            nn.ReLU(inplace=True), nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Dropout(0.5)
        )
        self.rnn, self.table = nn.LSTM(8, 8), nn.Embedding(3, 8, max_norm=0.5)
        self.calls, self.seen, self.total = 0, [], torch.zeros(())

    def forward(self, x, cache):
        self.calls += 1
        self.seen.append(x)
        self.total += 1
        cache.keys = torch.cat([cache.keys, x])
        self.last = self.body(x) + self.table(torch.tensor(1)) + torch.randn_like(x)
        return self.rnn(self.last)[0] @ cache.keys.T * self.calls * self.total


class Cache:
    keys = None


@pytest.mark.parametrize("is_shared", [False, True])
def test_models_inputs_and_generators_are_left_as_they_were(is_shared):
    reference, candidate = pair(torch.float32, Stateful())
    candidate = reference if is_shared else candidate
    x, cache = torch.randn(16, 8), Cache()
    cache.keys = torch.randn(2, 8)
    weights, state = list(reference.parameters()), torch.get_rng_state()
    before = copy.deepcopy(reference.state_dict())
    with torch.inference_mode():
        assert_models_close(reference, candidate, x, cache=cache)
    assert x.min() < 0 and len(cache.keys) == 2 and torch.equal(state, torch.get_rng_state())
    assert all(a is b for a, b in zip(weights, reference.parameters(), strict=True))
    for model in (reference, candidate):
        torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
        assert (model.calls, model.seen, model.total, model.training) == (0, [], 0, True)
        assert not (hasattr(model, "last") or model._forward_hooks or model._forward_pre_hooks)


class Function(nn.Module):
    def __init__(self, function, **children):
        super().__init__()
        self.function = function
        for name, child in children.items():
            self.add_module(name, child)

    def forward(self, x):
        return self.function(x, *self.children())


def test_a_change_in_place_reaches_the_caller():
    def model():
        def body(x, act, unused):
            act(y := x.exp() - 1)
            return y

        return Function(body, act=nn.ReLU(inplace=True), unused=nn.Linear(1, 1))

    assert_models_close(model(), model().bfloat16(), torch.randn(99))


def test_a_port_with_other_names_and_structure():
    up, down, x = nn.Linear(8, 64), nn.Linear(64, 8), torch.randn(4, 9, 8)
    reference = nn.Sequential(nn.Sequential(up, nn.SiLU(), down))
    flat = lambda x, a, b: b(F.silu(a(x.flatten(0, 1)))).view(x.shape)  # noqa: E731
    port = Function(lambda x, mlp: mlp(x), mlp=copy.deepcopy(Function(flat, a=up, b=down)))
    rename = {"0": "mlp", "0.0": "mlp.a", "0.2": "mlp.b"}
    assert_models_close(reference, port.bfloat16(), x, rename=rename)
    planted.scale_by_2_percent(port.mlp.b)
    assert diff_models(reference, port, x, rename=rename).guilty == ["mlp.b"]
    assert diff_models(reference, port, x, rename=rename, ignore="mlp.*").guilty == ["mlp"]
    assert diff_models(reference, port, x).guilty == [""]


@pytest.mark.parametrize(
    "wrong",
    [lambda x: x[:3], lambda x: x / 0, lambda x: x.bfloat16().float(), lambda x: x.long()],
    ids=["shape", "infinity", "hidden rounding", "integers"],
)
def test_other_faults(wrong):
    def model(function):
        return nn.Sequential(nn.Linear(8, 8), Function(function), Function(lambda x: x * 2.0))

    reference, candidate = model(torch.clone), model(wrong)
    candidate.load_state_dict(reference.state_dict())
    assert diff_models(reference, candidate, torch.randn(5, 8)).first_divergence == "1"


def test_a_missing_result_fails():
    both, one = Function(lambda x: {"a": x, "b": x}), Function(lambda x: {"a": x})
    assert not diff_models(both, one, torch.ones(3)).passed
    assert diff_models(both, Function(lambda x: (x, x)), torch.ones(3)).passed


def test_a_formula_that_its_dtype_ruins_diverges():
    variance = Function(lambda x: (x + 30).square().mean(1) - (x + 30).mean(1).square())
    reference, candidate = pair(model=nn.Sequential(nn.Linear(8, 64), variance))
    result = diff_models(reference, candidate, torch.randn(50, 8))
    assert result.guilty == ["1"]
    assert "a fixed 12.5%, because the reference's own error in bfloat16 is too" in str(result)


@pytest.mark.parametrize(
    ("reference", "origin"),
    [(nn.ReLU(), "the minimum limit for"), (nn.Sigmoid(), "the reference's own error in")],
    ids=["exact", "rounded"],
)
def test_the_report_names_what_set_the_limit(reference, origin):
    result = diff_models(reference, nn.LeakyReLU(0.02), torch.randn(64, 64).bfloat16())
    assert f"Limits:      {origin} bfloat16\n" in str(result)


@pytest.mark.parametrize(
    ("candidate", "ignore"),
    [
        (Function(lambda x, act: act(x), act=nn.ReLU()), "act"),
        (Function(lambda x, other: other(x), other=nn.ReLU()), ()),
        (Function(lambda x, act: act(act(x)), act=nn.ReLU()), ()),
    ],
    ids=["ignored", "missing", "called twice"],
)
def test_the_note_on_unpaired_modules_gives_every_cause(candidate, ignore):
    reference = Function(lambda x, act: act(x), act=nn.ReLU())
    assert diff_models(reference, candidate, torch.randn(9), ignore=ignore).notes == (
        "Checked only as a part of the calling module: 1 module "
        "(ignored, missing from the reference, or called a different number of times).",
    )


def test_autocast_and_a_reference_that_cannot_run_in_float64():
    reference, candidate = pair(torch.float32)
    candidate.forward = torch.autocast("cpu", torch.bfloat16)(candidate.forward)
    assert_models_close(reference, candidate, tokens())
    rigid = nn.Sequential(Function(lambda x: x.float()), nn.Linear(8, 8))
    result = diff_models(rigid, rigid, torch.randn(5, 8))
    assert result.passed and "own dtype" in str(result)


def test_asserting_a_diff_itself_cannot_pass():
    with pytest.raises(UsageError, match="passed"):
        assert diff_models(nn.ReLU(), nn.Tanh(), torch.randn(9))


def test_nothing_to_compare():
    for function in (lambda x: None, lambda x: x * torch.nan):
        with pytest.raises(UsageError, match="no number"):
            diff_models(Function(function), Function(function), torch.ones(2))
