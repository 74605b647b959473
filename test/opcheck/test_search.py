"""check_op, through the kinds of operator and the options that users give it."""

import functools
import math

import numpy as np
import pytest
import torch
from opcheck.searching import findings, rows

import devtest
from devtest import OpCheckError, OpInfo, SampleInput, UsageError, check_op

pytestmark = pytest.mark.filterwarnings("ignore::devtest.OpCheckWarning")


def double(x):
    return x * 2


def row_sum(x):
    return x.sum(-1)


def drops_the_tail(x):
    return x[..., : x.shape[-1] // 8 * 8].sum(-1)


def ignores_strides(x):
    return x.as_strided(x.shape, torch.empty(x.shape).stride()) * 2


def drops_nan(x):
    return x.nan_to_num(0, math.inf, -math.inf) * 2


def stops_at_a_block(x):
    return x[..., :1024].sum(-1)


def leaves_a_row_unwritten(x):
    out = torch.empty_like(x, memory_format=torch.contiguous_format)
    out[: len(x) // 2 * 2] = x[: len(x) // 2 * 2].detach() * 2
    return out


def changes_its_input(x):
    return x.detach().mul_(2).clone()


def divides_by_the_batch(x):
    return x * (2 * len(x) // len(x))


class WrongGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, grad):
        return grad * 2.01


class WrongSecondGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.sin()

    @staticmethod
    def backward(ctx, grad):
        (x,) = ctx.saved_tensors
        return grad * (x.cos().detach() + x - x.detach())


class Once(WrongGradient):
    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx, grad):
        return grad * 2


@torch.library.custom_op("check_op_tests::wrong_fake", mutates_args=())
def wrong_fake(x: torch.Tensor) -> torch.Tensor:
    return (x * 2).contiguous()


wrong_fake.register_fake(lambda x: x.new_empty(x.shape, dtype=torch.int32))


@torch.library.custom_op("check_op_tests::step", mutates_args=["weight"])
def step(weight: torch.Tensor, grad: torch.Tensor) -> None:
    weight.copy_(weight - grad / 2)


BUGS = [
    (drops_the_tail, row_sum, "values", "other sizes"),
    (stops_at_a_block, row_sum, "values", "other sizes"),
    (ignores_strides, double, "values", "x with gaps"),
    (drops_nan, double, "values", "NaN"),
    (leaves_a_row_unwritten, double, "unwritten output", "other sizes"),
    (changes_its_input, double, "mutated input", "sample 0"),
    (divides_by_the_batch, double, "crashes", "other sizes"),
    (WrongGradient, double, "first derivative", "sample 0"),
    (WrongSecondGradient, np.sin, "second derivative", "sample 0"),
    (wrong_fake, double, "fake kernel", "sample 0"),
]


@pytest.mark.parametrize(("op", "ref", "check", "cause"), BUGS)
def test_a_bug_is_one_finding_with_code_that_shows_it_again(op, ref, check, cause):
    (finding,) = findings(op, ref=ref)
    assert finding.check == check
    assert cause in finding.cause
    with pytest.raises(OpCheckError) as again:
        exec(finding.reproduction, {"op": op, "ref": ref, "torch": torch, "devtest": devtest})
    assert again.value.report.findings[0].check == check


def test_the_input_is_shrunk_to_the_limit_that_the_kernel_has():
    (finding,) = findings(stops_at_a_block, ref=row_sum)
    assert finding.args[0].numel() == finding.args[0].shape[-1] == 1025


def test_without_a_reference_another_layout_is_compared_with_the_contiguous_result():
    assert findings(ignores_strides)[0].check == "values"


def test_without_a_reference_the_float64_result_is_used():
    def overflows(x):
        return x / (x * x).sum(-1, keepdim=True).add(1).sqrt()

    (finding, *_) = findings(overflows, lambda device, dtype: rows(dtype))
    assert "float16" in finding.cause


INTEGERS = torch.arange(24).view(4, 6) % 5 - 1
HALF_ZEROS = rows()[0][0].relu()


@pytest.mark.parametrize(
    ("op", "ref", "x"),
    [
        (lambda x: x @ x.T * 0, lambda x: x.astype(np.int32) @ x.astype(np.int32).T, INTEGERS),
        (lambda x: x + 100, lambda x: x * 1.0, INTEGERS),
        (lambda x: x > 2, lambda x: x >= 2, INTEGERS),
        (lambda x: x.flatten(), np.unique, INTEGERS),
        (lambda x: (x >= 0).sum(-1), lambda x: (x > 0).sum(-1), HALF_ZEROS),
        (lambda x: x[x >= 0], lambda x: x[x > 0], HALF_ZEROS),
        (lambda x: x.argmin(-1) - 77, lambda x: x.argmin(-1), HALF_ZEROS),
    ],
)
def test_an_exact_answer_is_not_accepted_as_a_tie(op, ref, x):
    assert findings(op, [(x,)], ref=ref, depth=0)[0].check == "values"


@pytest.mark.parametrize("x", [INTEGERS, HALF_ZEROS])
def test_a_tie_may_be_broken_either_way(x):
    def last_minimum(x):
        return x.shape[-1] - 1 - x.flip(-1).argmin(-1)

    assert "ties" in check_op(last_minimum, [(x,)], ref=lambda x: x.argmin(-1)).not_checked


def test_the_forward_path_for_training_is_checked():
    def skips_work_in_training(x):
        return x * 2 + x.requires_grad

    (finding,) = findings(skips_work_in_training, ref=double)
    assert "only while no input requires grad" in finding.detail


def test_derivatives_are_checked_in_inference_mode():
    with torch.inference_mode():
        assert findings(WrongGradient, ref=double, depth=0)[0].check == "first derivative"


def test_what_is_written_is_checked_beside_what_is_returned():
    def accumulating(sign):
        def op(x, total):
            total += sign * x
            return x * 2

        return op

    samples, options = [(x, x.cos()) for (x,) in rows()], {"mutates": ["total"], "depth": 0}
    check_op(accumulating(1), samples, ref=accumulating(1), **options)
    assert findings(accumulating(-1), samples, ref=accumulating(1), **options)


def test_outputs_are_matched_by_key_and_may_be_none():
    def ref(x):
        return {"b": x * 3, "a": x * 2, "absent": None, "z": None}

    check_op(lambda x: dict(sorted(ref(x).items())), rows(), ref=ref, depth=0)
    assert findings(lambda x: ref(x) | {"b": x * 2, "a": x * 3}, ref=ref, depth=0)


def test_a_module_keeps_its_buffers():
    module = torch.nn.BatchNorm1d(16)
    report = check_op(module, rows()[:1])
    assert not module.running_mean.any()
    assert report.checked["first derivative"]


def test_a_cast_to_a_low_precision_float_is_not_compared_with_finite_differences():
    check_op(lambda x: x.to(torch.float8_e4m3fn), rows(), depth=0)


def test_a_gradient_is_not_reported_where_the_output_overflows():
    x = torch.tensor([[1.5, 2.0], [2.5, 1.0]], dtype=torch.float16)
    check_op(lambda x: x.cumprod(-1), [(x,)], ref=lambda x: x.cumprod(-1))


def test_truncation_is_told_from_values_that_round_down_by_chance():
    def truncated(x):
        return (
            ((x.detach().float() * 1.37).view(torch.int32) & -65536).view(torch.float32).bfloat16()
        )

    x = torch.linspace(1, 900, 500).bfloat16()
    (finding,) = findings(truncated, [(x,)], ref=lambda x: x * 1.37, depth=0)
    assert "rounded towards zero" in finding.detail
    clustered = torch.linspace(-0.004, 0.004, 500).bfloat16()
    check_op(lambda x: torch.full_like(x, 2.5), [(clustered,)], ref=lambda x: x + 2.508, depth=0)


def test_out_may_be_resized():
    samples = [(x, torch.empty_like(x)) for (x,) in rows()]
    check_op(lambda x, out: torch.mul(x, 2, out=out), samples, ref=lambda x, out: x * 2)


def test_a_pass_reports_what_it_checked():
    report = check_op(torch.tanh, rows(), ref=np.tanh)
    assert all(report.inputs[kind] for kind in ("samples", "layouts", "sizes", "values"))
    assert all(report.checked[check] for check in ("values", "second call", "second derivative"))
    assert str(report).startswith("tanh: no findings.")


@pytest.mark.parametrize("message", ["x must be contiguous", "x lacks the default strides"])
def test_a_refused_layout_is_noted_once(message):
    def contiguous_only(x):
        if not x.is_contiguous():
            raise ValueError(message)
        return x * 2

    report = check_op(contiguous_only, rows(), ref=double)
    assert list(report.not_checked) == ["some inputs with other layouts"]
    assert message in report.not_checked["some inputs with other layouts"]


@pytest.mark.parametrize(
    ("op", "left_out"), [(Once, "second derivative"), (lambda x: x.detach() * 2, "derivatives")]
)
def test_a_missing_derivative_is_not_a_finding(op, left_out):
    assert left_out in check_op(op, rows(), ref=double).not_checked


def test_a_refused_dtype_is_a_finding_only_if_it_was_asked_for():
    def single_only(x):
        assert x.dtype is torch.float32, "only float32 is supported"
        return x * 2

    options = {"samples": lambda device, dtype: rows(dtype), "ref": double, "depth": 0}
    assert "float16" in check_op(single_only, **options).not_checked
    assert findings(single_only, dtypes=[torch.float16], **options)[0].check == "crashes"


@pytest.mark.parametrize("value", [lambda x: x * math.nan, lambda x: x[:0]])
def test_comparing_nothing_is_a_failure(value):
    with pytest.raises(OpCheckError, match="nothing was compared"):
        check_op(value, rows(), ref=value)


def test_valid_keeps_inputs_from_the_kernel():
    options = {"ref": row_sum, "valid": lambda x: x.shape[-1] % 8 == 0}
    assert check_op(drops_the_tail, rows(), **options).inputs["sizes"]


def test_mutates_makes_the_new_value_an_output():
    assert check_op(changes_its_input, rows(), ref=double, mutates=["x"]).checked["values"]


def test_an_update_that_autograd_does_not_see_has_no_derivative_to_check():
    samples = [(x, x.cos()) for (x,) in rows()]
    report = check_op(step, samples, ref=lambda weight, grad: weight - grad / 2)
    assert report.checked["values"]
    assert not report.checked["first derivative"]


def test_arithmetic_that_copies_at_odd_sizes_may_lose_the_sign_of_zero():
    def blend(x):
        return x[..., :1] + (x[..., -1:] - x[..., :1]) / 4

    check_op(blend, rows(), ref=lambda x: 0.75 * x[..., :1] + 0.25 * x[..., -1:])


def test_slack_allows_an_approximation():
    def rough(x):
        return x * 2.0001

    assert findings(rough, ref=double, depth=0)
    check_op(rough, rows(), ref=double, depth=0, slack=100)


def test_keyword_arguments_are_varied():
    def forgets_negative_dims(x, *, dim):
        return x.cumsum(max(dim, 0))

    samples = [SampleInput(x, dim=1) for (x,) in rows()]
    (finding, *_) = findings(forgets_negative_dims, samples, ref=lambda x, dim: x.cumsum(dim))
    assert finding.kwargs["dim"] < 0


def test_an_opinfo_brings_its_samples_dtypes_and_reference():
    def samples(op, device, dtype, requires_grad, **kwargs):
        return [SampleInput(x) for (x,) in rows(dtype)]

    entry = functools.partial(
        OpInfo, "row_sum", ref=row_sum, dtypes=[torch.float64], sample_inputs_func=samples
    )
    assert check_op(entry(op=row_sum)).checked["values"]
    with pytest.raises(OpCheckError, match="float64, with other sizes"):
        check_op(entry(op=drops_the_tail))


def test_the_samples_and_the_random_state_are_left_alone():
    samples, state = rows(), torch.get_rng_state()
    findings(changes_its_input, samples, ref=double)
    devtest.assert_close(samples, rows(), rtol=0, atol=0)
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize(
    ("op", "samples", "options", "message"),
    [
        (double, [], {}, "has no samples"),
        (double, ["text"], {}, "Give a tuple"),
        (double, rows(), {"dtypes": []}, "dtypes"),
        (double, rows(), {"mutates": ["y"]}, r"mutates names \['y'\]"),
        (double, rows(), {"derivatives": 3}, "0, 1 or 2"),
        (double, rows(), {"ref": torch.sin}, "NumPy arrays"),
        (torch.nn.functional.dropout, rows(), {}, "draws random numbers"),
        (double, rows(), {"valid": lambda x: x > 0}, "No sample of double is valid"),
        (double, [(torch.ones(3, device="meta"),)], {}, "on a real device"),
        ("double", rows(), {}, "Pass a function"),
    ],
)
def test_bad_input_names_its_remedy(op, samples, options, message):
    with pytest.raises(UsageError, match=message):
        check_op(op, samples, **options)
