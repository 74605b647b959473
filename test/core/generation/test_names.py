"""Generated names, which vendors' skip lists are keyed on."""

import json
import unittest

from harness import load, python, run

SUITE = """
import json, unittest, torch, numpy
{imports}

op = OpInfo("nn.functional.relu", variant_test_name="v.1", op=torch.relu, dtypes=floating_types(),
            backward_dtypes=(torch.float64,), sample_inputs_func=lambda *a, **k: [])

class Mixin:
    def test_inherited(self): pass

class TestDevice(Mixin, TestCase):
    def test_plain(self): pass
    @onlyCUDA
    @dtypes(torch.half, torch.bool)
    def test_dtypes(self, device, dtype): pass
    @dtypesIfCPU(torch.int8)
    @dtypes(torch.half)
    def test_if(self, device, dtype): pass
    @dtypes((torch.half, torch.int8), [torch.bool, torch.bool])
    def test_tuples(self, device, dtypes): pass
    @parametrize("a", [1, -2.5, "x y", None, (1, 2), True, torch.device("cuda:1"), op])
    @dtypes(torch.half)
    @parametrize("b, c", [(1, 2), subtest((3, 4), name="named")])
    def test_stacked(self, device, dtype, a, b, c): pass
    @parametrize("dtype", [torch.half, None, numpy.float32])
    def test_dtype_parameter(self, device, dtype): pass
    @parametrize("x", [1, 2], name_fn=lambda x: "" if x == 1 else "two")
    @ops([op])
    def test_op(self, device, dtype, op, x): pass
    for kind in OpDTypes:
        locals()["test_" + kind.name] = ops([op], dtypes=kind)(lambda self, op, dtype=None: None)
    @ops([op], allowed_dtypes=[torch.float32, torch.int8])
    def test_allowed(self, device, dtype, op): pass

class TestParametrized(TestCase):
    @parametrize("x", range(2))
    @parametrize("dtype", [torch.half])
    def test_two(self, x, dtype): pass
    @decorateIf(unittest.expectedFailure, lambda p: True)
    def test_lone(self): pass
    @parametrize("", [])
    def test_none(self): pass
    @reparametrize(parametrize("x", [1]), lambda name, kw: [(name + "_again", kw), None])
    def test_adapted(self, x): pass

instantiate_device_type_tests(TestDevice, globals(), only_for="cpu")
instantiate_parametrized_tests(TestParametrized)
names = unittest.TestLoader().getTestCaseNames
print(json.dumps({{cls.__name__: names(cls) for cls in (TestDeviceCPU, TestParametrized)}}))
"""
PEER = """
from torch.testing._internal.common_utils import *
from torch.testing._internal.common_device_type import *
from torch.testing._internal.common_dtype import floating_types
from torch.testing._internal.opinfo.core import OpInfo
"""


def test_names_are_those_of_torchs_framework(tmp_path):
    def names(imports):
        done = python(
            tmp_path, "-c", SUITE.format(imports=imports), PYTORCH_TESTING_DEVICE_EXCEPT_FOR=""
        )
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    ours = names("from devtest import *")
    assert ours == names(PEER)
    assert len(ours["TestDeviceCPU"]) > 50


def test_every_name_can_be_loaded():
    module = load(r"""
        @devtest.instantiate_parametrized_tests
        class T(TestCase):
            @devtest.parametrize("x", [0.5, "a b", "a.py", "a\nb", "é/:"], name_fn=str)
            def test(self, x): pass
    """)
    loader = unittest.TestLoader()
    names = loader.getTestCaseNames(module.T)
    assert names == ["test_0_5", "test_a b", "test_a_b", "test_a_py", "test_é/:"]
    for name in names:
        (test,) = loader.loadTestsFromName(f"T.{name}", module)
        assert test.run().wasSuccessful() and test.id().endswith(name)


def test_arguments():
    seen = []
    outcomes = run(
        """
        from unittest import mock
        class T(TestCase):
            @devtest.dtypes({torch.int8, torch.half}, iter([torch.bool]))
            def test_a(self, device, dtype): seen.append(dtype)
            def test_b(self, devices): seen.append(devices)
            @devtest.parametrize("x", (n for n in [7]))
            @mock.patch("os.getcwd", return_value="patched")
            def test_c(self, getcwd, device, x): seen.append((getcwd(), device, x))
            @devtest.parametrize("device", ["cpu:0", "cuda"])
            def test_d(self, device): seen.append(device)
        devtest.instantiate_device_type_tests(T, globals())
        """,
        seen=seen,
    )
    assert (
        str(seen)
        == "[(torch.bool,), (torch.float16, torch.int8), ['cpu'], ('patched', 'cpu', 7), 'cpu:0']"
    )
    assert outcomes.kinds["TCPU.test_d_device_cuda_cpu"] == "skip"
