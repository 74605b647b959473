"""The database on a device with unverified dtypes, and with bugs planted in its kernels."""

import json
import re

import torch
from harness import python, python_on_cuda, write

import devtest

SOURCE = """
    import dataclasses, json

    def planted(name, variant, kernel):
        [op] = [op for op in devtest.op_db if op.full_name == name]

        def function(x, *args, **kwargs):
            return (op.op if x.is_cpu else kernel)(x, *args, **kwargs)

        return dataclasses.replace(op, op=function, variant_test_name=variant)

    def missing(*args, **kwargs):
        raise NotImplementedError("no kernel")

    def needing_contiguity(x):
        torch._check(x.is_contiguous(), lambda: "launch went wrong")
        return x.sin()

    class TestIt(devtest.OpSuite):
        op_list = [
            planted("sin", "right", torch.sin),
            planted("sin", "missing", missing),
            planted("sin", "wide", lambda x: x.sin().double()),
            planted("sin", "strict", needing_contiguity),
            planted("t", "copy", lambda x: x.t().clone()),
            *(op for op in devtest.op_db if op.name == "native_batch_norm"),
            planted("gather", "right", torch.gather),
            planted("gather", "missing", missing),
        ]

    devtest.instantiate_device_type_tests(TestIt, globals())
    kinds = {}
    for name in unittest.TestLoader().getTestCaseNames(TestItSIM):
        if name.startswith(("test_samples", "test_layouts", "test_errors", "test_arguments_n")):
            if name.endswith(("_float32", "_sim")):
                result = TestItSIM(name).run()
                reason = result.skipped[0][1] if result.skipped else None
                kinds[name[5:].partition("_sim")[0]] = reason or result.wasSuccessful()
    print(json.dumps(kinds))
    raise SystemExit
"""


def test_missing_kernels_are_distinguished_from_wrong_ones(tmp_path):
    done = python(tmp_path, write(tmp_path, SOURCE), PYTORCH_TESTING_DEVICE_ONLY_FOR="sim")
    assert done.returncode == 0, done.stderr
    expected = {
        "samples_sin_right": True,
        "layouts_sin_right": True,
        "samples_sin_missing": "Unsupported: no kernel",
        "layouts_sin_missing": "Unsupported: no kernel",
        "samples_sin_wide": False,
        "samples_sin_strict": True,
        "layouts_sin_strict": False,
        "samples_t_copy": False,
        "errors_gather_right": True,
        "arguments_native_batch_norm": True,  # Its kernel crashes on what the reference rejects.
    }
    kinds = json.loads(done.stdout)
    assert {name: kinds[name] for name in expected} == expected
    assert kinds["errors_gather_missing"] is not True


ON_CUDA = """
import dataclasses
[index_add, gelu, mm, histogram] = [
    next(op for op in devtest.op_db if op.full_name == name)
    for name in ("index_add", "nn.functional.gelu", "mm", "histogram")
]

def accumulating_widely(x, dim, index, source, **kwargs):
    return x.double().index_add(dim, index, source.double(), **kwargs).to(x.dtype)

class T(devtest.OpSuite):
    right = dataclasses.replace(index_add, op=accumulating_widely, variant_test_name="right")
    op_list = [index_add, right, gelu, mm, histogram]
devtest.instantiate_device_type_tests(T, globals())
"""


def test_on_cuda_defects_are_known_but_not_required_and_missing_kernels_are_skips(tmp_path):
    expected = {
        "sizes_index_add_cuda_bfloat16": "expected failure",
        "sizes_index_add_right_cuda_bfloat16": "ok",
        "out_nn_functional_gelu_cuda_float32": "expected failure",  # The CPU's kernel is run.
        "samples_mm_cuda_int64": "skipped",
        "samples_histogram_cuda_float32": "skipped",
    }
    names = [f"TCUDA.test_{name}" for name in expected]
    done = python_on_cuda(tmp_path, write(tmp_path, ON_CUDA), "-v", *names)
    outcomes = re.findall(r"TCUDA\.test_(\w+)\) \.\.\. (ok|skipped|expected failure)", done.stderr)
    assert done.returncode == 0 and dict(outcomes) == expected, done.stderr
    assert len(re.findall("skipped .Unsupported: ", done.stderr)) == 2


def test_a_real_gpu_has_only_the_defects_of_its_own_kernels():
    def devices_with_a_defect(name):
        [op] = [op for op in devtest.op_db if op.full_name == name]
        return [
            device
            for device in ("cpu", "cuda:0", "xpu:0")
            if any(each.concerns("test_out", device, torch.float16) for each in op.defects)
        ]

    assert devices_with_a_defect("index_add") == ["cpu", "cuda:0"]
    assert devices_with_a_defect("scatter_add") == ["cuda:0"]
    assert devices_with_a_defect("nn.functional.gelu") == ["cpu"]
