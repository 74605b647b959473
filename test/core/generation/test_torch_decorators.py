"""Templates with decorators of torch's own framework, whose generator is the oracle."""

import json
from pathlib import Path

import pytest
from harness import on_torch_2_13, python

pytestmark = on_torch_2_13
each_framework = pytest.mark.parametrize("framework", ["torch", "devtest"])


@pytest.fixture(scope="module")
def found():
    folder = Path(__file__).parent
    done = python(folder, "torch_templates.py", PYTHONPATH=str(folder.parents[1]))
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_any_mix_of_decorators_and_bases_gives_torchs_names_and_outcomes(found):
    assert set(found["torch"].values()) == {"pass", "fail", "skip", "xfail"}
    assert len(found["mixes"]) == 8
    for mix, outcomes in found["mixes"].items():
        assert outcomes == found["torch"], mix


def test_a_back_end_configures_the_base_class_of_either_framework(found):
    expected = {"test_op_abs_cpu_float32": "xfail", "test_cuda_cpu_float32": "pass"}
    assert found["configured on torch"] == expected
    assert found["configured"] == [expected] * 4


@each_framework
def test_a_failure_names_the_sample_of_torchs_operator(found, framework):
    failures = [text for text in found[f"{framework} texts"] if "\nAssertionError" in text]
    assert len(failures) == 3
    assert all("\nSample 1: SampleInput(" in text for text in failures)


@each_framework
def test_one_sample_of_torchs_operator_runs_alone(found, framework):
    assert found[f"{framework} sample 2"]["test_op_neg_cpu_float32"] == "pass"


@each_framework
def test_expectations_cover_torchs_decorators_and_operators(found, framework):
    assert found[f"{framework} expected"] == {
        "test_cuda_cpu_int8": "pass",
        "test_mps_cpu": "skip",
        "test_op_abs_cpu_float16": "xfail",
        "test_op_neg_cpu_float16": "fail",
        "test_op_neg_cpu_float32": "fail",
    }
