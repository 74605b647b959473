"""The CUDA device type, on simulated CUDA, and a vendor's type on a small fake module."""

from pathlib import Path

import pytest
from harness import python, python_on_cuda, slow, write

EARLY_STOP = """
class T(TestCase):
    @devtest.onlyCUDA
    def test_a(self, device, devices):
        print(device, devices, self.primary_device, type(self).primary_device)
        self.assertEqual(torch.cuda.initial_seed(), 1234)
    def test_b(self, devices):
        if len(devices) > 1:
            torch.ones(3, device=devices[1])[torch.tensor([5], device=devices[1])]
    def test_c(self, device): pass
devtest.instantiate_device_type_tests(T, globals())
"""


def test_cuda_is_found_and_seeded_and_an_assert_on_any_gpu_stops_the_run(tmp_path):
    done = python_on_cuda(tmp_path, write(tmp_path, EARLY_STOP))
    assert done.stdout == "cuda:0 ['cuda:0', 'cuda:1'] cuda:0 cuda:0\n"
    assert "TCUDA.test_b_cuda left cuda unusable" in done.stderr
    assert "Ran 5 tests" in done.stderr and "FAILED (errors=1, skipped=1)" in done.stderr


SETTINGS = """
def state():
    streams = [torch.cuda.current_stream(index) for index in range(2)]
    return torch.cuda.current_device(), streams, torch.cuda.get_sync_debug_mode()

def change_everything():
    torch.cuda.set_stream(torch.cuda.Stream(0))
    torch.cuda.set_stream(torch.cuda.Stream(1))
    torch.cuda.set_device(1)
    torch.cuda.set_sync_debug_mode("error")

class A(TestCase):
    def test_a_leaves_cuda_alone(self): pass
    def test_b_initializes_cuda(self):
        self.assertFalse(torch.cuda.is_initialized())
        change_everything()
    def test_c_has_the_defaults(self):
        assert state() == (0, [torch.cuda.default_stream(index) for index in range(2)], 0)

class B(TestCase):
    @classmethod
    def setUpClass(cls):
        torch.cuda.set_stream(torch.cuda.Stream(1))
        torch.cuda.set_sync_debug_mode("warn")
        cls.expected = state()
    def test_a(self):
        change_everything()
        torch.cuda.set_device(0)
    def test_b_has_the_settings_of_its_class(self):
        assert state() == self.expected
"""


def test_the_current_device_the_streams_and_the_sync_debug_mode_are_restored(tmp_path):
    done = python_on_cuda(tmp_path, write(tmp_path, SETTINGS))
    assert done.returncode == 0 and "Ran 5 tests" in done.stderr, done.stderr


# On the simulator a wait for any GPU raises, and all GPUs have a context once one of them has.
SEPARATE_CONTEXTS = """
import types
from unittest import mock
gpus = types.SimpleNamespace(current=0, contexts=set(), faulty=None)

def synchronize(index=None):
    index = gpus.current if index is None else index
    gpus.contexts.add(index)
    if index == gpus.faulty:
        raise RuntimeError("device-side assert triggered")

def select(index): gpus.current = index
def set_device(index):
    select(index)
    gpus.contexts.add(index)

functions = dict(
    is_available=lambda: True, is_initialized=lambda: bool(gpus.contexts), device_count=lambda: 4,
    current_device=lambda: gpus.current, set_device=set_device, synchronize=synchronize,
)
torch.npu = types.SimpleNamespace(**functions)
if name == "npu":
    devtest.register_device_type(devtest.Accelerator("npu"))
else:
    torch._C._cuda_hasPrimaryContext = gpus.contexts.__contains__
    mock.patch.multiple(
        torch.cuda, **functions, _maybe_exchange_device=select, manual_seed_all=mock.DEFAULT,
        current_stream=int, default_stream=int, get_sync_debug_mode=int,
    ).start()

class T(TestCase):
    def test_a(self): set_device(2)
    def test_b(self):
        print(gpus.current, sorted(gpus.contexts))
        gpus.faulty = 2
    def test_c(self): pass
"""


@pytest.mark.parametrize(("name", "contexts"), [("cuda", [2]), slow("npu", [0, 2])])
def test_each_device_in_use_is_synchronized_and_no_other(tmp_path, name, contexts):
    done = python(tmp_path, write(tmp_path, f"name = {name!r}" + SEPARATE_CONTEXTS))
    assert done.stdout == f"0 {contexts}\n", done.stderr
    assert f"T.test_b left {name} unusable" in done.stderr and "Ran 2 tests" in done.stderr


SPREAD = """
from unittest import mock
from devtest.devices.registry import prefer_device
xpu = mock.Mock(current=None)
mock.patch.multiple(
    torch.xpu, is_available=lambda: True, is_initialized=lambda: xpu.current is not None,
    device_count=lambda: 3, current_device=lambda: xpu.current, synchronize=xpu.synchronize,
    set_device=lambda index: setattr(xpu, "current", index), manual_seed_all=xpu.seed,
    current_stream=int,
).start()
prefer_device(4)

class T(TestCase):
    def test(self, device, devices): print(device, devices, xpu.current)
devtest.instantiate_device_type_tests(T, globals(), allow_xpu=True)
print(len([getattr(TXPU, name) for name in dir(TXPU) if name.startswith("test")]), xpu.current)
"""


def test_a_preferred_device_is_primary_and_becomes_current_only_at_set_up(tmp_path):
    done = python(tmp_path, write(tmp_path, SPREAD), PYTORCH_TESTING_DEVICE_EXCEPT_FOR="")
    lines = ["1 None", "cpu ['cpu'] None", "xpu:1 ['xpu:1', 'xpu:0', 'xpu:2'] 1"]
    assert done.stdout.splitlines() == lines


UNTOUCHED = """
import atexit
atexit.register(lambda: print("initialized:", torch.cuda.is_initialized()))

class T(TestCase):
    @devtest.largeTensorTest("1GB")
    @devtest.deviceCountAtLeast(2)
    @devtest.skipCUDAIfNoMagma
    @devtest.dtypesIfCUDA(torch.half)
    @devtest.dtypes(torch.float)
    def test_a(self, devices, dtype): pass

    @devtest.ops([op for op in devtest.op_db if op.name == "topk"])
    def test_b(self, device, dtype, op): pass
devtest.instantiate_device_type_tests(T, globals())
"""


def test_collection_creates_no_context(tmp_path):
    words = ("-m", "pytest", "--collect-only", "-q", write(tmp_path, UNTOUCHED))
    done = python_on_cuda(tmp_path, *words)
    assert done.returncode == 0 and "initialized: False" in done.stdout, done.stdout
    assert "test_a_cuda_float16" in done.stdout and "test_b_topk_cuda_float32" in done.stdout


def test_the_device_generic_tests_pass_on_cuda():
    flags = {"PYTORCH_TESTING_DEVICE_ONLY_FOR": "cuda"}
    done = python_on_cuda(Path(__file__).parent, "-m", "unittest", "-v", "test_generic", **flags)
    assert done.returncode == 0 and "skipped" not in done.stderr, done.stderr
    assert "TestMachineryCUDA.test_check_op_cuda) ... ok" in done.stderr
