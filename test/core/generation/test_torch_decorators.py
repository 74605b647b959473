"""Files that still import some of torch's own framework."""

from harness import python, write

MIXED = """
from torch.testing._internal import common_device_type as peer, common_dtype, common_utils
from torch.testing._internal.common_optimizers import optim_db, optims
from torch.testing._internal.opinfo.core import OpInfo

sgd = [info for info in optim_db if info.name == "SGD"]
loose = peer.precisionOverride({torch.half: 2})
op = OpInfo("neg", dtypes=common_dtype.custom_types(torch.half, torch.int8),
            sample_inputs_func=lambda *a, **k: [], decorators=[loose],
            skips=[devtest.SkipInfo(dtypes=[torch.int8])])

class TestMixed(common_utils.TestCase):
    @devtest.parametrize("a", [1])
    @optims(sgd)
    @devtest.parametrize("b", [2])
    def test_optim(self, device, dtype, optim_info, a, b):
        self.assertIs(optim_info.optim_cls, torch.optim.SGD)

    @common_utils.swap([True])
    def test_swap(self):
        self.assertTrue(torch.__future__.get_swap_module_params_on_conversion())

    @loose
    @peer.dtypesIfCPU(torch.half)
    @peer.dtypes(torch.int8)
    def test_loose(self, device, dtype):
        self.assertEqual(1.0, 2.0)

    @devtest.ops([op])
    def test_op(self, device, dtype, op):
        self.assertEqual(1.0, 2.0)

devtest.instantiate_device_type_tests(TestMixed, globals())
"""


def test_torchs_bases_axes_and_tolerances_are_honoured(tmp_path):
    done = python(tmp_path, write(tmp_path, MIXED), "-v")
    assert done.returncode == 0, done.stderr
    assert [line.split()[0] for line in done.stderr.splitlines() if line.endswith(" ok")] == [
        "test_loose_cpu_float16",
        "test_op_neg_cpu_float16",
        "test_optim_a_1_SGD_b_2_cpu_float32",
        "test_swap_swap_True_cpu",
    ]
