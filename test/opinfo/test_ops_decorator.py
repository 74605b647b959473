"""``@ops`` and the rules that skip or decorate an operator's tests."""

import warnings

import pytest
import torch
from harness import run

import devtest


def make_op(name="neg", count=3, **options):
    def samples(op, device, dtype, requires_grad, **_):
        for size in range(1, count + 1):
            yield devtest.SampleInput(devtest.make_tensor(size, device=device, dtype=dtype))

    options = {"dtypes": (torch.float32, torch.int8)} | options
    return devtest.OpInfo(name, sample_inputs_func=samples, **options)


def run_ops(op, body="pass", decorator="", arguments="", **names):
    return run(
        f"""
        from devtest import *
        class TestOps(TestCase):
            {decorator}
            @ops([op], {arguments})
            def test_forward(self, device, dtype, op):
                {body}
        instantiate_device_type_tests(TestOps, globals())
        """,
        op=op,
        **names,
    )


@pytest.mark.parametrize(
    ("samples", "label"),
    [
        ("op.sample_inputs(device, dtype)", "Sample"),
        ("list(op.sample_inputs(device, dtype))", "Last in use: sample"),
    ],
)
def test_a_failure_names_its_sample_and_stays_a_failure(samples, label):
    outcomes = run_ops(make_op(), f"for s in {samples}: self.assertNotEqual(len(s.input), 2)")
    name = "TestOpsCPU.test_forward_neg_cpu_float32"
    assert outcomes.kinds[name] == "fail"
    assert f"{label} 1: x float32 (2,), strides (1,)" in outcomes.texts[name]


def test_a_sample_is_the_same_alone_as_among_the_others(monkeypatch):
    def drawn():
        seen = []
        draw = "s.input.tolist(), torch.rand(len(s.input)).tolist()"
        body = f"seen.extend(({draw}) for s in op.sample_inputs(device, dtype))"
        run_ops(make_op(dtypes=[torch.float32]), body, seen=seen)
        return seen

    together = drawn()
    assert together[0][0][0] != together[1][0][0]
    monkeypatch.setenv("PYTORCH_OPINFO_SAMPLE_INPUT_INDEX", "2")
    assert drawn() == together[2:]


def test_no_samples_or_no_dtype_is_a_visible_skip():
    outcomes = run_ops(make_op(count=0), "for s in op.sample_inputs(device, dtype): pass")
    assert set(outcomes.kinds.values()) == {"skip"}
    assert set(outcomes.texts.values()) == {"neg has no samples"}
    outcomes = run_ops(make_op(), arguments="allowed_dtypes=[torch.bool]")
    assert outcomes.kinds == {"TestOpsCPU.test_forward_cpu": "skip"}


@pytest.mark.parametrize(
    ("rule", "kinds"),
    [
        (devtest.SkipInfo("TestOps", "test_forward", dtypes=[torch.int8]), ["fail", "skip"]),
        (devtest.SkipInfo(device_type="CPU", expected_failure=True), ["xfail", "xfail"]),
        (devtest.SkipInfo(device_type="cuda"), ["fail", "fail"]),
        (devtest.SkipInfo("TestOther", "test_other"), ["fail", "fail"]),
        (devtest.SkipInfo(active_if=lambda p: p["dtype"].is_floating_point), ["skip", "fail"]),
        (devtest.DecorateInfo(devtest.precisionOverride({torch.float32: 1})), ["pass", "fail"]),
        (devtest.precisionOverride({torch.int8: 1}), ["fail", "pass"]),
    ],
)
@pytest.mark.filterwarnings("error")
def test_an_operators_rules(rule, kinds):
    outcomes = run_ops(make_op(decorators=[rule]), "self.assertEqual(1.0, 2.0)")
    assert list(outcomes.kinds.values()) == kinds


def test_skip_ops():
    decorator = "@skipOps({skip('neg', dtypes=[torch.int8]), xfail('neg'), skip('other')})"
    assert list(run_ops(make_op(), "1 / 0", decorator).kinds.values()) == ["xfail", "skip"]


@pytest.mark.parametrize(
    ("rule", "decorator", "meant"),
    [
        (("TestOps", "test_froward"), "", "test_forward"),
        ((None, "test_forwards"), "", "test_forward"),
        (("TestOpsCPU", "test_forward"), "", "TestOps"),
        ((None, "test_forward_cpu"), "", "test_forward"),
        (("TestOp", "test_forward"), "", "TestOps"),
        (("Elsewhere",), "@skipOps([skip('negatve')])", "negative"),
    ],
)
def test_a_misspelt_rule_is_reported(rule, decorator, meant):
    with warnings.catch_warnings(record=True, action="always") as caught:
        run_ops(make_op("negative", skips=[devtest.SkipInfo(*rule)]), decorator=decorator)
    (warning,) = caught
    assert warning.category is devtest.UsageWarning
    assert f"Did you mean {meant!r}?" in str(warning.message)


def test_a_rule_for_a_misspelt_device_is_refused():
    with pytest.raises(devtest.UsageError, match="Did you mean 'cuda'"):
        devtest.SkipInfo("TestOps", device_type="cdua")


def test_operators_with_no_dtype_in_common_are_one_skip():
    operators = [op for op in devtest.op_db if op.name in ("sin", "bitwise_and", "gcd")]
    source = """
        class T(TestCase):
            @devtest.parametrize("n", [1, 2])
            @devtest.ops(operators, allowed_dtypes=[torch.float32])
            def test(self, device, dtype, op, n): pass
        devtest.instantiate_device_type_tests(T, globals())
    """
    outcomes = run(source, operators=operators)
    assert sorted(outcomes.kinds.values()) == ["pass", "pass", "skip"]
    assert "2 operators have no dtype" in (text := outcomes.texts["TCPU.test_cpu"])
    assert "bitwise_and" in text and "gcd" in text
