import math

import pytest
import torch

from devtest import calc_rel_diff, diff_runs

NARROW = [torch.bfloat16, torch.float16]


@pytest.fixture
def row(save):
    def row(x, y, **options):
        return diff_runs(save("a", {"x": x}), save("b", {"x": y}), **options).rows[0]

    return row


@pytest.mark.parametrize("shape", [(), (7,), (3, 50, 9), (5, 300, 800), (1_100_000,)], ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.complex128], ids=str)
def test_the_statistics_match_whole_tensor_formulas(row, shape, dtype):
    x = torch.randn(shape, dtype=dtype) + 1
    y = x * 1.1 + torch.randn(shape, dtype=dtype) / 100
    found = row(x, y)
    x, y = (side.to(torch.promote_types(dtype, torch.float64)) for side in (x, y))
    gap, details = (y - x).abs(), found.details
    close = lambda value: pytest.approx(float(value), rel=1e-4, abs=1e-12)  # noqa: E731
    assert found.measured.error == close(gap.norm() / x.norm())
    assert found.measured.gain == close((x.conj() * (y - x)).sum().real / x.norm() ** 2)
    assert found.measured.greatest == close(gap.max()) and gap[details.worst.at] == gap.max()
    assert details.rel_diff == close(calc_rel_diff(x, y))
    y = y.abs() if y.is_complex() else y
    assert details.candidate[:4] == tuple(map(close, (y.mean(), y.std(False), y.min(), y.max())))
    if part := details.worst_slice:
        assert part.share == close(gap.select(*part[:2]).square().sum() / gap.square().sum())


