"""A kernel that ends its process: in one process, and under ``devtest run``."""

import pytest
from harness import devtest, python, write

SOURCE = """
import ctypes, os

def kernel(x):
    if x.numel() == 0:
        os.abort()
    if x.isnan().any():
        ctypes.string_at(0)
    return x * 2 + (not x.is_contiguous())

class T(TestCase):
    def test(self):
        devtest.check_op(kernel, [(torch.randn(3, 5),)], torch_ref=lambda x: x * 2, derivatives=0)
"""


@pytest.mark.slow
def test_one_process_names_the_input(tmp_path):
    done = python(tmp_path, write(tmp_path, SOURCE))
    assert done.returncode < 0 and "kernel on x float32 (0, 5)" in done.stderr


def test_each_crash_is_a_finding_and_the_search_goes_on(tmp_path):
    done = devtest(tmp_path, "run", write(tmp_path, SOURCE))
    assert done.returncode == 1 and "kernel: 3 findings." in done.stderr, done.stderr
    for text in (
        "SIGABRT",
        "'crashes: empty'",
        "SIGSEGV",
        "'crashes: non-finite'",
        "'values: layouts'",
    ):
        assert text in done.stderr
