"""Whole runs on sim, under each runner."""

from pathlib import Path

import pytest
from harness import devtest, python, slow, write

ON_SIM = {"PYTORCH_TESTING_DEVICE_ONLY_FOR": "sim"}

POISONING = """
class T({base}):
    def test_a_index_out_of_range(self, {device}):
        torch.rand(10, device=device)[torch.tensor([25])].cpu()

    def test_b_harmless(self, {device}):
        self.assertEqual(torch.ones(2, device=device), torch.ones(2))
{ending}
"""
INSTANTIATE = "devtest.instantiate_device_type_tests(T, globals(), only_for='sim')"
PLAIN = POISONING.format(base="TestCase", device="device='sim'", ending="")
GENERIC = POISONING.format(base="TestCase", device="device", ending=INSTANTIATE)
DISTRIBUTED = POISONING.format(
    base="devtest.MultiProcessTestCase", device="device", ending=INSTANTIATE
)
ASSERT = "sim error: device-side assert triggered"

scenarios = pytest.mark.parametrize(
    "source", [slow(PLAIN), GENERIC, DISTRIBUTED], ids=["plain", "generic", "distributed"]
)


@scenarios
def test_python_stops_at_the_assert_unless_the_case_is_distributed(tmp_path, source):
    done = python(tmp_path, write(tmp_path, source), **ON_SIM)
    assert done.returncode == 1 and ASSERT in done.stderr
    assert ("Ran 2 tests" if source is DISTRIBUTED else "Ran 1 test") in done.stderr


@pytest.mark.slow
@scenarios
def test_pytest_stops_at_the_assert_unless_the_case_is_distributed(tmp_path, source):
    done = python(tmp_path, "-m", "pytest", write(tmp_path, source), **ON_SIM)
    assert done.returncode == 1 and ASSERT in done.stdout
    assert ("2 failed" if source is DISTRIBUTED else "later tests not run: 1") in done.stdout


@scenarios
def test_a_poisoned_worker_is_replaced_and_the_rest_run(tmp_path, source):
    done = devtest(tmp_path, "run", write(tmp_path, source), "--device", "sim", "-j", "1")
    assert done.returncode == 1 and ASSERT in done.stderr
    assert "Ran 2 tests" in done.stderr and "FAILED (errors=1)" in done.stderr, done.stderr


def test_the_device_generic_tests_pass_on_sim():
    path = Path(__file__).parents[1] / "devices" / "test_generic.py"
    done = python(path.parent, "-m", "unittest", "-v", path.stem, **ON_SIM)
    assert done.returncode == 0 and done.stderr.endswith("\nOK\n"), done.stderr
    assert "TestMachinerySIM.test_check_op_sim) ... ok" in done.stderr


def test_nothing_of_sim_is_imported_unless_it_is_asked_for(tmp_path):
    source = """
        import sys
        class T(TestCase):
            @devtest.onlyOn(["cpu", "sim"])
            def test(self, device):
                self.assertEqual([name for name in sys.modules if "devices.sim" in name], [])
        devtest.instantiate_device_type_tests(T, globals())
    """
    done = python(tmp_path, write(tmp_path, source))
    assert done.returncode == 0, done.stderr
