"""A record in a test: its tensors, its skips, and ``case.check``."""

import json
import math

import pytest
import torch
from harness import run

SUITE = """
    class T(TestCase):
        @devtest.dtypes(dtype)
        @devtest.cases(path, **options)
        def test(self, device, dtype, case):
            body(case)

    devtest.instantiate_device_type_tests(T, globals(), only_for="cpu")
"""


@pytest.fixture
def run_record(tmp_path_factory):
    def run_record(record, body, dtype=torch.float32, **options):
        path = tmp_path_factory.mktemp("case") / "a.json"
        path.write_text(json.dumps([record]))
        outcomes = run(SUITE, path=path, body=body, dtype=dtype, options=options)
        [(name, kind)] = outcomes.kinds.items()
        return f"{kind}: {outcomes.texts[name]}"

    return run_record


HELD = [
    ("x", [[1, 2]], torch.float16, torch.tensor([[1, 2]]).half()),
    ("x", 0.1, torch.float64, torch.tensor(0.1, dtype=torch.float64)),
    ("x", [2**63 - 1, 2.0], torch.int64, torch.tensor([2**63 - 1, 2])),
    ("x", [2**64 - 1], torch.uint64, torch.tensor([2**64 - 1], dtype=torch.uint64)),
    ("x", [257, 1e-50], torch.bfloat16, torch.tensor([256, 0]).bfloat16()),
    ("x", ["NaN", "-inf", math.inf], torch.float32, torch.tensor([math.nan, -math.inf, math.inf])),
    ("x", ["1+2j", 3], torch.complex64, torch.tensor([1 + 2j, 3])),
    ("x", [0, 1], torch.bool, torch.tensor([False, True])),
    ("x", [True, False], torch.float32, torch.tensor([True, False])),
    ("x", {"data": [], "shape": [0, 3]}, torch.float32, torch.empty(0, 3)),
    ("x", {"data": [0.5], "dtype": "half"}, torch.int8, torch.tensor([0.5]).half()),
    ("index", [300], torch.int8, torch.tensor([300])),
    ("expected_arg", [-1], torch.bfloat16, torch.tensor([-1])),
    ("edge_index", [], torch.float32, torch.empty(0, dtype=torch.int64)),
]


@pytest.mark.parametrize("key, written, dtype, expected", HELD)
def test_tensors(run_record, key, written, dtype, expected):
    def body(case):
        torch.testing.assert_close(case.tensor(key), expected, atol=0, rtol=0, equal_nan=True)

    assert run_record({key: written}, body, dtype) == "pass: "


@pytest.mark.parametrize(
    "number, dtype",
    [
        *((n, torch.int8) for n in (0.5, 128, -129, math.nan, math.inf)),
        *((n, torch.float32) for n in (1e39, 10**400, "1j")),
        *((n, torch.float8_e4m3fn) for n in (1000, math.inf)),
        (-1, torch.uint8),
        (2, torch.bool),
        (2.0**63, torch.int64),
        (70000, torch.float16),
    ],
    ids=lambda value: str(value)[:20],
)
def test_what_the_dtype_cannot_hold_is_a_skip(run_record, number, dtype):
    text = run_record({"x": [1, number]}, lambda case: case.tensor("x"), dtype)
    assert text.startswith(f"skip: {str(dtype)[6:]} cannot hold") and "`x`" in text


@pytest.mark.parametrize(
    "key, written, message",
    [
        ("x", [[1], [1, 2]], "rows differ"),
        ("x", [[[1]], [[1, 2]]], "rows differ"),
        ("x", [1, None], "None is not a number"),
        ("x", ["1,5"], "'1,5' is not a number"),
        ("x", {"data": [1], "shape": [2]}, "`shape` does not fit"),
        ("x", {"data": [1], "dtpye": "half"}, "a table must have"),
        ("index", [0.5], "int64 cannot hold 0.5"),
    ],
)
def test_what_is_no_tensor_is_an_error(run_record, key, written, message):
    text = run_record({key: written}, lambda case: case.tensor(key))
    assert text.startswith("error") and message in text and "Record 1 of" in text


def test_more_keys_can_be_indices(run_record):
    def body(case):
        assert case.tensor("label").dtype is torch.int64

    assert run_record({"label": [1]}, body, indices="label") == "pass: "
    assert "Did you mean 'label'?" in run_record({"label": [1]}, body, indices="lable")


def test_a_record_limits_its_dtypes_or_skips(run_record):
    assert run_record({"skip": "later"}, len) == "skip: later"
    assert run_record({"skip": False, "dtypes": ["half", "floating"]}, len) == "pass: "
    assert (
        run_record({"dtypes": "integral"}, len) == "skip: The record's `dtypes` leave out float32"
    )


def test_each_test_has_its_own_copy(tmp_path):
    (tmp_path / "a.json").write_text('[{"x": [[1]]}]')
    source = SUITE.replace("dtypes(dtype)", "dtypes(torch.half, torch.int8)")
    outcomes = run(source, path=tmp_path / "a.json", options={}, body=lambda c: c["x"][0].pop())
    assert [*outcomes.kinds.values()] == ["pass", "pass"]


def extreme(x, dim):
    return x.cummax(dim)


def extreme_(x, dim):
    values, indices = x.clone().cummax(dim)
    return x.copy_(values), indices


