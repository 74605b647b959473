"""A pass of check_op is evidence, and an error is a finding for where it was raised."""

import contextlib
import gc
import math
import shutil
import time

import numpy as np
import pytest
import torch
from opcheck.searching import findings, function, passes, randn, rows

from devtest import OpCheckError, OpCheckWarning, SampleInput, check_op

FORWARD = {"derivatives": 0}


def double(x):
    return x * 2


def row_sum(x):
    return x.sum(-1)


def unmet(op, samples=None, **options):
    with pytest.raises(OpCheckError) as caught:
        check_op(op, samples or rows(), **options)
    assert not caught.value.report.findings
    return caught.value.report.unmet


# What was asked for


def test_a_gradient_that_was_not_judged_is_a_warning_or_a_failure():
    def detached(x):
        return x.detach() * 2

    with pytest.warns(OpCheckWarning, match="derivatives: no output requires grad"):
        check_op(detached, rows(), ref=double, depth=0)
    assert "derivatives" in unmet(detached, ref=double, depth=0, derivatives=1)
    passes(detached, ref=double, depth=0, derivatives=0)


def test_sizes_that_were_not_judged_are_a_warning_or_a_failure():
    options = {"ref": double, "valid": lambda x: x.shape == (4, 16), **FORWARD}
    with pytest.warns(OpCheckWarning, match="other sizes"):
        check_op(double, rows()[:1], **options)
    assert "other sizes" in unmet(double, rows()[:1], depth=1, **options)


def test_a_dtype_that_was_asked_for_must_be_judged():
    def overflows(x):
        return x * 1e10

    dtypes = [torch.float32, torch.float16]
    assert [*unmet(overflows, ref=overflows, dtypes=dtypes, depth=0, **FORWARD)] == ["float16"]
    ignoring = lambda device, dtype: rows()  # noqa: E731
    assert [*unmet(double, ignoring, ref=double, dtypes=dtypes, depth=0)] == ["float16"]


def test_only_the_dtypes_that_were_asked_for_are_mixed():
    seen = set()

    def add(x, y):
        seen.update((x.dtype, y.dtype))
        return x + y

    passes(add, [(randn(3, 5), randn(5))], torch_ref=torch.add, dtypes=[torch.float32], **FORWARD)
    assert seen == {torch.float32}


def test_a_search_that_is_cut_short_fails():
    assert "the limit of 0 seconds" in unmet(double, ref=double, seconds=0)["the remaining inputs"]


def test_the_inputs_do_not_depend_on_garbage_collection():
    def inputs():
        seen = []
        passes(lambda x: (seen.append(x.shape), x * 2)[1], rows()[:1], ref=double, **FORWARD)
        return seen

    def callback(phase, info):  # Hypothesis and profilers register one.
        for _ in range(50):
            pass

    usual, thresholds = inputs(), gc.get_threshold()
    gc.callbacks.append(callback)
    gc.set_threshold(10, 10**6)
    try:
        assert inputs() == usual
    finally:
        gc.set_threshold(*thresholds)
        gc.callbacks.remove(callback)


def test_the_inputs_do_not_depend_on_the_clock(monkeypatch):
    def inputs():
        seen = []
        passes(lambda x: (seen.append(x.shape), x * 2)[1], rows()[:1], ref=double, **FORWARD)
        return seen

    idle, ticks = inputs(), iter(range(0, 10**9, 100))
    for clock in ("monotonic", "perf_counter", "thread_time", "process_time"):
        monkeypatch.setattr(time, clock, lambda: next(ticks))
    assert inputs() == idle and max(map(max, idle)) > 2**16


@pytest.mark.parametrize("kind", ["torch_ref", "ref"])
def test_a_quadratic_reference_stops_the_growth(kind):
    def gaps(x):
        assert len(x) < 10_000
        return abs(x[:, None] - x).sum(-1)

    report = passes(gaps, [(randn(8),)], **{kind: gaps}, **FORWARD)
    assert 1000 < report.longest["dim 0 of x"] < 10_000


