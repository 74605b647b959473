"""The flags, skips and guards that ask the GPU, on simulated CUDA."""

import re

import pytest
from harness import python_on_cuda, slow, write

DECORATED = """
from devtest import *
assert not torch.cuda.is_initialized()
release = tuple(map(int, torch.version.cuda.split(".")))
print(CUDA_DEVICE, *(name for name in ("IS_SM89", "IS_SM10X", "IS_SM12X") if globals()[name]))

class T(TestCase):
    def test_xfail_89(self, device): assert not IS_SM89
    def test_xfail_89_before_13(self, device): assert not IS_SM89 or release >= (13, 0)
    def test_xfail_90(self, device): assert not IS_SM90
    def test_xfail_100(self, device): assert not SM100OrLater
    def test_xfail_120(self, device): assert not SM120OrLater
    def test_xfail_12x(self, device): assert not IS_SM12X
    xfailIfSM89(test_xfail_89), xfailIfSM89PreCUDA13(test_xfail_89_before_13)
    xfailIfSM90(test_xfail_90), xfailIfSM100OrLater(test_xfail_100)
    xfailIfSM120OrLater(test_xfail_120), xfailIfSM12X(test_xfail_12x)

    @skipCUDAIfRocm
    @skipCUDAIfVersionLessThan(release)
    def test_runs(self, device): pass
    @skipCUDAIfNoCudnn
    def test_skips_without_cudnn(self, device): pass
    @skipCUDAIfVersionLessThan((99, 0))
    def test_skips_on_an_old_release(self, device): pass
    @skipCUDAIfNotRocm
    def test_skips_without_rocm(self, device): pass
    @skipCUDAIfRocmVersionLessThan((6, 4))
    def test_skips_without_a_recent_rocm(self, device): pass
instantiate_device_type_tests(T, globals(), only_for="cuda")

class Guards(TestCase):
    def test_sync_guard(self):
        x = torch.ones(1, device="cuda")
        with CudaSyncGuard("error"), self.assertRaisesRegex(RuntimeError, "synchronizing"):
            x.item()
        x.item()

    def runs(self, *args, only_if=True, **kwargs):
        seen = []
        @tf32_on_and_off(0.005, only_if=only_if)
        def test(self, device=None, dtype=None):
            seen.append((torch.backends.cuda.matmul.allow_tf32, self.precision))
        test(self, *args, **kwargs)
        assert self.precision == 0
        return seen

    def test_what_could_use_tf32_runs_both_ways(self):
        runs, both = self.runs, [(False, 0), (True, 0.005)]
        assert runs() == runs("cuda:1") == runs(device="cuda", dtype=torch.complex64) == both
        assert runs("cpu") == runs("cuda", torch.float64) == runs(only_if=False) == both[:1]

    def test_a_failure_says_which_run_it_was(self):
        @tf32_on_and_off()
        def test(self): assert not torch.backends.cuda.matmul.allow_tf32
        with self.assertRaises(AssertionError) as caught:
            test(self)
        assert "TF32 was on" in caught.exception.__notes__[0]
"""


@pytest.mark.parametrize(
    ("capability", "flags", "xfails"),
    [
        ("8.9", " IS_SM89", {"89"}),
        slow("9.0", "", {"90"}),
        slow("10.3", " IS_SM10X", {"100"}),
        slow("12.1", " IS_SM12X", {"100", "120", "12x"}),
    ],
)
def test_they_follow_the_gpu(tmp_path, capability, flags, xfails):
    gpus = f"cuda:capability={capability}"
    done = python_on_cuda(tmp_path, write(tmp_path, DECORATED), "-v", gpus=gpus)
    assert done.returncode == 0 and done.stdout == f"cuda:0{flags}\n", done.stderr
    outcomes = dict(re.findall(r"TCUDA\.test_(\w+)_cuda\) \.\.\. (\w+)", done.stderr))
    assert {name for name in xfails if outcomes[f"xfail_{name}"] == "expected"} == xfails
    skipped = [name for name in outcomes if outcomes[name] == "skipped"]
    assert len(skipped) == 4 and all(name.startswith("skips") for name in skipped)
