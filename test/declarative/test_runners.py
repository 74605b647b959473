"""``OpTest`` and ``@cases`` under each runner, on two devices, run from another folder."""

import pytest
from harness import devtest, python, write

SOURCE = """
    class TestEye(devtest.OpTest):
        def setUp(self):
            self.op_type, self.attrs = self.operator(), {"n": 2}
            self.outputs = {"out": torch.eye(2).numpy()}

        def operator(self):
            return lambda n: torch.eye(n)

        def test_output(self):
            self.check_output(modes="eager")

    class TestStuck(TestEye):
        def operator(self):
            return lambda n: torch.eye(n, device="cpu")

    class TestNeg(TestCase):
        @devtest.cases("neg.json")
        @devtest.dtypes(torch.float32)
        def test_neg(self, device, dtype, case):
            assert case.tensor("x").device == torch.device(device)
            case.check(torch.neg, "x", inplace=torch.neg_)

    devtest.instantiate_device_type_tests(TestNeg, globals())
"""
TESTS = [
    name.format(device=device, DEVICE=device.upper())
    for device in ("cpu", "sim")
    for name in (
        "TestEye.test_output_{device}",
        "TestStuck.test_output_{device}",
        "TestNeg{DEVICE}.test_neg_one_{device}_float32",
    )
]
STUCK = "TestStuck.test_output_sim"


@pytest.fixture
def file(tmp_path):
    (tmp_path / "sub").mkdir()
    (tmp_path / "sub/neg.json").write_text('[{"name": "one", "x": [1], "expected": [-1]}]')
    return write(tmp_path / "sub", SOURCE)


def test_as_a_script(tmp_path, file):
    text = python(tmp_path, file, "--device", "cpu,sim").stderr
    assert "Ran 6 tests" in text and "FAILED (failures=1)" in text, text
    assert "'out' of <lambda> on sim:0 in eager mode is on the wrong device: cpu" in text
    assert f"Rerun: python sub/test_it.py {STUCK} --device sim" in text


def test_under_pytest_by_source_names(tmp_path, file):
    names = [f"{file}::TestStuck::test_output", f"{file}::TestNeg"]
    text = python(tmp_path, "-m", "pytest", *names, "--device=cpu,sim").stdout
    assert "1 failed, 3 passed" in text and "TestStuck::test_output_sim" in text, text


def test_under_workers_with_expectations(tmp_path, file):
    entry = '[[xfail]]\ntest = "TestStuck.test_output"\nreason = "stays on the host"'
    (tmp_path / "sim.toml").write_text(f'device = "sim"\n{entry}')
    flags = ["--device", "cpu,sim", "--expectations", "sim.toml", "-j", "1"]
    done = devtest(tmp_path, "run", file, *flags)
    assert done.events.outcomes == dict.fromkeys(TESTS, "passed") | {STUCK: "expected_failure"}


def test_listed(tmp_path, file):
    text = devtest(tmp_path, "list", file, "--device", "cpu,sim").stdout
    assert all(text.count(name) == 1 for name in TESTS), text
