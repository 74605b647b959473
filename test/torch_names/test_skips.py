import pytest
import torch
from harness import load, run

import devtest

EVERYWHERE = """
class OnMethod(unittest.TestCase):
    @devtest.{0}
    def test_it(self): self.fail()

@devtest.{0}
class OnClass(unittest.TestCase):
    def test_it(self): self.fail()

class OnHelper(unittest.TestCase):
    @devtest.{0}
    def helper(self): return "result"
    def test_it(self): self.assertNotEqual(self.helper(), "result")
"""
MI300 = {"capability": (9, 4), "rocm": "6.4.1-ab12", "arch": "gfx942:sramecc+"}


@pytest.mark.parametrize(
    ("decorator", "where"),
    [
        ("skipIfRocm", MI300),
        ("skipIfRocm()", MI300),
        ("skipIfRocm(msg='why')", MI300),
        ("skipIfRocmVersionLessThan((6, 5))", MI300),
        ("skipIfRocmArch(devtest.MI300_ARCH)", MI300),
        ("runOnRocmArch('gfx90a')", MI300),
        ("skipIfCrossRef", {"PYTORCH_TEST_WITH_CROSSREF": "1"}),
        ("skipIfTorchDynamo", {"PYTORCH_TEST_WITH_DYNAMO": "1"}),
        ("skipIfTorchDynamo('why')", {"PYTORCH_TEST_WITH_DYNAMO": "1"}),
        ("skipIfTorchInductor", {"PYTORCH_TEST_WITH_INDUCTOR": "1"}),
        ("skipRocmIfTorchInductor()", {"PYTORCH_TEST_WITH_INDUCTOR": "1", **MI300}),
        ("skip_but_pass_in_sandcastle_if(devtest.IS_SANDCASTLE, 'why')", {"SANDCASTLE": "1"}),
    ],
)
def test_a_skip_applies_just_where_it_says(machine, decorator, where):
    machine()
    assert list(run(EVERYWHERE.format(decorator)).kinds.values()) == ["fail"] * 3
    machine(**where)
    assert list(run(EVERYWHERE.format(decorator)).kinds.values()) == ["skip"] * 3


@pytest.mark.parametrize(
    "decorator",
    ["skipIfRocmVersionLessThan((6, 4))", "skipIfRocmArch('gfx90a')", "runOnRocm"],
)
def test_a_suitable_rocm_runs_the_test(machine, decorator):
    machine(**MI300)
    assert set(run(EVERYWHERE.format(decorator)).kinds.values()) == {"fail"}


@pytest.mark.parametrize(
    "decorator",
    [
        "skipIfTorchInductor('why', True)",
        "skipIfTorchInductor(msg='why', condition=True)",
        "skip_but_pass_in_sandcastle('why')",
    ],
)
def test_the_reason_is_reported(decorator):
    assert set(run(EVERYWHERE.format(decorator)).texts.values()) == {"why"}


@pytest.mark.parametrize(
    ("decorator", "complaint"),
    [
        ("xfailIf", "@xfailIf without arguments"),
        ("skipIfRocmVersionLessThan", "without arguments"),
        ("skipCUDAIfCudnnVersionLessThan", "without arguments"),
        ("skipCUDAMemoryLeakCheckIf", "without arguments"),
        ("skip_but_pass_in_sandcastle", "without arguments"),
        ("tf32_on_and_off", "without arguments"),
        ("tf32_off", "without arguments"),
        ("set_default_dtype", "without arguments"),
        ("skipIfRocm(True)", "True as its reason"),
    ],
)
def test_a_misuse_is_an_error_of_that_test_alone(decorator, complaint):
    outcomes = run(f"""
        class T(TestCase):
            @devtest.{decorator}
            def test_bad(self): pass
            def test_good(self): pass
    """)
    assert outcomes.kinds == {"T.test_bad": "error", "T.test_good": "pass"}
    assert complaint in outcomes.texts["T.test_bad"]


def test_expected_failures_are_strict():
    outcomes = run("""
        class T(unittest.TestCase):
            @devtest.xfailIf(True)
            def test_a(self): self.fail()
            @devtest.xfailIf(True)
            def test_b(self): pass
            @devtest.xfailIfTorchDynamo
            def test_c(self): self.fail()
    """)
    assert list(outcomes.kinds.values()) == ["xfail", "xpass", "fail"]


