"""Operators that draw random numbers. Each is tested against its distribution."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from devtest.opdb.creation.defaults import factory, is_small_enough, like_factory
from devtest.opdb.creation.distribution_checks import (
    assert_bernoulli,
    assert_cauchy,
    assert_exponential,
    assert_geometric,
    assert_integers,
    assert_log_normal,
    assert_multinomial,
    assert_normal,
    assert_permutation,
    assert_poisson,
    assert_uniform,
    assert_unit,
)
from devtest.opdb.shorthand import FLOATS, FORWARD_AD, INEXACT, REAL, Make, errors, samples
from devtest.opinfo.info import Function, OpInfo, SampleGenerator
from devtest.opinfo.sample_input import SampleInput

_MANY = (61, 67)
_SIZES = (_MANY, (19,), (), (0, 3))


def _lengths(dtype: torch.dtype) -> tuple[int, ...]:
    """Return permutation lengths that are small enough for the dtype to represent every value."""
    return (4099 if dtype.itemsize >= 4 else 101, 7, 1, 0)


def _is_valid_multinomial(
    weights: torch.Tensor, num_samples: int, replacement: bool = False
) -> bool:
    wide = weights.double()
    return bool(
        weights.dim() in (1, 2)
        and num_samples > 0
        and is_small_enough(num_samples, *weights.shape[:-1])
        and (wide.isfinite() & (wide >= 0)).all()
        and ((wide > 0).sum(-1) >= (1 if replacement else num_samples)).all()
    )


@samples
def _multinomial_samples(make: Make) -> Iterator[Any]:
    yield make.constant(7, 11, low=0.1), 601, True
    yield make.constant(1001, 5, low=0.1), 3, False
    yield make.constant.of([0, 3, 0, 1, 8]), 3


def _verified_by(check: Function, shape_of: Function) -> dict[str, Any]:
    """Return the options that verify a distribution with ``check``.

    ``shape_of`` maps the operator's arguments to the output's shape, followed by the parameters of
    ``check``.
    """

    def verify(result: Any, *args: Any, **factory_kwargs: Any) -> None:
        shape, *parameters = shape_of(*args)
        assert result.shape == tuple(shape), f"The shape is {result.shape}, and not {shape}."
        check(result, *parameters)

    return {"verify": verify, "is_random": True}


def _tensor_samples(*parameters: Any) -> SampleGenerator:
    return samples(lambda make: ((make.constant(*size), *parameters) for size in _SIZES))


def _size_samples(*parameters: Any) -> SampleGenerator:
    return samples(
        lambda make: (SampleInput(*parameters, size, **make.factory_kwargs) for size in _SIZES)
    )


def _random_factory(name: str, check: Function, *parameters: Any, **options: Any) -> list[OpInfo]:
    """Describe a function that takes parameters and a size, and its ``_like`` variant."""
    is_valid = options.pop("valid", lambda: True)
    return [
        factory(
            name,
            None,
            _size_samples(*parameters),
            valid=lambda *args, **factory_kwargs: (
                is_small_enough(*args[-1]) and is_valid(*args[:-1])
            ),
            **_verified_by(check, lambda *args: (args[-1], *args[:-1])),
            **options,
        ),
        like_factory(
            f"{name}_like",
            None,
            _tensor_samples(*parameters),
            valid=lambda x, *parameters: is_valid(*parameters),
            **_verified_by(check, lambda x, *parameters: (x.shape, *parameters)),
            **options,
        ),
    ]


def _random_inplace(
    name: str, check: Function, good: Any, bad: Any, message: str, **options: Any
) -> OpInfo:
    """Describe the in-place method ``name_``, given valid parameters and invalid ones."""
    method = getattr(torch.Tensor, f"{name}_")
    return like_factory(
        name,
        None,
        _tensor_samples(*good),
        op=lambda x, *parameters: method(torch.empty_like(x), *parameters),
        method_variant=None,
        error_inputs_func=errors(lambda make: [((make(3), *bad), message)]),
        **_verified_by(check, lambda x, *parameters: (x.shape, *parameters)),
        **{"dtypes": FLOATS} | options,
    )


def _std_survives_rounding(mean: Any, std: Any) -> bool:
    """Reject a ``std`` that 16 bits would round away: a tiny one, or one small beside the mean."""
    mean, std = (torch.as_tensor(x).double() for x in (mean, std))
    return bool(((std > 1e-3) & (std < 1e3) & (mean.abs() <= 4 * std)).all())


def _gaussian(variant: str, write: Function) -> OpInfo:
    return OpInfo(
        "normal",
        variant_test_name=variant,
        inplace_variant=None,
        dtypes=FLOATS,
        sample_inputs_func=samples(write),
        error_inputs_func=errors(lambda make: [((make(3), -1.0), "std >= 0.0")]),
        valid=_std_survives_rounding,
        **_verified_by(assert_normal, lambda mean, std: (np.broadcast(mean, std).shape, mean, std)),
    )


def _tensor_means(make: Make) -> Iterator[Any]:
    yield make(*_MANY), make(*_MANY, low=3)
    yield make(*_MANY), 2.5
    yield make(5, 1), make(7, low=3)


def _rate_entry(name: str, check: Function, high: float, **options: Any) -> OpInfo:
    return OpInfo(
        name,
        inplace_variant=None,
        dtypes=FLOATS,
        sample_inputs_func=samples(lambda make: (make(*s, low=0, high=high) for s in _SIZES)),
        verify=check,
        is_random=True,
        **FORWARD_AD,
        **options,
    )


OPS = [
    *_random_factory("rand", assert_unit, dtypes=INEXACT),
    *_random_factory("randn", assert_normal, dtypes=INEXACT),
    *_random_factory(
        "randint",
        assert_integers,
        3,
        14,
        dtypes=REAL,
        valid=lambda low, high: 0 <= low < high < 128,
    ),
    factory(
        "randperm",
        None,
        samples(lambda make: (SampleInput(n, **make.factory_kwargs) for n in _lengths(make.dtype))),
        dtypes=REAL,
        valid=lambda n, *, dtype, device: 0 <= n <= max(_lengths(dtype)),
        verify=assert_permutation,
        is_random=True,
    ),
    _random_inplace(
        "uniform",
        assert_uniform,
        (-2.0, 5.0),
        (1.0, 0.0),
        "expects to return a",
        dtypes=INEXACT,
    ),
    _random_inplace(
        "normal",
        assert_normal,
        (1.0, 2.5),
        (0.0, -1.0),
        "std >= 0.0",
        variant_test_name="in_place",
        dtypes=INEXACT,
    ),
    _random_inplace("log_normal", assert_log_normal, (0.5, 0.75), (0.0, 0.0), "std > 0.0"),
    _random_inplace("exponential", assert_exponential, (1.5,), (0.0,), "lambda > 0.0"),
    _random_inplace("cauchy", assert_cauchy, (1.0, 2.5), (0.0, 0.0), "sigma > 0.0"),
    _random_inplace(
        "geometric",
        assert_geometric,
        (0.5,),
        (0.0,),
        r"p to be in \(0, 1\)",
        dtypes=REAL,
        valid=lambda x, p: 0 < p < 1,
    ),
    _gaussian("", _tensor_means),
    _gaussian("number_mean", lambda make: [(1.5, make(*size, low=3)) for size in _SIZES]),
    _rate_entry("bernoulli", assert_bernoulli, 1, valid=lambda p: ((p >= 0) & (p <= 1)).all()),
    _rate_entry("poisson", assert_poisson, 30, domain=(0, 100), supports_out=False),
    OpInfo(
        "multinomial",
        dtypes=FLOATS,
        sample_inputs_func=_multinomial_samples,
        error_inputs_func=errors(lambda make: [((make(3, low=1), 4), "without replacement")]),
        valid=_is_valid_multinomial,
        verify=assert_multinomial,
        is_random=True,
        supports_autograd=False,
    ),
]
