"""``also_runs``: a device gets the classes, tests and dtypes that a suite has for another type."""

import pytest
from harness import load, python, run, write

import devtest

SUITE = """
from devtest import OpDTypes, OpInfo, dtypes, dtypesIfCPU, dtypesIfCUDA, ops

def operator(name, **fields):
    return OpInfo(name, dtypes=[torch.float32], dtypesIfCUDA=[torch.half, torch.int8], **fields)

class T(TestCase):
    @dtypes(torch.float32)
    @dtypesIfCUDA(torch.half)
    def test_cudas(self, device, dtype): pass

    @dtypes(torch.float32)
    @dtypesIfCUDA(torch.half)
    @dtypesIfCPU(torch.int8)
    def test_own(self, device, dtype): pass

    @ops([operator("neg"), operator("abs", dtypesIfCPU=[torch.int64])])
    def test_op(self, device, dtype, op):
        self.assertTrue(op.supports_dtype(dtype, device))

    @ops([operator("neg")], dtypes=OpDTypes.supported_backward)
    def test_backward(self, device, dtype, op): pass

devtest.instantiate_device_type_tests(T, globals(), only_for="cuda")
"""


@pytest.fixture
def also_runs_cuda(tmp_path, monkeypatch):
    def declare(device):
        path = tmp_path / "expected.toml"
        path.write_text(f'device = "{device}"\nalso_runs = "cuda"')
        monkeypatch.setenv("DEVTEST_EXPECTATIONS", str(path))

    return declare


@pytest.mark.parametrize(
    ("device", "arguments", "names"),
    [
        ("cpu", {"only_for": "cuda"}, ["TCPU"]),
        ("cpu", {"only_for": "xla"}, []),
        ("cpu", {"except_for": "cuda"}, ["TCPU"]),
        ("cpu", {"only_for": "cuda", "except_for": "cpu"}, []),
        ("lazy", {"only_for": ("cpu", "cuda")}, ["TCPU", "TLAZY"]),
        ("lazy", {"only_for": "cpu"}, ["TCPU"]),
        ("lazy", {}, ["TCPU", "TLAZY"]),
        ("lazy", {"except_for": "cuda"}, ["TCPU"]),
    ],
)
def test_the_device_gets_a_class_wherever_cuda_would(also_runs_cuda, device, arguments, names):
    also_runs_cuda(device)
    scope = {}
    template = load("class T(TestCase):\n def test(self, device): pass").T
    devtest.instantiate_device_type_tests(template, scope, **arguments)
    assert list(scope) == names


def test_the_device_gets_cudas_dtypes_unless_it_has_its_own(also_runs_cuda):
    also_runs_cuda("cpu")
    names = [
        "backward_neg_cpu_float16",
        "cudas_cpu_float16",
        "op_abs_cpu_int64",
        "op_neg_cpu_float16",
        "op_neg_cpu_int8",
        "own_cpu_int8",
    ]
    assert run(SUITE).kinds == {f"TCPU.test_{name}": "pass" for name in names}


@pytest.mark.slow
def test_a_script_reads_the_flag_before_it_generates_its_tests(tmp_path):
    (tmp_path / "sim.toml").write_text('device = "sim"\nalso_runs = "cuda"')
    flags = ["--device", "sim", "--expectations", "sim.toml", "-v"]
    done = python(tmp_path, write(tmp_path, SUITE), *flags)
    assert done.returncode == 0, done.stderr
    assert "test_cudas_sim_float16" in done.stderr and "Ran 7 tests" in done.stderr
