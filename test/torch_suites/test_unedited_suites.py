"""Files that still import torch's framework, run on a device under an expectations file.

Each run has a process of its own, since importing that framework changes global state.
"""

import shlex
import shutil
import tomllib
from pathlib import Path

import pytest
from harness import devtest, python, slow

IMPORTS = """
import os, unittest, torch
from torch.testing._internal.common_device_type import *
from torch.testing._internal.common_dtype import _dispatch_dtypes as only
from torch.testing._internal.common_utils import TestCase, instantiate_parametrized_tests
from torch.testing._internal.common_utils import parametrize
from torch.testing._internal.opinfo.core import OpInfo, SampleInput
"""
SUITE = f"""{IMPORTS}
def three(op, device, dtype, requires_grad):
    return [SampleInput(torch.tensor(n, device=device, dtype=dtype)) for n in range(3)]

FLOAT, HALF = only([torch.float32]), only([torch.float16])
OPS = [
    OpInfo("neg", dtypes=FLOAT, sample_inputs_func=three),
    OpInfo("abs", dtypes=FLOAT, dtypesIfCUDA=HALF, sample_inputs_func=three),
]

class T(TestCase):
    def test_skipped(self, device): self.fail()

    @ops(OPS)
    def test_op(self, device, dtype, op):
        for sample in op.sample_inputs(device, dtype):
            if op(sample.input) < 0: raise NotImplementedError("negative")

    @precisionOverride({{torch.float32: 1e-9}})
    @dtypes(torch.float32, torch.int64)
    def test_off(self, device, dtype):
        x = torch.tensor([1000], device=device, dtype=dtype)
        self.assertEqual(x + 1, x)
        torch.testing.assert_close(x + 1, x)

    @dtypes(torch.float32)
    @dtypesIfCUDA(torch.float16)
    def test_typed(self, device, dtype): pass

    @onlyCUDA
    def test_gpu(self, device): pass

    @onlyCPU
    def test_host(self, device): pass

    @onlyNativeDeviceTypes
    @onlyCUDAAndPRIVATEUSE1
    def test_native(self, device): pass

class G(TestCase):
    def test(self, device): pass

class H(TestCase):
    def test(self, device): pass

@instantiate_parametrized_tests
class Plain(TestCase):
    @parametrize("n", [1, 2])
    def test(self, n): self.assertEqual(n, 1)

instantiate_device_type_tests(T, globals())
instantiate_device_type_tests(G, globals(), only_for=("cpu", "cuda"))
instantiate_device_type_tests(H, globals(), only_for="cpu")
"""
ENTRIES = """
skip = [
    { test = "T.test_skipped", reason = "Hangs" },
    { test = "Plain", reason = "Only for a device" },
    { disabled = "test_n_2 (__main__.Plain)", device = "*", reason = "Flaky" },
]
xfail = [{ op = "neg", dtype = "float32", error = "^NotImplementedError: neg", reason = "Sign" }]
tolerance = [{ test = "test_off", atol = 2, reason = "Coarse" }]
"""
FAULTS = f"""{IMPORTS}
class T(TestCase):
    def test_a_crash(self, device): os.abort()

    @unittest.expectedFailure
    def test_b_poison(self, device):
        torch.ones(2, device=device)[torch.tensor([5], device=device)].cpu()

    def test_c_wrong(self, device): self.assertEqual(torch.ones(1, device=device), [2])

    def test_d_fine(self, device): self.assertEqual(torch.ones(1, device=device), [1])

class Plain(TestCase):
    def test(self): raise KeyError

instantiate_device_type_tests(T, globals())
"""
BACK_END = """
import torch.utils.backend_registration
torch.utils.backend_registration._setup_privateuseone_for_python_backend("npu")
"""


def expected_outcomes(device, first_class=None):
    cls = first_class or f"T{device.upper()}"
    return {
        f"{cls}.test_skipped_{device}": "skipped",
        f"{cls}.test_op_neg_{device}_float32": "expected_failure",
        f"{cls}.test_op_abs_{device}_float16": "passed",
        f"{cls}.test_off_{device}_float32": "passed",
        f"{cls}.test_off_{device}_int64": "failed",
        f"{cls}.test_typed_{device}_float16": "passed",
        f"{cls}.test_gpu_{device}": "passed",
        f"{cls}.test_host_{device}": "skipped",
        f"{cls}.test_native_{device}": "passed",
        f"G{device.upper()}.test_{device}": "passed",
        "Plain.test_n_1": "passed",
        "Plain.test_n_2": "skipped",
    }


