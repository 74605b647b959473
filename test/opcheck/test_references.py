"""What check_op takes from a torch reference, and what it requires with each kind of reference."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from opcheck.searching import findings, function, passes, randn, rows

from devtest import OpCheckError, OpInfo, SampleInput, UsageError, assert_near, check_op

FORWARD = {"derivatives": 0}


def double(x):
    return x * 2


def test_the_kernel_never_gets_float64():
    seen = set()

    def tanh(x):
        seen.add(x.dtype)
        return x.tanh()

    report = passes(tanh, lambda device, dtype: rows(dtype), torch_ref=torch.tanh, depth=0)
    assert seen == {torch.float32, torch.float16, torch.bfloat16}
    assert report.checked["first derivative"] and report.checked["second derivative"]


def test_a_reference_stays_in_float64_though_it_casts_and_holds_float32():
    weight, seen = randn(16, 3), set()

    def reference(x):
        y = x.float().to(torch.float32) @ weight + torch.zeros(3)
        seen.add((x.dtype, y.dtype))
        return y.to(x.dtype)

    passes(lambda x: x @ weight, rows()[:1], torch_ref=reference, depth=0)
    assert seen == {(torch.float64, torch.float64), (torch.float32, torch.float32)}


def test_a_reference_that_refuses_float64_is_run_in_float32():
    def reference(x):
        assert x.dtype is torch.float32
        return x * 2

    passes(double, torch_ref=reference, depth=0)
    assert findings(lambda x: x * 2.001, torch_ref=reference, depth=0)


def test_a_reference_without_gradients_is_differenced():
    op = function(double, lambda grad, x: grad * 2.1)
    (finding,) = findings(op, torch_ref=torch.no_grad()(double), depth=0)
    assert "finite differences" in finding.detail


def test_one_wrong_element_of_a_gradient_is_found():
    def backward(grad, x):
        return grad * 2 * (torch.arange(x.numel()).view(x.shape) != 5)

    (finding,) = findings(function(double, backward), torch_ref=double, depth=0)
    assert finding.check == "first derivative"


def test_an_overflow_is_blamed_only_if_the_reference_avoids_it():
    def naive(x):
        return x.exp() / x.exp().sum(-1, keepdim=True)

    passes(naive, torch_ref=naive, **FORWARD)
    assert findings(naive, torch_ref=lambda x: x.softmax(-1), **FORWARD)[0].key == "values: values"


@pytest.mark.parametrize("kind", ["torch_ref", "ref", None])
def test_weights_that_underflow_are_tied(kind):
    def top_weights(x):
        return x.softmax(-1).topk(3)

    def in_numpy(x):
        return [y.numpy() for y in top_weights(torch.from_numpy(x))]

    options = {"torch_ref": {"torch_ref": top_weights}, "ref": {"ref": in_numpy}, None: {}}[kind]
    passes(top_weights, rows()[:1], **options, **FORWARD)


def test_masked_scores_on_both_sides_are_tried():
    def merge(v, s, w, t):
        total = torch.logaddexp(s, t)
        return v * (s - total).exp()[:, None] + w * (t - total).exp()[:, None]

    def reference(v, s, w, t):
        return merge(v, s, w, t).masked_fill(((s == -math.inf) & (t == -math.inf))[:, None], 0)

    sample = randn(6, 4), randn(6), randn(6, 4).cos(), randn(6).cos()
    (finding,) = findings(merge, [sample], torch_ref=reference, **FORWARD)
    assert finding.key == "values: non-finite"


@pytest.mark.parametrize(
    ("dtype", "through"), [(torch.int32, torch.float), (torch.long, torch.double)]
)
def test_integers_that_pass_through_a_float_are_found(dtype, through):
    samples = [(torch.arange(-9, 9, dtype=dtype).view(3, 6),)]
    assert findings(lambda x: x.to(through).abs().to(x.dtype), samples, ref=np.abs)


# The dtypes of outputs


@pytest.mark.parametrize("kind", ["torch_ref", "ref"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn])
def test_a_narrow_output_must_be_declared_and_is_then_still_compared(kind, dtype):
    options = {kind: double, "depth": 0, **FORWARD}
    (finding,) = findings(lambda x: (x * 2).to(dtype), **options)
    assert finding.check == "output dtype"
    passes(lambda x: (x * 2).to(dtype), out_dtype=dtype, **options)
    assert findings(lambda x: x.to(dtype), out_dtype=dtype, **options)[0].check == "values"


def test_the_dtype_must_not_depend_on_the_size():
    def widens_single_rows(x):
        return x.double() if len(x) == 1 else x.clone()

    assert findings(widens_single_rows, ref=np.copy, **FORWARD)[0].check == "output dtype"


# Random operators


def dropout(x, p):
    return x * (torch.rand_like(x) >= p) / (1 - p)


def reference_dropout(x, p):
    return F.dropout(x, p)


def with_a_fixed_mask(x, p):
    return x * (torch.rand(x.shape, generator=torch.Generator().manual_seed(1)) >= p) / (1 - p)


@pytest.mark.parametrize(
    "op",
    [
        lambda x, p: x * 0,
        lambda x, p: x.clone(),
        lambda x, p: dropout(x, p) * (1 - p),
        lambda x, p: dropout(x, p + 0.05),
        lambda x, p: x * (torch.rand(x.shape[-1]) >= p) / (1 - p),
        with_a_fixed_mask,
    ],
)
def test_a_wrong_distribution_is_found(op):
    found = findings(op, [(randn(8, 32), 0.25)], torch_ref=reference_dropout, depth=0, **FORWARD)
    assert found[0].check == "distribution"


def test_a_random_gradient_must_use_the_mask_of_the_forward():
    options = {"torch_ref": reference_dropout, "depth": 0}
    report = passes(dropout, [(randn(8, 32), 0.25)], **options)
    assert report.checked["distribution"] and report.checked["first derivative"]
    op = function(lambda x: dropout(x, 0.25), lambda grad, x: dropout(grad, 0.25))
    (finding,) = findings(op, torch_ref=lambda x: F.dropout(x, 0.25), depth=0)
    assert finding.check == "first derivative"


def test_a_property_is_not_satisfied_by_dropping_everything():
    entry = OpInfo(
        "dropout",
        op=lambda x, p: torch.rand_like(x) * 0,
        verify=lambda result, x, p: assert_near(result, np.where(result == 0, 0, x / (1 - p))),
        is_random=True,
        dtypes=[torch.float32],
        sample_inputs_func=lambda *args, **kwargs: [SampleInput(randn(5, 7), 0.25)],
    )
    assert findings(entry, entry.sample_inputs, depth=0)[0].check == "distribution"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"ref": double, "torch_ref": double}, "both `ref` and `torch_ref`"),
        ({"torch_ref": lambda x: x @ x}, "fails on sample 0"),
        ({"ref": torch.sin}, "Pass a torch function as `torch_ref`"),
        ({"out_dtype": "half"}, "Give a torch dtype"),
        ({"scratch": ["grad_out"]}, "Did you mean 'grad_output'"),
        ({"scratch": "x", "mutates": "x"}, "in both"),
    ],
)
def test_bad_options_name_their_remedy(options, message):
    with pytest.raises(UsageError, match=message):
        check_op(double, rows(), **options)


def test_an_accumulator_in_16_bits_is_found_though_each_element_is_close():
    def product(a, b, dtype):
        total = a.new_zeros(len(a), b.shape[1], dtype=dtype)
        for x, y in zip(a.split(32, 1), b.split(32), strict=True):
            total += (x.float() @ y.float()).to(dtype)
        return total.to(a.dtype)

    samples = [(randn(4, 4096).abs().bfloat16(), randn(4096, 5).abs().bfloat16())]
    options = {"torch_ref": torch.mm, "depth": 0, **FORWARD}
    passes(lambda a, b: product(a, b, torch.float32), samples, **options)
    assert findings(lambda a, b: product(a, b, a.dtype), samples, **options)


def test_a_probability_of_zero_is_tried():
    samples = [(randn(4, 9).softmax(-1),)]
    found = findings(lambda p: -p * p.log(), samples, torch_ref=torch.special.entr, **FORWARD)
    assert (found[0].args[0] == 0).any()


@pytest.mark.parametrize("place", ["a global", "the context"])
def test_a_backward_must_survive_what_happens_after_its_forward(place):
    shared = {}

    class Square(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            (shared if place == "a global" else vars(ctx))["x"] = x.detach()
            return x * x

        @staticmethod
        def backward(ctx, grad):
            return 2 * grad * vars(ctx).get("x", shared.get("x"))

    (finding,) = findings(Square, torch_ref=torch.square, depth=0, derivatives=1)
    assert finding.check == "deferred backward"


def test_a_backward_that_raises_after_another_call_is_a_finding():
    workspaces = {}

    class Square(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            workspace = workspaces.setdefault((x.shape, x.dtype), torch.empty_like(x))
            ctx.save_for_backward(workspace.copy_(x.detach()))
            return x * x

        @staticmethod
        def backward(ctx, grad):
            return 2 * grad * ctx.saved_tensors[0]

    (finding,) = findings(Square, torch_ref=torch.square, depth=0, derivatives=1)
    assert finding.check == "deferred backward" and "inplace operation" in finding.detail


def test_a_reference_that_is_another_function_in_float64_is_not_used_there():
    def reference(x):
        return x * randn(*x.shape)  # The same seed gives other numbers in float64.

    assert findings(lambda x: reference(x) * 1.1, torch_ref=reference, depth=0, **FORWARD)


@pytest.mark.parametrize("weights", [lambda x: x.softmax(-1), torch.sigmoid])
def test_tied_weights_may_be_ranked_in_another_order(weights):
    def by_sorting(x):
        return [y[..., :2] for y in weights(x).sort(dim=-1, descending=True, stable=True)]

    options = {"valid": lambda x: x.shape[-1] >= 2, **FORWARD}
    passes(by_sorting, rows()[:1], torch_ref=lambda x: weights(x).topk(2), **options)


def test_a_backward_that_destroys_what_it_saved_is_found():
    class Exp(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.slope = x.exp()
            return ctx.slope.clone()

        @staticmethod
        def backward(ctx, grad):
            return ctx.slope.mul_(grad).clone()

    assert "has run before" in findings(Exp, torch_ref=torch.exp, depth=0)[0].detail


def test_a_backward_that_runs_only_in_16_bits_is_not_differenced():
    def cube(x):
        assert x.dtype is torch.bfloat16
        return x**3

    samples = [(randn(4, 16).bfloat16(),)]
    with pytest.raises(OpCheckError, match="second derivative") as caught:
        check_op(cube, samples, ref=lambda x: x**3, derivatives=2, depth=0)
    assert not caught.value.report.findings


def test_a_serial_sum_of_an_expanded_constant_is_allowed_its_rounding():
    def total(x):
        return torch.from_numpy(x.numpy().cumsum(dtype=x.numpy().dtype)[-1:]).sum()

    samples = [(torch.tensor(1.3).expand(33, 19, 13),)]
    assert check_op(total, samples, ref=np.sum, depth=0, **FORWARD).checked["values"]


def mu_law(x, channels=256):
    mu = torch.tensor(channels - 1.0, dtype=x.dtype)
    companded = x.sign() * (mu * x.abs()).log1p() / mu.log1p()
    return ((companded + 1) / 2 * mu + 0.5).long()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_an_integer_may_be_truncated_from_a_rounded_16_bit_value(dtype):
    for x in (torch.tensor([-0.487060546875]), torch.tensor([-0.92]), torch.linspace(-1, 1, 4001)):
        passes(mu_law, [(x.to(dtype),)], depth=0)


@pytest.mark.parametrize(
    "op",
    [
        lambda x: (x * 20).long() if x.itemsize == 2 else (x * 20).round().long(),
        lambda x: mu_law(x) + 2 * (x.itemsize == 2),
        lambda x: x.argsort(-1) + (x.itemsize == 2),
    ],
)
def test_other_errors_in_integers_from_16_bits_are_found(op):
    assert findings(op, rows(torch.float16), depth=0)[0].check == "values"


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("op", [lambda x: x.softmax(-1), lambda x: x.softmax(-1).topk(3)])
def test_a_saturated_gradient_may_cancel(op, dtype):
    x = torch.tensor([[132.46268, 120.52548, -142.35818, 75.06717], [-20.3, 300.1, 295.2, 4.0]])
    for each in (x[:1], x[1:], randn(6, 16) * 100):
        passes(op, [(each.to(dtype),)], depth=0)


def test_a_small_gradient_that_does_not_saturate_must_be_right():
    def backward(grad, x):
        norm = x.norm(dim=-1, keepdim=True)
        right = (grad - x * (grad * x).sum(-1, keepdim=True) / norm**2) / norm
        return right * (1.01 if x.dtype is torch.float32 else 1)

    op = function(lambda x: x / x.norm(dim=-1, keepdim=True), backward)
    assert findings(op, [(randn(6, 16) * 1e4,)], depth=0)[0].check == "first derivative"


@pytest.mark.parametrize("outputs", [slice(None), slice(1)])
def test_a_gradient_may_follow_a_tie_that_rounding_has_made(outputs):
    def op(x):
        return x.softmax(-1).topk(3)[outputs]

    tied = torch.tensor([[6.9117636e-09, 1.0670103e-08, 9.32826e-09]])
    for x in (tied, randn(6, 16) * 1e-8, randn(2, 259) * 1e-8):
        passes(op, [(x,)], depth=0)


@pytest.mark.parametrize("shift", [0, 1])
def test_a_wrong_gradient_on_tiny_inputs_is_found_where_nothing_is_tied(shift):
    def backward(grad, x):
        return grad * 2 * (x + shift) * (1.1 if x.dtype is torch.float32 else 1)

    op = function(lambda x: (x + shift) ** 2, backward)
    assert findings(op, [(randn(6, 16) * 1e-8,)], depth=0)[0].check == "first derivative"


@pytest.mark.parametrize("seed", [0, 1])
def test_a_saturated_gradient_may_cancel_to_zero_and_in_the_second_derivative(seed):
    x = torch.randn(6, 16, generator=torch.Generator().manual_seed(seed)) * 100
    passes(lambda x: x.softmax(-1).topk(3), [(x,)])


def test_an_int_past_float16_need_not_give_right_integers_without_a_reference():
    passes(mu_law, [(randn(2, 200).tanh().half(), 256)])
