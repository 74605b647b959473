"""``check_op`` finds the bug in a C++ kernel whose samples all have a convenient size.

``cpp_extension/row_sum.cpp`` sums each row eight lanes at a time. Its first version forgets the
elements that are left over. Building it takes a C++ compiler, ninja and setuptools.
"""

import importlib.util
import os
import shutil
import tempfile
import unittest
from pathlib import Path

import torch

from devtest import OpCheckError, TestCase, check_op, make_tensor, run_tests

SOURCE = Path(__file__).parent / "cpp_extension" / "row_sum.cpp"
COMPILER = os.environ.get("CXX", "cl" if os.name == "nt" else "c++")


def reference(x):
    return x.sum(axis=-1)


def samples(device, dtype):
    for shape in [(4, 16), (2, 3, 64)]:
        yield (make_tensor(shape, device, dtype),)


def check(op, **options):
    return check_op(op, samples, ref=reference, dtypes=[torch.float32], **options)


@unittest.skipUnless(shutil.which(COMPILER), "needs a C++ compiler")
@unittest.skipUnless(shutil.which("ninja"), "needs ninja")
@unittest.skipUnless(importlib.util.find_spec("setuptools"), "needs setuptools")
class TestRowSum(TestCase):
    @classmethod
    def setUpClass(cls):
        from torch.utils.cpp_extension import load

        build = cls.enterClassContext(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
        load("row_sum", [str(SOURCE)], build_directory=build, is_python_module=False)

    def test_the_draft_passes_on_its_samples(self):
        check(torch.ops.example_cpp.row_sum_draft, depth=0)

    def test_check_op_finds_the_lost_tail(self):
        with self.assertRaises(OpCheckError) as caught:
            check(torch.ops.example_cpp.row_sum_draft)
        report = caught.exception.report
        print(report, end="\n\n")
        self.assertNotEqual(report.findings[0].args[0].shape[-1] % 8, 0)

    def test_the_fixed_kernel_passes(self):
        print(check(torch.ops.example_cpp.row_sum), end="\n\n")


if __name__ == "__main__":
    run_tests()