@pytest.fixture
def run(tmp_path):
    """Write a suite and the expectations of a device, and run the suite on that device."""

    def run(device, *arguments, source=SUITE, entries=ENTRIES, header=None, **variables):
        (tmp_path / "test_it.py").write_text(source)
        if entries is not None:
            header = header or f'device = "{device}"\nalso_runs = "cuda"'
            (tmp_path / "e.toml").write_text(f"{header}\n{entries}")
        flags = ["-j1", "--device", device, "--expectations", "e.toml"]
        return devtest(tmp_path, "run", "test_it.py", *flags, *arguments, **variables)

    return run


@pytest.mark.parametrize("runner", ["unittest", slow("pytest")])
def test_the_entries_and_also_runs_apply(run, runner):
    done = run("sim", "--runner", runner)
    assert done.events.outcomes == expected_outcomes("sim"), done.stderr
    assert "e.toml:4: the skip for 'Plain' matches no test of this run." in done.stderr
    result = done.events.results["TSIM.test_op_neg_sim_float32"]
    assert (result["device"], result["dtype"], result["op"]) == ("sim", "float32", "neg")
    text = done.events.text("TSIM.test_off_sim_int64")
    assert text.count("Rerun:") == 1 and "To execute this test" not in text


@pytest.mark.slow
def test_an_entry_for_one_sample_hides_no_other(run):
    entries = 'xfail = [{ op = "neg", sample = 1, reason = "Sign" }]'
    done = run("sim", "--op", "neg", entries=entries)
    text = done.events.text("TSIM.test_op_neg_sim_float32")
    assert "Sample 2: " in text and "Sample 1: " not in text and "--sample 2" in text


@pytest.mark.slow
def test_without_also_runs_the_tests_for_cuda_stay_out(run):
    outcomes = run("sim", header='device = "sim"').events.outcomes
    assert outcomes["TSIM.test_gpu_sim"] == "skipped" and "GSIM.test_sim" not in outcomes
    assert {"TSIM.test_typed_sim_float32", "TSIM.test_op_abs_sim_float32"} < outcomes.keys()


@pytest.mark.slow
def test_simulated_cuda_has_its_own_entries(run):
    variables = {"header": 'device = "simulated_cuda"', "PYTORCH_TESTING_DEVICE_EXCEPT_FOR": ""}
    done = run("cuda", "--simulate", "cuda", **variables)
    assert done.events.outcomes == expected_outcomes("cuda"), done.stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    ("runner", "selection", "names"),
    [
        ("unittest", "--dtype half", ["op_abs_sim_float16", "typed_sim_float16"]),
        ("pytest", "--op neg,abs --dtype float32", ["op_neg_sim_float32"]),
    ],
)
def test_selection(run, runner, selection, names):
    done = run("sim", "--runner", runner, *selection.split())
    assert sorted(done.events.outcomes) == [f"TSIM.test_{name}" for name in names]


@pytest.mark.slow
@pytest.mark.parametrize("runner", ["unittest", "pytest"])
def test_faults_are_contained_and_recorded(run, tmp_path, runner):
    first = run("sim", "--update-expectations", "--runner", runner, source=FAULTS, entries="")
    outcomes = first.events.outcomes
    assert [name for name in outcomes if outcomes[name] == "passed"] == ["TSIM.test_d_fine_sim"]
    assert "left sim unusable" in first.events.text("TSIM.test_b_poison_sim")
    written = tomllib.loads((tmp_path / "e.toml").read_text())
    skipped = [entry["test"] for entry in written["skip"]]
    assert skipped == ["TSIM.test_a_crash_sim", "TSIM.test_b_poison_sim"]
    expected = [(entry["test"], entry.get("device")) for entry in written["xfail"]]
    assert expected == [("Plain.test", "*"), ("TSIM.test_c_wrong_sim", None)]

    assert run("sim", "--runner", runner, source=FAULTS, entries=None).returncode == 0

    fixed = run("sim", "--runner", runner, source=FAULTS.replace("[2]", "[1]"), entries=None)
    assert fixed.events.outcomes["TSIM.test_c_wrong_sim"] == "unexpected_success"
    assert "the xfail for 'TSIM.test_c_wrong_sim' now passes" in fixed.stderr


