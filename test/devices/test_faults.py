"""Early termination after a device-side assert, on a device type that is defined here."""

import pytest
from harness import python, write

FRAGILE = """
class Fragile(devtest.DeviceType):
    name = "fragile"
    used = poisoned = False

    def is_initialized(self):
        return self.used

    def synchronize(self):
        assert self.used, "synchronized a device that was never used"
        if self.poisoned:
            raise RuntimeError("device-side assert triggered")

    def poison(self):
        self.used = self.poisoned = True

fragile = Fragile()
devtest.register_device_type(fragile)

class T({base}):
    def test_a(self): pass

    {decorator}
    def test_b(self):
        fragile.poison()
        {ending}

    def test_c(self): fragile.synchronize()
{instantiate}
"""


def suite(ending="pass", decorator="", base="TestCase", instantiate=""):
    return FRAGILE.format(**locals())


@pytest.mark.parametrize(
    "source",
    [
        suite(),
        suite("fragile.synchronize()"),
        suite("self.skipTest('no matter')"),
        suite("fragile.synchronize()", "@unittest.expectedFailure"),
        suite(
            instantiate="devtest.instantiate_device_type_tests(T, globals(), only_for='fragile')"
        ),
    ],
    ids=["silent", "raised", "skipped", "expected", "generated"],
)
def test_the_run_fails_and_stops_at_the_test_that_broke_the_device(tmp_path, source):
    done = python(tmp_path, write(tmp_path, source))
    assert done.returncode == 1
    assert "Ran 2 tests" in done.stderr and "FAILED (errors=1)" in done.stderr
    assert "ERROR: test_b" in done.stderr
    assert "left fragile unusable in this process: device-side assert triggered" in done.stderr


def test_a_runner_that_cannot_stop_fails_only_one_test(tmp_path):
    done = python(tmp_path, "-m", "pytest", "-p", "no:devtest", "-rs", write(tmp_path, suite()))
    assert "1 failed, 1 passed, 1 skipped" in done.stdout
    assert "T.test_b left fragile unusable" in done.stdout


def test_a_multi_process_case_never_stops_early(tmp_path):
    done = python(tmp_path, write(tmp_path, suite(base="devtest.MultiProcessTestCase")))
    assert "Ran 3 tests" in done.stderr and done.returncode == 1


def test_a_fault_in_a_class_tear_down_is_reported_there(tmp_path):
    last = "class A(TestCase):\n def test(self): pass\n tearDownClass = fragile.poison"
    done = python(tmp_path, write(tmp_path, suite(instantiate=last)), "A")
    assert done.returncode == 1 and "A.tearDownClass left fragile unusable" in done.stderr
