"""No tolerance of a test or of a back end loosens a check that devtest makes exactly."""

import json

import pytest

LOOSE = 'device = "cpu"\n[[tolerance]]\nreason = "slow hardware"\ntest = "*"\natol = 0.01\n'

SUITE = """
from devtest import OpInfo, SampleInput, cases, dtypes, precisionOverride

def doubling(x):
    result = x * 2
    x.add_(0.001 if x.is_floating_point() else 1)
    return result

def samples(op, device, dtype, requires_grad, **kwargs):
    yield SampleInput(torch.ones(3, dtype=dtype))

def double(x, out=None):
    return x * 2 if out is None else out.copy_(doubling(x))

class T(TestCase):
    precision = PRECISION

    @dtypes(torch.float32, torch.int64)
    @precisionOverride({torch.int64: 1})
    @cases(RECORDS)
    def test_case(self, device, dtype, case):
        case.check(doubling, "x")

    def test_accuracy(self, device):
        devtest.assert_accurate(torch.tensor([1]), torch.tensor([1.001], dtype=torch.float64))

class S(devtest.OpSuite):
    precision = PRECISION
    op_list = [
        OpInfo("double", op=double, dtypes=[torch.float32], sample_inputs_func=samples),
        OpInfo("doubling", op=doubling, dtypes=[torch.float32], sample_inputs_func=samples),
    ]

for template in (T, S):
    devtest.instantiate_device_type_tests(template, globals())
del template
"""
COMPLAINTS = {
    "TCPU.test_case_one_cpu_float32": "The argument `x` was changed",
    "TCPU.test_case_one_cpu_int64": "The argument `x` was changed",
    "TCPU.test_accuracy_cpu": "1 vs 1.001",
    "SCPU.test_out_double_cpu_float32": "changes an argument",
    "SCPU.test_samples_doubling_cpu_float32": "It changes",
}


@pytest.mark.parametrize(("expectations", "precision"), [(LOOSE, 0), ('device = "cpu"', 0.01)])
def test_an_exact_check_stays_exact(expect, tmp_path, expectations, precision):
    records = tmp_path / "records.json"
    records.write_text(json.dumps([{"name": "one", "x": [1, 2], "expected": [2, 4]}]))
    source = f"RECORDS, PRECISION = {str(records)!r}, {precision}\n{SUITE}"
    run = expect(expectations, " ".join(COMPLAINTS), source)
    assert run.outcomes == dict.fromkeys(COMPLAINTS, "failed"), run.printed
    for name, complaint in COMPLAINTS.items():
        assert complaint in run.text(name)


def test_an_override_does_not_undo_a_tolerance_in_the_search(expect):
    source = """
from devtest import OpInfo, SampleInput, precisionOverride

class S(devtest.OpSuite):
    op_list = [
        OpInfo(
            "rough",
            op=lambda x: x * 1.001,
            ref=lambda x: x,
            dtypes=[torch.float32],
            sample_inputs_func=lambda *args, **kwargs: [SampleInput(torch.ones(3))],
            decorators=[precisionOverride({torch.float32: 1e-5})],
        )
    ]

devtest.instantiate_device_type_tests(S, globals())
"""
    name = "SCPU.test_samples_rough_cpu_float32"
    assert expect('device = "cpu"', name, source).outcomes == {name: "failed"}
    assert expect(LOOSE, name, source).outcomes == {name: "passed"}
