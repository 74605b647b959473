"""What ``assert_close``, ``_compareTensors`` and ``_compareScalars`` add to the engine."""

import math

import numpy as np
import pytest
import torch

import devtest
from devtest import assert_close

T = torch.tensor
nan = math.nan
case = devtest.TestCase()

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def coo(indices, values):
    return torch.sparse_coo_tensor([indices], values, (3,))


@pytest.mark.parametrize(
    ("make", "text", "relaxing"),
    [
        (lambda: (T([nan]), T([nan])), "NaN", {"equal_nan": True}),
        (lambda: (T(1.0), T(1)), "'dtype'", {"check_dtype": False}),
        (lambda: (1, 1.0), "'dtype'", {"check_dtype": False}),
        (lambda: (T([1]), T([1]).to_sparse()), "'layout'", {"check_layout": False}),
        (
            lambda: (coo([0, 0], [1, 1]), coo([0], [2]).coalesce()),
            "is_coalesced",
            {"check_is_coalesced": False},
        ),
        (lambda: (1.0, 1.000001), "float64 default", {"atol": 1e-5, "rtol": 0}),
    ],
)
def test_a_strict_default_and_the_option_that_relaxes_it(make, text, relaxing):
    with pytest.raises(AssertionError, match=text):
        assert_close(*make())
    assert_close(*make(), **relaxing)


@pytest.mark.parametrize(
    ("make", "text"),
    [
        (lambda: (T([1.0]), np.ones(1, "f")), "numpy.ndarray"),
        (lambda: (T(1), 1), "types do not match"),
        (lambda: ([1], {0: 1}), "types do not match"),
        (lambda: (coo([0, 0], [1, 2]), coo([0, 1, 2], [1, 2, 3])), "number of specified values"),
        (lambda: (coo([0, 1], [1, 2]), coo([1, 0], [2, 1])), "Sparse COO indices"),
        (lambda: (coo([0, 0], [1e7, -1e7]), coo([0, 0], [1e7 + 10, -1e7])), "0 vs 10"),
        (
            lambda: (torch.eye(2).to_sparse_csc(), torch.eye(2).flip(0).to_sparse_csc()),
            "CSC row_ind",
        ),
    ],
)
def test_types_and_sparse_storage_must_agree(make, text):
    with pytest.raises(AssertionError, match=text):
        assert_close(*make())


def test_subclasses_can_be_refused():
    parameter = torch.nn.Parameter(T(1.0))
    assert_close(parameter, T(1.0))
    with pytest.raises(AssertionError, match="Parameter"):
        assert_close(parameter, T(1.0), allow_subclasses=False)


@pytest.mark.parametrize("size", [1, 100])
def test_where_a_complex_nan_is(size):
    real, imaginary = (torch.full((size,), z) for z in (complex(nan, 1), complex(1, nan)))
    assert_close(real, real.clone(), equal_nan=True)
    assert_close(real, imaginary, equal_nan="relaxed")
    for other in (imaginary, torch.full((size,), complex(nan, 2))):
        with pytest.raises(AssertionError):
            assert_close(real, other, equal_nan=True)


def test_what_cannot_be_compared_is_refused():
    with pytest.raises(ValueError, match="assertEqual"):
        assert_close(["a"], ["a"])
    with pytest.raises(ValueError, match="equal_nan"):
        assert_close(1, 1, equal_nan="yes")


def test_forms_of_msg():
    actual, expected = T([[1, 2], [3, 9]]), T([[1, 1], [3, 6]])

    def three(a, e, found):
        assert a is actual and e is expected
        return f"{found.total_mismatches} {found.max_abs_diff_idx} {found.max_rel_diff_idx}"

    for msg, text in [
        ("mine", r"(?s)^Tensor.*\nmine$"),
        (str.upper, "^TENSOR"),
        (three, r"^2 \(1, 1\) \(0, 1\)$"),
    ]:
        with pytest.raises(AssertionError, match=text):
            assert_close([actual], [expected], msg=msg)


def test_legacy_comparisons():
    assert case._compareTensors(T([1.0]), T([1.000001])) == (True, None)
    assert case._compareScalars(2**60, 2**60 + 1)[0] is False
    assert case._compareTensors(T([5, 2**62]), T([5, 2**62 + 3])) == (
        False,
        "Found 1 different element(s) (out of 2), with the greatest difference of 3 "
        f"({2**62} vs. {2**62 + 3}) occuring at index 1.",
    )
    assert "2 nan comparisons" in case._compareTensors(T([nan, nan, 9]), torch.ones(3))[1]
    assert "different sizes" in case._compareTensors(T([1]), T(1))[1]
    assert case._compareScalars(1, 3, atol=1, rtol=0)[1].endswith("and atol=1 is only 1!")


def test_legacy_comparisons_take_the_looser_of_the_call_and_the_test():
    loose = devtest.TestCase()
    loose.precision = 2
    for judge, pair in ((loose._compareTensors, T([1j, 0])), (loose._compareScalars, (1.0, 0.0))):
        assert judge(*pair, atol=1e-4, rtol=0)[0]
        assert not judge(*pair, atol=0, rtol=0)[0]


def test_legacy_comparisons_compare_complex_parts_separately():
    options = {"atol": 0.5, "rtol": 0.5}
    a, b = 1 + 50j, 4 + 50j
    assert_close(a, b, **options)
    assert case._compareScalars(a, b, **options)[1].startswith(
        "Comparing the real part 1.0 and 4.0"
    )
    assert case._compareTensors(T(a), T(b), **options)[1].startswith("Real parts failed")
