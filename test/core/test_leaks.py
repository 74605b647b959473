"""The leak check, end to end on the simulator. Each test's name says what should come of it."""

import re

import pytest
from harness import python, python_on_cuda, write

ON = {"PYTORCH_TEST_CUDA_MEM_LEAK_CHECK": "1"}
SIM = {"PYTORCH_TESTING_DEVICE_ONLY_FOR": "sim"}

SUITE = """
import functools, gc

gc.disable()
gc.freeze()  # Only for speed.
kept, runs = [], []

def floats(count, device="sim:0"):
    return torch.zeros(count, device=device)

table = functools.lru_cache(floats)

def in_a_cycle(tensor):
    cycle = [tensor]
    cycle.append(cycle)

def samples(op, device, dtype, requires_grad, **options):
    return [devtest.SampleInput(floats(5))]

class T(TestCase):
    def setUp(self):
        self.fixture = floats(100)
        runs.append(self._testMethodName)

    def once(self): self.assertEqual(runs.count(self._testMethodName), 1)

    def test_0_fails_holding_memory(self, device):
        big = floats(1000)
        self.fail()

    def test_1_leaks_40(self, device): kept.append(floats(10))
    def test_2_leaks_12(self, devices): kept.append(floats(3, devices[1]))
    def test_3_leaks_8(self, device): self.addCleanup(lambda: kept.append(floats(2)))

    @devtest.skipCUDAMemoryLeakCheckIf(True)
    def test_4_exempt(self, device):
        kept.append(floats(10))
        in_a_cycle(floats(1000))

    def test_5_leaks_4(self, device):
        gc.collect()  # The garbage of the test before must not offset this leak.
        kept.append(floats(1))

    def test_cached(self, device): table(7)
    def test_replaced(self, device): TSIM.last = floats(9)

    def test_class_state(self, device):
        if not hasattr(TSIM, "model"):
            TSIM.model = torch.nn.Linear(3, 3, device=device)
        TSIM.model(floats(3)).sum().backward()

    def test_garbage_and_attributes(self, device):
        self.once()
        in_a_cycle(floats(10))
        self.result = floats(10)
        with self.assertRaises(RuntimeError):
            floats(2) + floats(3)

    @devtest.ops([devtest.OpInfo("neg", dtypes=[torch.float32], sample_inputs_func=samples)])
    def test_sample(self, device, dtype, op):
        self.once()
        op(next(iter(op.sample_inputs(device, dtype))).input)

    def test_unrepeatable_left_24(self, device):
        self.once()
        kept.append(floats(6))

    @unittest.expectedFailure
    def test_expected(self, device):
        big = floats(1000)
        self.fail()

    def test_block_leaks_20(self, device):
        with self.assertLeaksNoCudaTensors():
            kept.append(floats(5))

    def test_blocks_cached(self, device):
        for count in range(20, 25):
            with self.assertLeaksNoCudaTensors():
                in_a_cycle(floats(10) + table(count)[0])

    def test_block_raises_at_once(self, device):
        local = []
        leak = self.wrap_with_cuda_memory_check(lambda: local.append(floats(2)))
        self.assertRaisesRegex(RuntimeError, "leaked 8 bytes on sim:0", leak)
        with self.assertRaisesRegex(AssertionError, "^mine leaked"):
            with self.assertLeaksNoCudaTensors("mine"):
                local.append(floats(2))
devtest.instantiate_device_type_tests(T, globals())

@devtest.skipCUDAMemoryLeakCheckIf(True)
class Exempt(TestCase):
    def test(self): kept.append(floats(10))
"""
ALWAYS_FAILING = {"test_0_fails_holding_memory_sim", "test_block_leaks_20_sim"}
LEAKY = {f"test_{name}_sim" for name in ("1_leaks_40", "2_leaks_12", "3_leaks_8", "5_leaks_4")}


def failing(text):
    return set(re.findall(r"^(?:FAIL|FAILED|ERROR):? (?:\S+::)?(test_\w+)", text, re.MULTILINE))


@pytest.mark.parametrize("runner", [(), ("-m", "pytest")], ids=["python", "pytest"])
def test_leaks_are_named_with_their_bytes_and_caches_are_not(tmp_path, runner):
    done = python(tmp_path, *runner, write(tmp_path, SUITE), **ON, **SIM)
    text = done.stdout + done.stderr
    assert failing(text) == ALWAYS_FAILING | LEAKY | {"test_unrepeatable_left_24_sim"}, text
    for name in (*LEAKY, "test_block_leaks_20_sim"):
        size = name.split("_")[-2]
        assert f"TSIM.{name} leaked {size} bytes on sim:{int(size == '12')}." in text
    assert "left 24 bytes on sim:0. To tell a leak from a cache it was run again" in text
    assert "Incompatible" not in text and "contextlib" not in text
    assert "Rerun: PYTORCH_TEST_CUDA_MEM_LEAK_CHECK=1 " in text


def test_when_off_only_the_assertion_looks(tmp_path):
    done = python(tmp_path, write(tmp_path, SUITE), **SIM)
    assert failing(done.stderr) == ALWAYS_FAILING and "Ran 17 tests" in done.stderr, done.stderr


ON_CUDA = """
kept, workspaces = [], []
torch._C._cuda_clearCublasWorkspaces = workspaces.clear  # The simulator's cuBLAS keeps none.

class T(TestCase):
    def test_first_use(self): torch.ones(3, device="cuda")
    def test_workspace(self): workspaces.append(torch.ones(1000, device="cuda"))
    def test_leak(self): kept.append(torch.ones(3, device="cuda:1"))
"""


@pytest.mark.slow
def test_it_covers_each_gpu_and_not_the_workspaces_of_cublas(tmp_path):
    done = python_on_cuda(tmp_path, write(tmp_path, ON_CUDA), **ON)
    assert "T.test_leak leaked 512 bytes on cuda:1." in done.stderr
    assert "Ran 3 tests" in done.stderr and "FAILED (failures=1)" in done.stderr
