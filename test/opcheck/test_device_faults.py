"""``check_op`` on a kernel that leaves its device unusable, as a fault on a real GPU does."""

import json

import pytest
import torch
from harness import python_on_cuda, slow, write

import devtest

SEARCH = """
import json, sys
# The simulator's own device type would turn an assert into an ordinary error.
devtest.register_device_type(devtest.Accelerator("cuda"))
calls_after_fault = None

def fault(x):
    global calls_after_fault
    x.new_ones(1)[torch.tensor([7], device=x.device)]
    calls_after_fault = 0

def double(x):
    global calls_after_fault
    if calls_after_fault is not None:
        calls_after_fault += 1
    return x * 2

def on_a_layout(x):
    y = double(x)
    if not x.is_contiguous():
        fault(x)
    return y

def on_a_sample(x):
    y = double(x)
    fault(x)
    return y

def while_shrinking(x):
    y = double(x) + 1
    if x.numel() == 4:
        fault(x)
    return y

class InTheBackward(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: double(x))
    backward = staticmethod(lambda ctx, grad: (fault(grad), grad * 2)[1])

class T(TestCase):
    def test(self):
        samples = [(torch.randn(4, 5),)]
        with self.assertRaises(devtest.OpCheckError) as caught:
            devtest.check_op(globals()[kernel], samples, ref=lambda x: x * 2, device="cuda")
        report = caught.exception.report
        findings = [[x.check, x.cause, x.input, x.detail] for x in report.findings]
        assert all(x.args[0].is_cpu and "cuda" in x.reproduction for x in report.findings)
        assert "unusable" in report.not_checked["the remaining inputs"] and not calls_after_fault
        print(json.dumps([findings, report.checked]))
"""


def search(folder, kernel):
    done = python_on_cuda(folder, write(folder, f"kernel = {kernel!r}" + SEARCH))
    assert done.stdout and "T.test left cuda unusable" in done.stderr, done.stderr
    return json.loads(done.stdout)


def test_the_finding_names_the_derived_input(tmp_path):
    [(check, cause, given, detail)], checked = search(tmp_path, "on_a_layout")
    assert check == "device fault" and cause.startswith("sample 0 in float32, with x ")
    assert given.startswith("x float32 (4, 5), strides") and checked["values"]
    assert detail.startswith("It leaves cuda unusable: AcceleratorError: CUDA error: device-side")


@pytest.mark.parametrize(
    ("kernel", "subject", "absent"),
    [
        slow("on_a_sample", "It", "values"),
        slow("InTheBackward", "Its backward", "first derivative"),
    ],
)
def test_what_faulted_does_not_count_as_checked(tmp_path, kernel, subject, absent):
    [(check, _, given, detail)], checked = search(tmp_path, kernel)
    assert (check, given) == ("device fault", "x float32 (4, 5)") and absent not in checked
    assert detail.startswith(f"{subject} leaves cuda unusable")


@pytest.mark.slow
def test_a_fault_while_shrinking_keeps_the_first_finding(tmp_path):
    (first, second), _ = search(tmp_path, "while_shrinking")
    assert first[:3] == ["values", "sample 0 in float32", "x float32 (4, 5)"]
    assert second[0] == "device fault" and "shrink" in second[1]


def test_16_bit_floats_are_accumulated_in_float32_during_the_search(request):
    matmul, seen = torch.backends.cuda.matmul, set()
    matmul.allow_fp16_accumulation = True
    request.addfinalizer(lambda: setattr(matmul, "allow_fp16_accumulation", False))

    def switches():
        return (
            matmul.allow_fp16_accumulation,
            matmul.allow_fp16_reduced_precision_reduction,
            matmul.allow_bf16_reduced_precision_reduction,
        )

    def double(x):
        seen.add(switches())
        return x * 2

    devtest.check_op(double, [(torch.ones(3),)], depth=0)
    assert seen == {(False, False, False)} and switches() == (True, True, True)
