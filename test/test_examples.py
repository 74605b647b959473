import re
from pathlib import Path

import pytest
from harness import devtest, python, python_on_cuda, slow

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.mark.parametrize("path", sorted(EXAMPLES.glob("*.py")), ids=lambda path: path.name)
def test_an_example_passes_as_a_script(path):
    done = python(EXAMPLES, path.name)
    assert done.returncode == 0 and "\nOK" in done.stderr, done.stderr


@pytest.mark.slow
@pytest.mark.parametrize("name", ["test_operators.py", "test_softmax.py"])
def test_a_device_generic_example_passes_on_sim(name):
    done = python(EXAMPLES, name, "-v", PYTORCH_TESTING_DEVICE_ONLY_FOR="sim")
    assert done.returncode == 0 and re.search(r"SIM\.test_\w+\) \.\.\. ok", done.stderr), (
        done.stderr
    )


def test_the_device_generic_examples_pass_on_cuda():
    names = ["test_old_patterns", "test_operators", "test_scatter", "test_softmax"]
    names.append("test_triu_indices")
    flags = {"PYTORCH_TESTING_DEVICE_ONLY_FOR": "cuda"}
    done = python_on_cuda(EXAMPLES, "-m", "unittest", "-v", *names, **flags)
    assert done.returncode == 0, done.stderr
    passed = re.findall(r"_cuda\w* \((\w+)\.\S+\) \.\.\. ok", done.stderr)
    assert set(passed) == set(names)


@pytest.mark.parametrize(("device", "run"), [slow("sim", python), ("cuda", python_on_cuda)])
def test_each_device_bug_fails_on_the_simulator_at_its_line(device, run):
    path = EXAMPLES / "test_device_bugs.py"
    done = run(EXAMPLES, path.name, PYTORCH_TESTING_DEVICE_ONLY_FOR=f"cpu,{device}")
    assert "Ran 8 tests" in done.stderr and "FAILED (errors=4)" in done.stderr, done.stderr
    lines = path.read_text(encoding="utf-8").splitlines()
    faulty = {number for number, line in enumerate(lines, 1) if "# BUG" in line}
    tracebacks = done.stderr.split("Traceback")[1:]
    blamed = {int(re.findall(rf'{path.name}", line (\d+)', text)[-1]) for text in tracebacks}
    assert blamed == faulty


def test_the_expectations_make_sim_green_and_each_is_used(tmp_path):
    files = [EXAMPLES / name for name in ("test_softmax.py", "test_device_bugs.py")]
    flags = ["--device", "sim", "--expectations", EXAMPLES / "expectations.toml"]
    done = devtest(tmp_path, "run", *files, *flags)
    assert done.returncode == 0 and not done.events.of("remark"), done.stderr
    assert done.events.outcomes["TestSoftmaxSIM.test_matches_the_cpu_sim"] == "passed"
