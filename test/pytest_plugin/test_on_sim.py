"""``--device sim`` and its device-side asserts, in a process of their own."""

import re

import pytest
from harness import python

SUITE = """
class T(TestCase):
    def test_a(self, device): pass
    def test_b(self, device): torch.zeros(2, device=device)[torch.tensor([5], device=device)]
    def test_c(self, device): self.assertEqual(torch.ones(2, device=device).sum().item(), 2)
devtest.instantiate_device_type_tests(T, globals())
"""


@pytest.mark.slow
def test_an_assert_on_sim_stops_the_run_and_its_rerun_line_works(project):
    project.tests(SUITE)
    done = python(project.folder, "-m", "pytest", "--device", "sim")
    assert "1 failed, 1 passed in" in done.stdout and done.returncode == 1
    assert "DeviceFault: TSIM.test_b_sim left sim unusable" in done.stdout
    assert "Incompatible" not in done.stdout
    variable, *words = re.search("Rerun: (.*)", done.stdout)[1].split()
    again = python(project.folder, "-m", *words, **dict([variable.split("=")]))
    assert "1 failed in" in again.stdout


@pytest.mark.workers
def test_under_xdist_the_rest_run_on_a_new_sim(project):
    project.tests(SUITE)
    done = python(project.folder, "-m", "pytest", "--device", "sim", "-n1")
    assert "1 failed, 2 passed in" in done.stdout and done.returncode == 1
