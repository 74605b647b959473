"""Keys that nearly spell devtest's, and records inside records."""

import json

import pytest
import torch
from harness import run

SUITE = """
    class T(TestCase):
        @devtest.cases(path)
        def test(self, case):
            body(case)

    devtest.instantiate_parametrized_tests(T)
"""
RIGHT = {"x": [1.0], "expected": [-1.0]}


def check(case):
    case.check(torch.neg, "x")


def check_named_output(case):
    case.check(torch.neg, "x", outputs=["expected"])


def by_hand(case):
    assert -case.tensor("x") == case.tensor("expected")


@pytest.fixture
def run_record(tmp_path_factory):
    def run_record(content, body, suffix=".json"):
        path = tmp_path_factory.mktemp("case") / f"a{suffix}"
        path.write_text(content if isinstance(content, str) else json.dumps([content]))
        outcomes = run(SUITE, path=path, body=body)
        [(name, kind)] = outcomes.kinds.items()
        return f"{kind}: {outcomes.texts[name]}"

    return run_record


@pytest.mark.parametrize("body", [check, by_hand, dict])
@pytest.mark.parametrize(
    "key, value, meant",
    [
        ("Expected_grad", [5], "expected_grad"),
        ("expect_grad", [5], "expected_grad"),
        ("EXPECTED_GRAD", [5], "expected_grad"),
        ("ExpectedGrad", [5], "expected_grad"),
        ("epxected_grad", [5], "expected_grad"),
        ("xpected_grad", [5], "expected_grad"),
        (" expected_grad", [5], "expected_grad"),
        ("excepted_grad_x", [5], "expected_grad_x"),
        ("exepcted grad", 5, "expected_grad"),
        ("Skip", True, "skip"),
        ("sikp", "later", "skip"),
        ("DTypes", "integral", "dtypes"),
        ("dtpyes", ["half"], "dtypes"),
    ],
)
def test_a_misspelled_key_is_an_error(run_record, key, value, meant, body):
    text = run_record(RIGHT | {key: value}, body)
    assert text.startswith("error") and f"key {key!r}. Did you mean {meant!r}?" in text


DOUBTFUL = [
    ("dtype", "half", "dtypes"),
    ("Name", "a", "name"),
    ("skipped", True, "skip"),
    ("Expected", [5], "expected"),
    ("expect_arg", [5], "expected_arg"),
    ("Grad", [5], "grad"),
    ("gradient", [5], "grad"),
    ("expected_gard", [5], "expected_grad"),
    ("expected_grads", [5], "expected_grad"),
    ("expectedGrad", [5], "expected_grad"),
    ("expected-grad-x", [5], "expected_grad_x"),
]


@pytest.mark.parametrize("key, value, meant", DOUBTFUL)
def test_a_key_that_may_be_the_users_is_an_error_only_if_unread(run_record, key, value, meant):
    text = run_record(RIGHT | {key: value}, check_named_output)
    assert text.startswith("error") and f"key {key!r}. Did you mean {meant!r}?" in text
    assert (
        run_record(RIGHT | {key: value}, lambda c: (check_named_output(c), c.get(key))) == "pass: "
    )


def test_a_failure_names_the_key_that_may_have_caused_it(run_record):
    text = run_record(RIGHT | {"Grad": [2], "expected_grad": [-2]}, check)
    assert text.startswith("fail") and "Did you mean 'grad'?" in text


def test_keys_of_the_users_own_may_stay_unread(run_record):
    record = RIGHT | {
        **dict.fromkeys(["grid", "x_grad", "dgrad", "grad_output", "x_expected", "grad2"], (1,)),
        **dict.fromkeys(["same", "flip", "skip_nan", "skip2", "expect_error"], True),
        "fill_value": 0,
        "names": ["N"],
        "fname": "a",
        "types": "any",
        "x_dtypes": ["half"],
        "options": {"x": 1},
        "inputs": [{"name": "y", "data": [1]}],
        "half": {"expected": [1]},
        "y": [1],
        "slopes": {"x": [1], "y": [1]},
        "atols": {"x": 0.1, "expected": 0.1},
    }
    assert run_record(record, check) == "pass: "


def test_a_file_may_have_its_own_words_if_its_tests_compare_by_hand(run_record):
    record = {"expect": [1], "expect_grad": [1], "grads": [1], "expected_grads": [1]}
    assert run_record(record, lambda case: case["expect"]) == "pass: "


NESTED = {
    "named": ("a:\n  x: [1]\n  expected: [-1]\n  b:\n    x: [1]\n    expected: [5]", ".yaml"),
    "skipped": ("a:\n  skip: true\n  x: 1\n  expected: 1\n  b: {x: 1, expected: 1}", ".yaml"),
    "fewer keys": (
        "a:\n  x: [1]\n  y: 1\n  expected: [-1]\n  b: {x: [1], expected: [5]}",
        ".yaml",
    ),
    "in a list": (
        "- x: [1]\n  expected: [-1]\n  b:\n  - slow\n  - x: [1]\n    expected: [5]",
        ".yaml",
    ),
    "table": ("[a]\nx = [1]\nexpected = [-1]\n[a.b]\nx = [1]\nexpected = [5]", ".toml"),
    "brace": ('{"a": {"x": [1], "expected": [-1], "b": {"x": [1], "expected": [5]}}}', ".json"),
}


@pytest.mark.parametrize("form", NESTED)
def test_a_record_inside_another_is_an_error(run_record, form):
    content, suffix = NESTED[form]
    text = run_record(content, check, suffix)
    assert text.startswith("error") and "The key 'b' holds what looks like another record" in text


def test_a_test_may_read_records_inside_its_own(run_record):
    assert run_record(RIGHT | {"steps": [RIGHT]}, lambda case: case["steps"]) == "pass: "


@pytest.mark.parametrize("shape", [[0, 10**30], [10**6, 10**6], [1] * 100, [0, 2**40, 2**40]])
def test_a_shape_that_the_data_cannot_have_is_an_error(run_record, shape):
    text = run_record({"x": {"data": [], "shape": shape}}, lambda case: case.tensor("x"))
    assert text.startswith("error") and "its `shape` does not fit" in text