@pytest.mark.slow
def test_a_plugin_gets_classes_and_rerun_commands(run, tmp_path):
    example = Path(__file__).parents[2] / "examples" / "device_plugin" / "devtest_acme"
    shutil.copytree(example, tmp_path / "devtest_acme")
    (info := tmp_path / "acme-1.0.dist-info").mkdir()
    (info / "METADATA").write_text("Name: acme\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text("[devtest.devices]\nacme = devtest_acme:Acme")
    done = run("acme", PYTHONPATH=str(tmp_path))
    assert done.events.outcomes == expected_outcomes("acme"), done.stderr
    [failure] = done.events.results["TACME.test_off_acme_int64"]["incidents"]
    again = devtest(tmp_path, *shlex.split(failure["rerun"])[1:], PYTHONPATH=str(tmp_path))
    assert again.events.outcomes == {"TACME.test_off_acme_int64": "failed"}


@pytest.mark.slow
@pytest.mark.parametrize("source", [BACK_END + SUITE, IMPORTS + BACK_END + SUITE], ids=["a", "b"])
def test_a_privateuse1_back_end_keeps_the_names_that_torch_gives(run, source):
    on_host = source.replace("device=device, ", "")  # This back end has no kernels.
    done = run("npu", source=on_host)
    assert done.events.outcomes == expected_outcomes("npu", "TPRIVATEUSE1"), done.stderr


@pytest.mark.slow
def test_the_names_in_a_file_do_not_depend_on_other_files(tmp_path):
    (tmp_path / "conftest.py").write_text(BACK_END)
    template = "class {0}(TestCase):\n  def test(self, device): pass\n"
    template += "instantiate_device_type_tests({0}, globals())\n"
    for name in "AB":
        (tmp_path / f"test_{name}.py").write_text(IMPORTS + template.format(name))
    done = devtest(tmp_path, "run", ".", "-j1", "--device", "npu", "--runner", "pytest")
    assert sorted(done.events.outcomes) == ["APRIVATEUSE1.test_npu", "BPRIVATEUSE1.test_npu"]


@pytest.mark.slow
def test_a_vendors_own_patches_take_precedence(run):
    patches = """
from torch.testing._internal import common_device_type, common_utils
from torch.testing._internal.opinfo.core import OpInfo

def check_if_enable(test):
    if "typed" in test.id(): test.skipTest("On the vendor's list")

common_utils.check_if_enable = check_if_enable
common_device_type.onlyCPU = common_device_type.onlyPRIVATEUSE1
OpInfo.supported_dtypes = lambda self, device_type: self.dtypes
"""
    outcomes = run("sim", source=patches + SUITE).events.outcomes
    assert outcomes["TSIM.test_typed_sim_float16"] == "skipped"
    assert outcomes["TSIM.test_host_sim"] == outcomes["TSIM.test_op_abs_sim_float32"] == "passed"
    assert outcomes["TSIM.test_op_neg_sim_float32"] == "expected_failure"


@pytest.mark.slow
def test_pytest_itself_takes_the_options(tmp_path):
    (tmp_path / "test_it.py").write_text(SUITE)
    (tmp_path / "e.toml").write_text(f'device = "sim"\nalso_runs = "cuda"\n{ENTRIES}')
    done = python(tmp_path, "-m", "pytest", "--device", "sim", "--expectations", "e.toml")
    assert "1 failed, 7 passed, 3 skipped, 1 xfailed" in done.stdout, done.stdout


@pytest.mark.slow
@pytest.mark.parametrize("runner", ["unittest", "pytest"])
def test_without_the_options_the_framework_is_untouched(tmp_path, runner):
    check = """
import sys
assert "devtest.torch_suites.execution" not in sys.modules
assert not hasattr(TestCase.run, "__wrapped__") and PRINT_REPRO_ON_FAILURE
"""
    (tmp_path / "test_it.py").write_text(SUITE + check)
    done = devtest(tmp_path, "run", "test_it.py", "-j1", "--runner", runner)
    peer = python(tmp_path, "-m", "unittest", "test_it")
    assert done.stderr.splitlines()[-1] == peer.stderr.splitlines()[-1]
    assert f"Ran {len(done.events.outcomes)} tests" in peer.stderr


@pytest.mark.slow
def test_devtest_does_not_import_the_framework_first(run):
    source = """
import sys, unittest
class T(unittest.TestCase):
    def test(self): assert "torch.testing._internal.common_utils" not in sys.modules
"""
    assert run("cpu", source=source).events.outcomes == {"T.test": "passed"}
