"""Whole runs on CUDA, for ``tox -e gpu``: on a real GPU if there is one, and else simulated."""

import pytest
import torch
from harness import devtest, python, write

pytestmark = pytest.mark.gpu

IS_REAL = torch.cuda.is_available()
GENERIC = "devtest.instantiate_device_type_tests(T, globals(), only_for='cuda')\n"


@pytest.fixture(autouse=True)
def on_cuda(monkeypatch):
    monkeypatch.delenv("PYTORCH_TESTING_DEVICE_EXCEPT_FOR")
    if not IS_REAL:
        monkeypatch.setenv("DEVTEST_SIMULATE", "cuda")


def run(folder, source, *options, **variables):
    done = devtest(folder, "run", write(folder, source + GENERIC), *options, **variables)
    print(done.stderr)
    done.outcomes = {
        name.removeprefix("TCUDA.test_").removesuffix("_cuda"): outcome
        for name, outcome in done.events.outcomes.items()
    }
    return done


FAULTS = """
ONES = torch.ones(2, device="cuda")  # A process that has done this cannot be forked.

class T(TestCase):
    def test_a_never_waits_for_its_fault(self, device):
        torch.rand(10, device=device)[torch.tensor([25], device=device)]
    def test_b_harmless(self, device):
        self.assertEqual(ONES * 2, torch.full((2,), 2.0))
    def test_c_out_of_memory(self, device):
        torch.empty(2**40, device=device)
    def test_d_harmless(self, device):
        self.assertEqual(ONES.sum().item(), 2)
"""


@pytest.mark.parametrize("jobs", ["-j1", "-j2"])
def test_a_fault_fails_its_own_test_and_the_rest_run(tmp_path, jobs):
    done = run(tmp_path, FAULTS, jobs)
    assert "device-side assert" in done.events.text("TCUDA.test_a_never_waits_for_its_fault_cuda")
    passed = {name for name, outcome in done.outcomes.items() if outcome == "passed"}
    assert passed == {"b_harmless", "d_harmless"} and len(done.outcomes) == 4


@pytest.mark.parametrize("runner", [(), ("-m", "pytest")], ids=["python", "pytest"])
def test_a_single_process_stops_at_the_fault(tmp_path, runner):
    done = python(tmp_path, *runner, write(tmp_path, FAULTS + GENERIC))
    output = done.stdout + done.stderr
    assert done.returncode == 1 and "device-side assert" in output, output
    assert ("later tests not run: 3" if runner else "Ran 1 test") in output, output


LEAKS = """
kept = []

class T(TestCase):
    def test_cublas(self, device):
        x = torch.ones(64, 64, device=device, requires_grad=True)
        torch.nn.functional.linear(x, x, x[0]).sum().backward()
    def test_cublas_on_a_new_stream(self, device):
        with torch.cuda.stream(torch.cuda.Stream()):
            x = torch.ones(64, 64, device=device, dtype=torch.float16)
            torch.nn.functional.linear(x, x, x[0])
    def test_cudnn(self, device):
        torch.nn.Conv2d(2, 2, 3, device=device)(torch.ones(1, 2, 8, 8, device=device))
    def test_fft(self, device):
        torch.fft.fft(torch.ones(100, device=device))
    def test_leak(self, device):
        kept.append(torch.ones(3, device=device))
"""


def test_a_leak_is_told_from_the_workspaces_of_libraries(tmp_path):
    done = run(tmp_path, LEAKS, "-j1", PYTORCH_TEST_CUDA_MEM_LEAK_CHECK="1")
    assert [name for name, outcome in done.outcomes.items() if outcome != "passed"] == ["leak"]
    assert "leaked 512 bytes on cuda:0" in done.stderr


COMPARISONS = """
import itertools

def verdict(function, *args):
    try:
        function(*args)
    except AssertionError as error:
        return str(error).partition("Mismatched elements: ")[2].partition(" (")[0]
    return None

class T(TestCase):
    @devtest.dtypes(*devtest.all_types_and_complex_and(torch.half, torch.bfloat16, torch.bool))
    def test_agrees_with_torch(self, device, dtype):
        for shape, change in itertools.product([(3, 5), (300, 301), (1100, 1000)], range(4)):
            expected = devtest.make_tensor(shape, dtype=dtype, device=device)
            actual = expected.clone()
            if change == 1:
                actual[-1, -1] = actual[-1, -1] == 0
            elif change and dtype.is_floating_point:
                actual[1] *= float("nan") if change == 2 else 1 - torch.finfo(dtype).eps / 2
            for pair in [(actual, expected), (actual.T, expected.T.contiguous())]:
                ours = verdict(devtest.assert_close, *pair)
                assert ours == verdict(torch.testing.assert_close, *pair), (shape, change)
"""