def test_an_inherited_test_is_expected_to_fail_only_in_the_subclass():
    source = """
        class Base(unittest.TestCase):
            def test_it(self): self.fail()
        @devtest.xfail_inherited_tests([name])
        class Child(Base): pass
    """
    assert run(source, name="test_it").kinds == {"Base.test_it": "fail", "Child.test_it": "xfail"}
    with pytest.raises(devtest.UsageError, match=r"Child does not have. Did you mean 'test_it'"):
        load(source, name="test_ti")


def test_the_tests_of_a_notest_class_are_visible_skips():
    outcomes = run("""
        class T(devtest.NoTest):
            def test_it(self): self.fail()
    """)
    assert outcomes.kinds == {"T.test_it": "skip"}


def on_cpu_and_cuda(decorator):
    """Return the outcomes of an empty test under ``decorator``, on the CPU and as if on CUDA."""
    outcomes = run(f"""
        @devtest.{decorator}
        class T(TestCase):
            def test_it(self, device): pass
        devtest.instantiate_device_type_tests(T, globals(), only_for=("cpu", "cuda"))
    """)
    return outcomes.kinds["TCPU.test_it_cpu"], outcomes.kinds["TCUDA.test_it_cuda"]


@pytest.fixture
def mocked_gpu(monkeypatch):
    """Stand in for what cannot be simulated: a GPU with ROCm, cuDNN or MAGMA."""
    from devtest.devices import registry

    class Mocked(devtest.DeviceType):
        name = "cuda"

    monkeypatch.delenv("PYTORCH_TESTING_DEVICE_EXCEPT_FOR")
    real = registry.device_types()["cuda"]
    devtest.register_device_type(Mocked())
    yield
    devtest.register_device_type(real)


@pytest.mark.parametrize(
    ("decorator", "gpu", "outcome"),
    [
        ("skipCUDAIfNoCudnn", {"cudnn": 90100}, "pass"),
        ("skipCUDAIfCudnnVersionLessThan(90100)", {"cudnn": 90100}, "pass"),
        ("skipCUDAIfCudnnVersionLessThan(90101)", {"cudnn": 90100}, "skip"),
        ("skipCUDAIfRocm(msg='why')", MI300, "skip"),
        ("skipCUDAIfMiopen", MI300, "skip"),
        ("skipCUDAIfNoMiopen", {"cudnn": 3005000, **MI300}, "pass"),
        ("skipCUDAIfRocmVersionLessThan((6, 4))", MI300, "pass"),
        ("skipCUDAIfRocmVersionLessThan((7, 0))", MI300, "skip"),
    ],
)
def test_a_cuda_skip_leaves_the_cpu_alone(machine, mocked_gpu, decorator, gpu, outcome):
    machine(**{"capability": (9, 0), **gpu})
    assert on_cpu_and_cuda(decorator) == ("pass", outcome)


@pytest.mark.parametrize("present", [True, False])
def test_a_missing_library_skips_its_own_device(machine, mocked_gpu, monkeypatch, present):
    monkeypatch.setattr(torch._C, "has_lapack", present)
    monkeypatch.setattr(torch.cuda, "has_magma", present)
    machine((9, 0))
    outcome = "pass" if present else "skip"
    assert on_cpu_and_cuda("skipCPUIfNoLapack") == (outcome, "pass")
    assert on_cpu_and_cuda("skipCUDAIfNoMagma") == ("pass", outcome)
    assert on_cpu_and_cuda("skipIfNoLapack") == (outcome, outcome)


def test_an_amd_gpu_is_not_taken_for_a_recent_one_of_nvidia(machine):
    machine((12, 0), rocm="7.0.2", arch="gfx1200")
    assert devtest.xfailIfSM100OrLater(len) is devtest.xfailIfSM120OrLater(len) is len


def test_the_expected_failure_for_windows_covers_only_cuda(machine, mocked_gpu, monkeypatch):
    machine((8, 9))
    assert on_cpu_and_cuda("xfailCUDAIfSM89OrLaterOnWindows") == ("pass", "pass")
    monkeypatch.setattr("devtest.torch_names.host_flags.IS_WINDOWS", True)
    assert on_cpu_and_cuda("xfailCUDAIfSM89OrLaterOnWindows") == ("pass", "xpass")
