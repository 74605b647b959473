"""The CUDA device type, against a mock of ``torch.cuda``."""

from harness import python, write

MOCK = """
from unittest import mock
cuda = mock.Mock(started=False, poisoned=False)
def synchronize():
    if cuda.poisoned:
        raise RuntimeError("CUDA error: device-side assert triggered")
def current_device():
    assert cuda.started, "this would create a context"
    return 0
mock.patch.multiple(
    torch.cuda, is_available=lambda: True, is_initialized=lambda: cuda.started,
    device_count=lambda: 2, current_device=current_device, synchronize=synchronize,
    manual_seed_all=cuda.seed,
).start()

class T(TestCase):
    @devtest.onlyCUDA
    def test_a(self, device, devices):
        cuda.seed.assert_called_with(1234)
        print(device, devices)
        cuda.started = True
    def test_b(self, device): cuda.poisoned = device != "cpu"
    def test_c(self, device): pass
devtest.instantiate_device_type_tests(T, globals())
"""


def test_cuda_is_found_seeded_and_watched(tmp_path):
    done = python(tmp_path, write(tmp_path, MOCK), PYTORCH_TESTING_DEVICE_EXCEPT_FOR="")
    assert done.stdout == "cuda:0 ['cuda:0', 'cuda:1']\n"
    assert "TCUDA.test_b_cuda left cuda unusable" in done.stderr
    assert "Ran 5 tests" in done.stderr and "FAILED (errors=1, skipped=1)" in done.stderr


SPREAD = """
from unittest import mock
from devtest.devices.registry import prefer_device
xpu = mock.Mock(current=None)
mock.patch.multiple(
    torch.xpu, is_available=lambda: True, is_initialized=lambda: xpu.current is not None,
    device_count=lambda: 3, current_device=lambda: xpu.current, synchronize=xpu.synchronize,
    set_device=lambda index: setattr(xpu, "current", index), manual_seed_all=xpu.seed,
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
from unittest import mock
def create_context(*ignored):
    raise SystemExit("collection created a context")
mock.patch.multiple(
    torch.cuda, is_available=lambda: True, device_count=lambda: 2, _lazy_init=create_context,
    synchronize=create_context, set_device=create_context, mem_get_info=create_context,
).start()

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
    done = python(tmp_path, *words, PYTORCH_TESTING_DEVICE_EXCEPT_FOR="")
    assert done.returncode == 0, done.stdout
    assert "test_a_cuda_float16" in done.stdout and "test_b_topk_cuda_float32" in done.stdout


WORKSPACES = """
from unittest import mock
held = {"workspaces": 0, 0: 0, 1: 0}
mock.patch.multiple(
    torch.cuda, is_available=lambda: True, is_initialized=lambda: True, device_count=lambda: 2,
    current_device=lambda: 0, synchronize=lambda: None, manual_seed_all=lambda seed: None,
    memory_allocated=lambda index: held[index] + held["workspaces"],
).start()
torch._C._cuda_clearCublasWorkspaces = lambda: held.update(workspaces=0)

class T(TestCase):
    def test_new_stream(self): held["workspaces"] += 2**23
    def test_leak(self): held[1] += 512
"""


def test_the_leak_check_covers_each_gpu_and_not_the_workspaces_of_cublas(tmp_path):
    done = python(tmp_path, write(tmp_path, WORKSPACES), PYTORCH_TEST_CUDA_MEM_LEAK_CHECK="1")
    assert "T.test_leak leaked 512 bytes on cuda:1." in done.stderr
    assert "FAILED (failures=1)" in done.stderr