@pytest.mark.parametrize("dtype", [*NARROW, torch.float32], ids=str)
@pytest.mark.parametrize("count", [1, 10, 1000, 1_000_000])
def test_rounding_passes_and_faults_fail(row, dtype, count):
    x = torch.randn(count, dtype=torch.float64)
    wild = x.clone()
    wild[count // 2] += 5
    assert row(x, x.to(dtype)).passed and row(x.to(dtype), x).passed
    for wrong in (x * 1.04, x * 0.96, x * (1 + 0.04 * torch.randn(count).sign()), wild):
        assert not row(x, wrong.to(dtype)).passed


@pytest.mark.parametrize(
    ("size", "dtype"),
    [(1e-30, torch.float32), (1e-12, torch.float32), (1e30, torch.float32)]
    + [(1e-300, torch.float64), (1e300, torch.float64)],
)
def test_the_verdict_does_not_depend_on_the_size(row, size, dtype):
    x = torch.randn(40, 100, dtype=dtype) * size
    assert row(x, x.nextafter(2 * x)).status == "close"
    assert row(x, x * 1.001).measured.error == pytest.approx(1e-3, rel=1e-3)
    assert not row(x, x * 0).passed and not row(x * 0, x).passed


def test_the_worst_slice_and_a_row_beside_a_massive_one(row):
    x = torch.randn(2, 30, 256)
    x[:, 0, 5] = 3000
    y = x.bfloat16()
    assert row(x, y).passed
    y[1, 29] = y[1, 28]
    assert "one row" in row(x, y).reasons[0]
    x[:, 0, 5] = y[:, 0, 5] = 0
    assert row(x, y).details.worst_slice[:2] == (1, 29)


def test_values_that_are_not_finite_are_counted_separately(row):
    x = torch.tensor([1, math.nan, math.inf, -math.inf, 2, 3, 4])
    assert row(x, x).status == "equal"
    found = row(x, torch.tensor([1, math.nan, -math.inf, -math.inf, math.nan, math.inf, 6]))
    assert (found.measured.nans, found.measured.infinities, found.measured.greatest) == (1, 2, 2)
    assert (found.details.worst.at, found.details.first_non_finite.at) == ((6,), (2,))
    assert len(found.reasons) == 3 and found.details.candidate[4:] == (2, 3)
    assert not row(torch.tensor([1, 7e4]), torch.tensor([1, 7e4]).half()).passed


@pytest.mark.parametrize("dtype", NARROW, ids=str)
@pytest.mark.parametrize("fill", [-1e4, -math.inf, "lowest"])
def test_a_masks_fill_neither_fails_nor_hides_an_error(row, dtype, fill):
    def masked(values):
        value = torch.finfo(values.dtype).min if fill == "lowest" else fill
        return values.masked_fill(torch.ones(64, 64).triu(1).bool(), value)

    x = torch.randn(64, 64)
    assert row(masked(x), masked(x.to(dtype))).passed
    assert not row(masked(x), masked((x * 1.04).to(dtype))).passed
    assert not row(masked(x), x.to(dtype)).passed


def test_integers_are_exact(row):
    big = torch.tensor([5, 2**62])
    assert row(big, big + torch.tensor([0, 1])).details.worst == ((1,), 2**62 + 1, 2**62)
    assert row(torch.arange(5), torch.arange(5).int()).status == "equal"
    assert not row(torch.tensor([50_001]), torch.tensor([50_001.0]).bfloat16()).passed
    assert not row(torch.tensor([True, False]), torch.tensor([True, True])).passed
    assert row(torch.tensor([100]), torch.tensor([101]), thresholds={"x": "2%"}).passed


def test_shapes(row):
    x = torch.randn(3, 4)
    assert row(x[None, None], x).passed and row(x, x[None]).passed
    for other in (x.T, x[..., None], x[:1], x[:0]):
        assert "shape" in row(x, other).reasons[0]


def test_error_propagates_only_from_tensors_that_passed(save):
    x, noise = torch.randn(64, 64), torch.randn(64, 64)
    save("a", dict.fromkeys("xyz", x))

    def statuses(*values, **options):
        result = diff_runs("a", save("b", dict(zip("xyz", values, strict=True))), **options)
        return [row.passed for row in result.rows]

    slight, more = (x + 0.02 * noise).bfloat16(), x + 0.05 * noise
    assert statuses(slight, more, more * 1.05) == [True, True, False]
    assert statuses(more.bfloat16(), more, more) == [False] * 3
    assert statuses(more, more, x, thresholds={"x": 0.1}) == [True, False, True]
    assert statuses(x, slight.float(), x) == [True, False, True]
    assert statuses(x, slight.float(), x, precision=torch.bfloat16) == [True] * 3


def test_a_baseline_tightens_and_loosens(row, save):
    x = torch.randn(64, 64)
    noisy = [(x + 0.1 * torch.randn(64, 64)).bfloat16() for _ in range(2)]
    subtle = (x * 1.01).bfloat16()
    assert row(x, subtle).passed and not row(x, noisy[0]).passed
    assert not row(x, subtle, baseline=save("c", {"x": x.bfloat16()})).passed
    assert row(x, noisy[0], baseline=save("c", {"x": noisy[1]})).passed


@pytest.mark.parametrize(
    ("factor", "origin"), [(1.0, "the minimum limit for bfloat16"), (1.1, "the baseline")]
)
def test_the_baseline_is_named_only_if_it_sets_the_limit(row, save, factor, origin):
    x = torch.randn(64, 64).bfloat16()
    assert row(x, x * 2, baseline=save("c", {"x": x * factor})).limits.origin == origin


@pytest.mark.parametrize("wrong", [math.nan, math.inf])
def test_a_candidate_with_no_finite_value_has_diverged(save, diff, wrong):
    found = diff(save("a", {"x": torch.randn(8)}), save("b", {"x": torch.full((8,), wrong)}))
    assert (found.status, found.first["name"]) == (1, "x")


def test_values_as_low_as_a_mask_are_still_numbers(row):
    log_likelihood = torch.tensor([-23456.7, -34567.8])
    assert row(log_likelihood, log_likelihood.bfloat16()).passed
    assert not row(log_likelihood, log_likelihood * 1.01).passed