def test_comparisons_give_torchs_verdicts(tmp_path):
    done = run(tmp_path, COMPARISONS, "-j1")
    assert done.returncode == 0 and len(done.outcomes) == 12


TOOLS = """
import copy, tempfile
from torch import nn

class T(TestCase):
    def test_gradcheck(self, device):
        x = torch.randn(3, 4, device=device, dtype=torch.float64, requires_grad=True)
        self.assertTrue(devtest.gradcheck(lambda x: (x @ x.T).softmax(0), [x]))
        with self.assertRaises(RuntimeError):
            devtest.gradcheck(lambda x: x * x.detach(), [x])

    def test_diff_models(self, device):
        layers = nn.Conv2d(32, 64, 3), nn.GELU(), nn.Flatten(), nn.Linear(64 * 36, 64)
        reference, x = nn.Sequential(*layers), torch.randn(16, 32, 8, 8)
        for dtype in (torch.float32, torch.bfloat16):
            candidate = copy.deepcopy(reference).to(device, dtype)
            devtest.assert_models_close(reference, candidate, x)
            candidate[1] = nn.SiLU()
            self.assertEqual(devtest.diff_models(reference, candidate, x).guilty, ["1"])

    def test_recordings(self, device):
        model, x = nn.Sequential(nn.Linear(64, 64), nn.GELU()), torch.randn(32, 64)
        with tempfile.TemporaryDirectory() as folder:
            for name, where in [("a", "cpu"), ("b", device)]:
                with devtest.record(model.to(where), f"{folder}/{name}"):
                    model(x.to(where))
            self.assertIsNone(devtest.diff_runs(f"{folder}/a", f"{folder}/b").first_divergence)

    def test_check_op(self, device):
        def softmax(x):
            return (x - x.logsumexp(-1, keepdim=True)).exp()

        samples = [(torch.randn(4, 16, device=device),)]
        options = {"torch_ref": lambda x: x.softmax(-1), "derivatives": 0}
        devtest.check_op(softmax, samples, **options)
        with self.assertRaises(devtest.OpCheckError):
            devtest.check_op(lambda x: x.exp() / x.exp().sum(-1, True), samples, **options)
"""


def test_gradients_models_and_operators_are_checked(tmp_path):
    done = run(tmp_path, TOOLS, "-j1")
    assert done.returncode == 0 and len(done.outcomes) == 4


FAULT_IN_A_SEARCH = """
def copy(x):
    rows = torch.arange(len(x), device=x.device)
    return x[rows + (len(x) > 1000)].nan_to_num(0, torch.inf, -torch.inf)

class T(TestCase):
    def test_search(self, device):
        samples = [(torch.randn(4, 16, device=device),)]
        devtest.check_op(copy, samples, torch_ref=torch.clone, derivatives=0)
"""


def test_a_search_goes_on_after_an_input_that_breaks_the_device(tmp_path):
    text = run(tmp_path, FAULT_IN_A_SEARCH, "-j1").events.text("TCUDA.test_search_cuda")
    assert "2 findings" in text and "with other sizes" in text and "with a NaN" in text


RANKS = """
import torch.distributed as dist

torch.ones(1, device="cuda")

class T(devtest.MultiProcessTestCase):
    @property
    def world_size(self):
        return 1 if "nccl" in self.id() else 2

    def setUp(self):
        super().setUp()
        self._spawn_processes()

    def sum_of_ones(self, backend):
        dist.init_process_group(backend)
        x = torch.ones(3, device="cuda")
        dist.all_reduce(x)
        return x.tolist()

    def test_nccl(self, device): self.assertEqual(self.sum_of_ones("nccl"), [1] * 3)
    def test_gloo(self, device): self.assertEqual(self.sum_of_ones("gloo"), [2] * 3)
    def test_wrong(self, device): self.assertEqual(self.sum_of_ones("gloo"), [2 + self.rank] * 3)
"""


def test_ranks_use_a_gpu_that_their_parent_has_used(tmp_path):
    outcomes = run(tmp_path, RANKS, "-j1").outcomes
    assert outcomes == {"nccl": "passed", "gloo": "passed", "wrong": "failed"}
