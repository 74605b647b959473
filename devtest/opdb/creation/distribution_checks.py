"""Assertions that an array was drawn from a given distribution.

Applying the distribution's CDF to its own samples gives uniform values, so every assertion reduces
to one test of uniformity.
"""

import math
from typing import Any

import numpy as np

from devtest.opdb.shorthand import scipy_special as sp

_ROUNDING = 0.01
"""How much rounding to bfloat16 may change the value of a CDF."""


def _assert_uniform_levels(levels: Any) -> None:
    """Assert that numbers are uniform in [0, 1], and that neighbors are not correlated.

    The bounds come from the Dvoretzky-Kiefer-Wolfowitz and Hoeffding inequalities. A correct
    generator exceeds each less than once in 10**10 calls.
    """
    levels = np.ravel(levels)
    assert ((levels >= 0) & (levels <= 1)).all(), "A value is outside the support."
    if (count := levels.size) < 2:
        return
    gap = np.abs(np.sort(levels) - (np.arange(count) + 0.5) / count).max()
    assert gap < math.sqrt(12 / count) + _ROUNDING, f"The distribution is off by {gap:.3f}."
    products = (levels[:-1:2] - 0.5) * (levels[1::2] - 0.5)
    assert abs(products.mean()) < math.sqrt(3 / products.size), "Neighbours are correlated."


def _assert_discrete(below: Any, up_to: Any) -> None:
    """Test a discrete distribution, given ``P(X < x)`` and ``P(X <= x)`` for each draw ``x``."""
    assert np.all(up_to > below), "A value was drawn that has no chance."
    _assert_uniform_levels(
        below + (up_to - below) * np.random.default_rng(0).random(np.shape(up_to))
    )


def _real_parts(x: Any) -> Any:
    return np.stack([x.real, x.imag], -1) if np.iscomplexobj(x) else x


def assert_uniform(result: Any, low: float = 0.0, high: float = 1.0) -> None:
    # The bounds are rounded to the dtype, like the values.
    levels = (_real_parts(result) - low) / (high - low)
    assert (np.abs(levels - 0.5) <= 0.5 + _ROUNDING).all(), "A value is outside the range."
    _assert_uniform_levels(levels.clip(0, 1))


def assert_unit(result: Any) -> None:
    assert (_real_parts(result) < 1).all(), "A value is not below 1."
    _assert_uniform_levels(_real_parts(result))


def assert_normal(result: Any, mean: Any = 0.0, std: Any = 1.0) -> None:
    """Assert normality. Each part of a complex number has the full mean and half the variance."""
    assert np.isfinite(result).all(), "A value is not finite."
    scores = (_real_parts(result) - mean) / std * (math.sqrt(2) if np.iscomplexobj(result) else 1)
    _assert_uniform_levels(sp.ndtr(scores))


def assert_log_normal(result: Any, mean: float = 1.0, std: float = 2.0) -> None:
    _assert_uniform_levels(sp.ndtr((np.log(result) - mean) / std))


def assert_exponential(result: Any, lambd: float = 1.0) -> None:
    _assert_uniform_levels(-np.expm1(-lambd * result))


def assert_cauchy(result: Any, median: float = 0.0, sigma: float = 1.0) -> None:
    _assert_uniform_levels(0.5 + np.arctan((result - median) / sigma) / math.pi)


def _checked_integers(result: Any) -> Any:
    assert (result == np.round(result)).all(), "A value is not a whole number."
    return result.astype(np.float64)


def assert_geometric(result: Any, p: float) -> None:
    trials = _checked_integers(result)
    _assert_discrete((1 - p) ** trials, (1 - p) ** (trials - 1))


def assert_integers(result: Any, low: int, high: int) -> None:
    steps = _checked_integers(result) - low
    _assert_discrete(steps / (high - low), (steps + 1) / (high - low))


def assert_bernoulli(result: Any, p: Any) -> None:
    assert result.shape == p.shape and np.isin(result, (0, 1)).all()
    _assert_discrete(np.where(result, 0, p), np.where(result, p, 1))


def assert_poisson(result: Any, rate: Any) -> None:
    counts = _checked_integers(result)
    assert counts.shape == rate.shape and (counts >= 0).all()
    _assert_discrete(np.where(counts, sp.pdtr(counts - 1, rate), 0), sp.pdtr(counts, rate))


def assert_permutation(result: Any, n: int, **factory_kwargs: Any) -> None:
    assert np.array_equal(np.sort(result), np.arange(n)), "It is not a permutation."
    _assert_uniform_levels((result + 0.5) / max(n, 1))


def assert_multinomial(
    result: Any, weights: Any, num_samples: int, replacement: bool = False
) -> None:
    assert result.shape == (*weights.shape[:-1], num_samples) and (result >= 0).all()
    totals = np.cumsum(weights, -1)
    assert np.take_along_axis(weights, result, -1).all(), "A category without weight was drawn."
    if not replacement:
        assert np.diff(np.sort(result)).all(), "A category was drawn twice."
        result = result[..., :1]  # Later draws depend on the first.
    up_to, own = (np.take_along_axis(x / totals[..., -1:], result, -1) for x in (totals, weights))
    _assert_discrete((up_to - own).clip(0), up_to)
