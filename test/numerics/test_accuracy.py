from math import inf, nan

import numpy as np
import pytest
import torch

from devtest import UsageError, assert_accurate

FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
OTHERS = [torch.complex64, torch.complex128, torch.float8_e4m3fn, torch.float8_e5m2]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def doubles(*values):
    return torch.tensor(values, dtype=torch.float64)


def normal(*shape):
    return torch.randn(shape, dtype=torch.float64)


def failure(actual, exact, **options):
    with pytest.raises(AssertionError) as caught:
        assert_accurate(actual, exact, **options)
    return str(caught.value)


@pytest.mark.parametrize("dtype", FLOATS + OTHERS, ids=str)
@pytest.mark.parametrize("shape", [(), (3,), (40, 50)], ids=str)
def test_a_rounded_result_passes_and_a_negated_one_fails(shape, dtype):
    exact = torch.randn(shape, dtype=torch.complex128 if dtype.is_complex else torch.float64)
    assert_accurate(exact.to(dtype), exact)
    assert str(dtype).removeprefix("torch.") in failure((-exact).to(dtype), exact)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_torchs_reductions_pass(dtype):
    x = normal(16, 2048).to(dtype)
    for fn in (lambda x: x @ x.T, lambda x: x.softmax(1), lambda x: x.cumsum(1), torch.sum):
        assert_accurate(fn(x), fn(x.double()))


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_one_percent_is_too_much(dtype):
    exact = normal(1000)
    assert "Bias: too large by" in failure((exact * 1.01).to(dtype), exact)


def test_each_condition_catches_what_the_others_miss():
    exact = normal(10_000)
    assert "Bias: too small" in failure((exact * (1 - 0.3 / 1024)).half(), exact)
    noisy = exact * (1 + normal(10_000).sign() * 0.9 / 1024)
    assert failure(noisy.half(), exact).splitlines()[1].startswith("Root mean square error")
    spiked = exact.half()
    spiked[77] += 0.01
    text = failure(spiked, exact)
    assert "Worst element" in text and "at index (77,)" in text and "Root mean" not in text


def test_float64_must_not_pass_through_float32():
    exact = normal(100)
    failure(exact.float().double(), exact)


def test_terms_sets_the_allowance_for_adding():
    exact = normal(1000)
    result = (exact * (1 + 2e-6)).float()
    assert_accurate(result, exact)
    assert "sums of 8 terms" in failure(result, exact, terms=8)


def test_scale_allows_a_result_that_cancelled():
    residue, zeros = torch.full((100,), 1e-7), torch.zeros(100, dtype=torch.float64)
    assert_accurate(zeros.float(), zeros)
    failure(residue, zeros)
    assert_accurate(residue, zeros, scale=1)


def test_equal_values_may_all_be_one_step_off():
    exact = torch.full((1000,), 1 / 3, dtype=torch.float64)
    assert_accurate(exact.half().nextafter(torch.tensor(1).half()), exact)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_a_mask_value_hides_no_error(dtype):
    exact = normal(20, 20).masked_fill(torch.ones(20, 20).triu(1).bool(), -6e4)
    assert_accurate(exact.to(dtype), exact)
    failure(torch.where(exact < -100, exact, exact * 1.05).to(dtype), exact)


def test_nans_and_infinities_must_match():
    exact = doubles(1, nan, inf, -inf)
    assert_accurate(exact.half(), exact)
    for index, value in [(0, nan), (0, inf), (1, 1), (2, -inf), (2, 65504), (3, nan)]:
        result = exact.half()
        result[index] = value
        assert f"at index ({index},)" in failure(result, exact)


def test_a_value_beyond_the_range_must_overflow():
    assert_accurate(doubles(inf, -inf, inf, 65504).half(), doubles(1e6, -1e300, 65500, 65530))
    assert "beyond 65504" in failure(doubles(65504).half(), doubles(1e6))
    failure(doubles(inf).half(), doubles(60_000))


def test_the_ends_of_float64():
    for size in (1e307, 1e-300):
        exact = normal(100) * size
        assert_accurate(exact * (1 + 1e-15), exact)
        failure(exact * (1 + 1e-9), exact)
    failure(doubles(-1.7e308), doubles(1.7e308))


def test_subnormals_may_be_flushed_except_in_float16():
    assert_accurate(torch.zeros(2), doubles(1e-40, -1e-44))
    exact = normal(16_384).softmax(0) / 100
    assert_accurate(exact.half(), exact)
    failure(torch.zeros(16_384).half(), exact)


def test_complex_parts():
    exact = torch.randn(100, dtype=torch.complex128)
    assert_accurate(exact.cfloat().conj(), exact.conj())
    failure(exact.cfloat().conj(), exact)
    failure(exact.real.float(), exact)


def test_integers_must_be_equal():
    assert_accurate(torch.tensor([2**60, 1]), [2**60, 1])
    assert_accurate(torch.tensor([3]), doubles(3))
    failure(torch.tensor([2**60]), torch.tensor([2**60 + 1]))
    failure(torch.tensor([3]), doubles(3.000001))


def test_arrays_numbers_and_containers():
    exact = normal(5).numpy()
    assert_accurate(exact.astype(">f2")[::-1], exact[::-1])
    assert_accurate(torch.tensor(0.1, requires_grad=True), 0.1)
    assert_accurate(np.float32(0.1), np.longdouble("0.1"))
    assert_accurate(torch.eye(2).to_sparse(), np.eye(2))
    good, bad = torch.tensor(0.1), torch.tensor(0.2)
    assert "At key 'y', index 2." in failure({"y": (good, None, bad)}, {"y": [0.1, None, 0.1]})
    assert "lengths differ" in failure([good], [0.1, 0.1])
    assert "keys differ" in failure({"a": good}, {"b": 0.1})


def test_shapes_are_not_broadcast():
    assert "shape is (3,), and should be ()" in failure(torch.ones(3), 1.0)
    failure(torch.ones(0, 2), normal(0, 3))


@pytest.mark.parametrize("exact", [doubles(), doubles(nan, nan)], ids=["empty", "NaN"])
def test_empty_results_need_allow_empty(exact):
    with pytest.raises(UsageError, match="no number to check"):
        assert_accurate(exact.float(), exact)
    assert_accurate(exact.float(), exact, allow_empty=True)
    assert_accurate([exact.float(), torch.tensor(1.0)], [exact, 1.0])


def test_misuse():
    x = torch.ones(3)
    assert_accurate(x.half(), x)
    for actual, exact in [(x, x), (x.double(), x), (x.bfloat16(), x.half())]:
        with pytest.raises(UsageError, match="too coarse"):
            assert_accurate(actual, exact)
    for actual in (x.to("meta"), None, "1"):
        with pytest.raises(UsageError, match="`actual`"):
            assert_accurate(actual, x.double())
    for options in ({"terms": 0}, {"terms": inf}, {"scale": nan}, {"scale": -1}):
        with pytest.raises(UsageError, match="cannot be"):
            assert_accurate(x, x.double(), **options)