def test_sizes_that_only_the_reference_rejects_are_named():
    def drops_the_tail(x):
        return x[..., : x.shape[-1] // 8 * 8].sum(-1)

    def in_blocks(x):
        return x.reshape(*x.shape[:-1], x.shape[-1] // 8, 8).sum((-1, -2))

    with pytest.warns(OpCheckWarning, match="other than multiples of 8: the reference raises"):
        check_op(drops_the_tail, rows(), ref=in_blocks, **FORWARD)

    def short_only(x):
        assert x.shape[-1] < 1000
        return x.sum(-1)

    with pytest.warns(OpCheckWarning, match=r"larger inputs that the reference rejects: .*1031"):
        check_op(lambda x: x[..., :1024].sum(-1), rows(), ref=short_only, **FORWARD)


# Derivatives


def test_a_backward_that_refuses_float64_is_still_checked():
    def backward(grad, x):
        assert grad.dtype is not torch.float64
        return 1000 * grad

    assert findings(function(double, backward), ref=double, depth=0)[0].check == "first derivative"


@pytest.mark.parametrize("options", [{"ref": double}, {"torch_ref": double}, {}])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_wrong_float64_backward_does_not_overrule_the_reference(options, dtype):
    op = function(double, lambda grad, x: grad * (7 if grad.dtype is torch.float64 else 2))
    assert passes(op, rows(dtype), depth=0, **options).checked["first derivative"]


@pytest.mark.parametrize("declared", ["mutates", "scratch"])
@pytest.mark.parametrize("kind", ["torch_ref", "ref"])
def test_an_argument_that_is_overwritten_is_still_differentiated(declared, kind):
    def keeping_its_gradient_in(factor):
        def forward(x):
            y = x.sum(-1)
            x.data.fill_(factor)
            return y

        return function(forward, lambda grad, x: grad[..., None] * x)

    options = {kind: row_sum, declared: ["x"], "depth": 0}
    with pytest.warns(OpCheckWarning) if declared == "mutates" else contextlib.nullcontext():
        assert check_op(keeping_its_gradient_in(1), rows(), **options).checked["first derivative"]
    assert findings(keeping_its_gradient_in(3), **options)[0].check == "first derivative"


@pytest.mark.parametrize("options", [{"ref": np.multiply}, {"torch_ref": torch.mul}, {}])
def test_a_gradient_of_none_is_found_unless_the_samples_excuse_it(options):
    op = function(torch.mul, lambda grad, x, w: (grad * w, None))
    (finding,) = findings(op, [(randn(3, 5), randn(3, 5) + 1)], depth=0, **options)
    assert "is None for" in finding.detail
    passes(op, [(randn(3, 5).requires_grad_(), randn(3, 5) + 1)], depth=0, **options)


class SavesItsSlope(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x.cos())
        return x.sin()

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[0]


@pytest.mark.parametrize(
    "op",
    [
        SavesItsSlope,
        function(torch.sin, lambda g, x: (g * x.cos()).data),
        function(torch.sin, lambda g, x: g * x.data.cos()),
    ],
)
def test_a_kernel_that_is_differentiable_once_is_blamed_only_if_two_were_asked_for(op):
    assert "second derivative" in passes(op, torch_ref=torch.sin, depth=0).not_checked
    with pytest.raises(OpCheckError, match=r"(?i)second derivative"):
        check_op(op, rows(), torch_ref=torch.sin, depth=0, derivatives=2)


# Refusals and crashes


def raising_on_long_rows(error):
    def kernel(x):
        if x.shape[-1] > 200:
            raise error
        return x * 2

    return kernel


@pytest.mark.parametrize("text", ["Cannot launch: the row overflows", "segmentation", "bad"])
def test_its_own_check_is_a_refusal_whatever_it_says(text):
    report = passes(raising_on_long_rows(RuntimeError(text)), ref=double, **FORWARD)
    assert text in report.not_checked["some inputs with other sizes"]


@pytest.mark.parametrize("text", ["tail block overflow, expected 0", "cannot allocate"])
def test_an_error_on_a_size_that_valid_accepts_is_a_finding(text):
    op = raising_on_long_rows(ValueError(text))
    (finding,) = findings(op, ref=double, valid=lambda x: x.dim() > 0, **FORWARD)
    assert finding.check == "crashes" and finding.args[0].shape[-1] == 201


EXTENSION = """
#include <ATen/core/Tensor.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/utils/pybind.h>

at::Tensor twice(at::Tensor x) {
  TORCH_CHECK(x.dim() == 0 || x.size(-1) <= 200, "the row overflows");
  return x.add(x);
}

PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) { m.def("twice", torch::wrap_pybind_function(twice)); }
"""


@pytest.mark.slow
@pytest.mark.skipif(not (shutil.which("ninja") and shutil.which("c++")), reason="needs a compiler")
def test_an_input_check_in_an_extension_is_a_refusal(tmp_path):
    from torch.utils.cpp_extension import load

    (source := tmp_path / "rows.cpp").write_text(EXTENSION)
    extension = load("short_rows", [str(source)], build_directory=str(tmp_path))

    def wrapper(x):
        return extension.twice(x.contiguous())

    report = passes(wrapper, ref=double, **FORWARD)
    assert "the row overflows" in report.not_checked["some inputs with other sizes"]
    (finding,) = findings(wrapper, ref=double, valid=lambda x: x.dim() > 0, **FORWARD)
    assert finding.check == "crashes" and finding.args[0].shape[-1] == 201


def test_the_failure_of_a_library_is_a_finding():
    op = raising_on_long_rows(RuntimeError("cuDNN error: CUDNN_STATUS_EXECUTION_FAILED"))
    assert findings(op, ref=double, **FORWARD)[0].check == "crashes"


def test_an_error_of_torchs_inside_the_kernel_is_a_finding():
    def in_pairs(x):
        return x.unflatten(-1, (-1, 2)).sum((-1, -2))

    assert findings(in_pairs, torch_ref=row_sum, **FORWARD)[0].check == "crashes"


def test_an_empty_reduction_must_give_the_references_value():
    def logsumexp(x):
        return x.amax(-1).clamp(0, 0) + x.sum(-1)

    keys = [each.key for each in findings(logsumexp, torch_ref=row_sum, **FORWARD)]
    assert "crashes: empty" in keys
    passes(lambda x: x.sum(-1) * (1 / x.shape[-1]), torch_ref=lambda x: x.mean(-1), **FORWARD)


# Going on after a finding


def has_two_bugs(x):
    return x[..., :1024].sum(-1) * (len(x) // len(x))


def test_a_finding_on_an_empty_batch_does_not_end_the_search():
    keys = {each.key for each in findings(has_two_bugs, ref=row_sum, **FORWARD)}
    assert keys == {"crashes: empty", "values: long"}


def test_known_findings_are_accepted():
    (finding,) = findings(has_two_bugs, ref=row_sum, known=" Crashes:  empty", **FORWARD)
    assert finding.key == "values: long"
    known = ["crashes", lambda finding: finding.args[0].shape[-1] == 1025]
    assert len(passes(has_two_bugs, ref=row_sum, known=known, **FORWARD).accepted) == 2
    with pytest.warns(OpCheckWarning, match=r"'crashes: empty'.*did not occur"):
        check_op(double, rows(), ref=double, known=["crashes: empty"], depth=0)


def test_comparing_only_nans_fails():
    assert "anything" in unmet(lambda x: x * math.nan, torch_ref=lambda x: x * math.nan, depth=0)


def test_an_accepted_finding_excuses_nothing_else():
    def detached(x):
        return x.detach() * (2 * len(x) // len(x))

    assert "derivatives" in unmet(detached, ref=double, known="crashes: empty", derivatives=1)


def test_what_is_detached_is_compared_with_a_torch_reference():
    samples = [(randn(5, 8), randn(8))]
    (finding,) = findings(lambda x, w: x * w.detach(), samples, torch_ref=torch.mul, depth=0)
    assert "is None for w" in finding.detail
    passes(lambda x: (x.sin(), x.data.cos()), torch_ref=lambda x: (x.sin(), x.data.cos()), depth=0)
    with pytest.warns(OpCheckWarning, match="the derivatives of output 1"):
        check_op(
            lambda x: (x.sin(), x.data.cos()),
            rows(),
            torch_ref=lambda x: (x.sin(), x.cos()),
            depth=0,
        )


def test_lengths_at_which_the_reference_is_nan_do_not_count():
    def reference(x):
        return x * (2 if x.shape[-1] < 200 else math.nan)

    with pytest.warns(OpCheckWarning, match="some long inputs"):
        assert "dim 1 of x" not in check_op(double, rows()[:1], ref=reference, **FORWARD).longest


@pytest.mark.parametrize("names", ["_0, _1", "_, __", "x, _x", "_if, if_", "op, op_", "_0, arg0"])
def test_a_reproduction_is_valid_for_any_argument_names(names):
    op = eval(f"lambda {names}: torch.sub({names}) * 3")
    samples = [(randn(2, 3), randn(2, 3) + 1)]  # It is right if the two get the same variable.
    findings(op, samples, torch_ref=torch.sub, depth=0)


def test_a_reproduction_is_valid_for_any_keyword():
    def op(x, **others):
        return others["a-b"].add_(x) * 1

    sample = SampleInput(randn(2, 3), kwargs={"a-b": randn(2, 3)})
    assert findings(op, [sample], depth=0, **FORWARD)[0].check == "mutated input"


def test_an_infinity_is_an_answer_for_an_empty_row_and_nan_is_not():
    def logsumexp(x):
        return x.logsumexp(-1) + 0 * x.isnan().amax(-1)

    def mean(x):
        return x.mean(-1) + 0 * x.isnan().amax(-1)

    (found,) = findings(logsumexp, torch_ref=lambda x: x.logsumexp(-1), **FORWARD)
    assert found.key == "crashes: empty"
    passes(mean, torch_ref=lambda x: x.mean(-1), **FORWARD)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn])
def test_a_narrow_output_is_found_without_a_reference(dtype):
    def op(x):
        return x.tanh().to(dtype) if x.dtype is torch.float32 else x.tanh()

    assert findings(op, depth=0, **FORWARD)[0].check == "output dtype"
    passes(op, out_dtype=dtype, depth=0, **FORWARD)
    passes(lambda x: x.tanh().to(dtype), depth=0, **FORWARD)


def test_a_crash_says_that_valid_accepted_the_input():
    def op(x):
        return x.view(-1, 2).view(x.shape) * 2

    options = {"torch_ref": double, **FORWARD}
    found = findings(op, valid=lambda x: x.is_contiguous() and x.numel() > 0, **options)[0]
    assert "`valid` accepted this input" in found.detail and "make `valid` reject" in found.detail
    assert "`valid`" not in findings(op, **options)[0].detail


@pytest.mark.parametrize("kind", ["broadcast", "factory", "operators", "lines"])
def test_a_scalar_that_makes_a_call_expensive_is_left_out_and_noted(kind):
    def op(x, rate):
        size = rate if rate == 100_001 else 1
        if kind == "broadcast":
            torch.ones(size, 1) + torch.ones(size)
        elif kind == "factory":
            torch.ones(size, size)
        elif kind == "operators":
            for _ in range(size**2):
                x.neg()
        else:
            for _ in range(size**2):
                pass
        return x * 2

    report = passes(op, [(randn(5), 100_000)], **FORWARD)
    assert "rate=100001 costs far more" in report.not_checked["some values of rate"]
    assert report.inputs["arguments"]