FULL = {
    "x": [1, 3, 2],
    "dim": 0,
    "expected_arg": [0, 1, 1],
    "expected": [1, 3, 3],
    "grad": [1, 2, 4],
    "expected_grad": [1, 6, 0],
}


def check(op=extreme, inplace=extreme_, **options):
    return lambda case: case.check(op, "x", "dim", inplace=inplace, **options)


@pytest.mark.parametrize("dtype", [torch.float32, torch.int8])
def test_a_right_record_passes(run_record, dtype):
    assert run_record(FULL, check(), dtype) == "pass: "


@pytest.mark.parametrize("variant", ["out-of-place", "in-place"])
@pytest.mark.parametrize("key", ["expected", "expected_arg", "expected_grad"])
def test_each_wrong_expectation_fails_each_variant(run_record, key, variant):
    body = check(inplace=None) if variant == "out-of-place" else check(op=None)
    text = run_record(FULL | {key: [0, 0, 0]}, body)
    what = "gradient for `x`" if key == "expected_grad" else f"output `{key}`"
    assert text.startswith("fail") and f"The {what} of the {variant} variant on cpu" in text


@pytest.mark.parametrize(
    "body, message",
    [
        (check(op=extreme_), "The argument `x` was changed"),
        (check(inplace=extreme), "is not its first argument"),
        (check(inplace=lambda x, dim: None), "`expected` of the in-place variant"),
        (check(op=lambda x, dim: extreme(x, dim)[0]), "no output for `expected_arg`"),
        (check(op=lambda x, dim: extreme(x.detach(), dim)), "does not require grad"),
        (check(op=lambda x, dim: extreme(x.double(), dim)), "dtype"),
    ],
)
def test_a_faulty_operator_fails(run_record, body, message):
    text = run_record(FULL, body)
    assert text.startswith("fail") and message in text


def test_beside_a_lone_grad_the_expectation_is_the_gradient(run_record):
    record = {"x": [1, 3, 2], "dim": 0, "grad": [1, 2, 4], "expected": [1, 6, 0]}
    assert run_record(record, check()) == "pass: "
    assert run_record(record | {"expected": [1, 3, 3]}, check()).startswith("fail")
    assert run_record(record, check(), torch.int32).startswith("skip")


def test_gradients_of_several_arguments(run_record):
    def body(case):
        case.check(torch.mul, "a", "b", inplace=torch.Tensor.mul_)

    record = {"a": [2], "b": [3], "expected_grad_a": [3], "expected_grad_b": [2]}
    assert run_record(record, body) == "pass: "
    assert "gradient for `b`" in run_record(record | {"expected_grad_b": [3]}, body)
    assert "no floating `c`" in run_record(record | {"expected_grad_c": [3]}, body)


def test_outputs_under_other_names(run_record):
    record = {"x": [1, 3, 2], "dim": 0, "indices": [0, 1, 1], "values": [1, 3, 3]}
    assert run_record(record, check(inplace=None, outputs=["indices", "values"])) == "pass: "
    assert "nothing to check" in run_record(record, check())
    assert run_record(record, check(outputs=["values", "indixes"])).startswith("error")


def test_a_tolerance_is_not_for_indices(run_record):
    assert run_record(FULL | {"expected": [1, 3, 4]}, check(atol=1)) == "pass: "
    assert run_record(FULL | {"expected_arg": [0, 1, 2]}, check(atol=1)).startswith("fail")


def test_beside_a_lone_grad_further_outputs_keep_their_places(run_record):
    record = {"x": [1, 3, 2], "dim": 0, "grad": [1, 2, 4], "expected": [1, 6, 0]}
    assert run_record(record | {"expected_arg": [0, 1, 1]}, check()) == "pass: "
    assert "`expected_arg`" in run_record(record | {"expected_arg": [0, 1, 2]}, check())


def test_a_grad_that_is_an_argument_is_no_cotangent(run_record):
    def body(case):
        case.check(torch.ops.aten.tanh_backward, "grad", "y")

    record = {"grad": [2], "y": [3]}
    assert run_record(record | {"expected": [-16]}, body) == "pass: "
    assert "The output `expected`" in run_record(record | {"expected": [2]}, body)


def test_a_gradient_is_not_dropped_when_no_argument_is_a_tensor(run_record):
    record = {"x": 2.0, "expected": 2.0, "expected_grad": 9}
    text = run_record(record, lambda case: case.check(torch.tensor, "x"))
    assert text.startswith("error") and "no argument is a floating tensor" in text


@pytest.mark.parametrize(
    "key, written, passed",
    [
        ("dims", [0, 1], [0, 1]),
        ("kernel_size", [], []),
        ("shape", {"data": [2]}, torch.tensor([2.0])),
        ("size", [0.5], torch.tensor([0.5])),
        ("alpha", "1+2j", 1 + 2j),
        ("alpha", "-inf", -math.inf),
        *(("equation", text, text) for text in ("j", "ij->j", "1", None)),
    ],
)
def test_arguments(run_record, key, written, passed):
    def body(case):
        assert repr(case.argument(key)) == repr(passed)

    assert run_record({key: written}, body) == "pass: "


def test_a_fill_must_be_a_number(run_record):
    assert "UsageError: `fill` is 'dim'" in run_record(FULL, check(fill="dim"))
