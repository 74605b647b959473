"""Operators that draw random numbers, each held to its distribution."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from devtest.opdb.creation.distributions import (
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
from devtest.opdb.creation.factories import factory, imitation, is_affordable
from devtest.opdb.shorthand import FLOATS, INEXACT, REAL, Make, errors, samples
from devtest.opinfo.info import Function, OpInfo, SampleGenerator
from devtest.opinfo.sample_input import SampleInput

_MANY = (61, 67)
_SIZES = (_MANY, (19,), (), (0, 3))


def _lengths(dtype: torch.dtype) -> tuple[int, ...]:
    """Return lengths of permutations, none with more values than the dtype can tell apart."""
    return (4099 if dtype.itemsize >= 4 else 101, 7, 1, 0)


def _can_choose(weights: torch.Tensor, num_samples: int, replacement: bool = False) -> bool:
    wide = weights.double()
    return bool(
        weights.dim() in (1, 2)
        and num_samples > 0
        and is_affordable(num_samples, *weights.shape[:-1])
        and (wide.isfinite() & (wide >= 0)).all()
        and ((wide > 0).sum(-1) >= (1 if replacement else num_samples)).all()
    )


@samples
def _multinomial_samples(make: Make) -> Iterator[Any]:
    yield make.constant(7, 11, low=0.1), 601, True
    yield make.constant(1001, 5, low=0.1), 3, False
    yield make.constant.of([0, 3, 0, 1, 8]), 3


def _held_to(check: Function, shape_of: Function) -> dict[str, Any]:
    """Return the options of an entry. ``shape_of`` gives the shape, then what ``check`` takes."""

    def verify(result: Any, *args: Any, **placement: Any) -> None:
        shape, *parameters = shape_of(*args)
        assert result.shape == tuple(shape), f"The shape is {result.shape}, and not {shape}."
        check(result, *parameters)

    return {"verify": verify, "is_random": True}


def _over_tensors(*parameters: Any) -> SampleGenerator:
    return samples(lambda make: ((make.constant(*size), *parameters) for size in _SIZES))


def _over_sizes(*parameters: Any) -> SampleGenerator:
    return samples(
        lambda make: (SampleInput(*parameters, size, **make.placement) for size in _SIZES)
    )


def _fresh(name: str, check: Function, *parameters: Any, **options: Any) -> list[OpInfo]:
    """Describe a function that takes parameters and a size, and its twin that takes a tensor."""
    is_sound = options.pop("valid", lambda: True)
    return [
        factory(
            name,
            None,
            _over_sizes(*parameters),
            valid=lambda *args, **placement: is_affordable(*args[-1]) and is_sound(*args[:-1]),
            **_held_to(check, lambda *args: (args[-1], *args[:-1])),
            **options,
        ),
        imitation(
            f"{name}_like",
            None,
            _over_tensors(*parameters),
            valid=lambda x, *parameters: is_sound(*parameters),
            **_held_to(check, lambda x, *parameters: (x.shape, *parameters)),
            **options,
        ),
    ]


def _filler(
    name: str, check: Function, good: Any, bad: Any, message: str, **options: Any
) -> OpInfo:
    """Describe the method ``name_``, with parameters that it takes and some that it refuses."""
    method = getattr(torch.Tensor, f"{name}_")
    return imitation(
        name,
        None,
        _over_tensors(*good),
        op=lambda x, *parameters: method(torch.empty_like(x), *parameters),
        method_variant=None,
        error_inputs_func=errors(lambda make: [((make(3), *bad), message)]),
        **_held_to(check, lambda x, *parameters: (x.shape, *parameters)),
        **{"dtypes": FLOATS} | options,
    )


def _is_resolved(mean: Any, std: Any) -> bool:
    """In 16 bits, a spread is rounded away if it is tiny, or small beside the mean."""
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
        valid=_is_resolved,
        **_held_to(assert_normal, lambda mean, std: (np.broadcast(mean, std).shape, mean, std)),
    )


def _tensor_means(make: Make) -> Iterator[Any]:
    yield make(*_MANY), make(*_MANY, low=3)
    yield make(*_MANY), 2.5
    yield make(5, 1), make(7, low=3)


def _of_rates(name: str, check: Function, high: float, **options: Any) -> OpInfo:
    return OpInfo(
        name,
        inplace_variant=None,
        dtypes=FLOATS,
        sample_inputs_func=samples(lambda make: (make(*s, low=0, high=high) for s in _SIZES)),
        verify=check,
        is_random=True,
        **options,
    )


OPS = [
    *_fresh("rand", assert_unit, dtypes=INEXACT),
    *_fresh("randn", assert_normal, dtypes=INEXACT),
    *_fresh(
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
        samples(lambda make: (SampleInput(n, **make.placement) for n in _lengths(make.dtype))),
        dtypes=REAL,
        valid=lambda n, *, dtype, device: 0 <= n <= max(_lengths(dtype)),
        verify=assert_permutation,
        is_random=True,
    ),
    _filler(
        "uniform",
        assert_uniform,
        (-2.0, 5.0),
        (1.0, 0.0),
        "expects to return a",
        dtypes=INEXACT,
    ),
    _filler(
        "normal",
        assert_normal,
        (1.0, 2.5),
        (0.0, -1.0),
        "std >= 0.0",
        variant_test_name="in_place",
        dtypes=INEXACT,
    ),
    _filler("log_normal", assert_log_normal, (0.5, 0.75), (0.0, 0.0), "std > 0.0"),
    _filler("exponential", assert_exponential, (1.5,), (0.0,), "lambda > 0.0"),
    _filler("cauchy", assert_cauchy, (1.0, 2.5), (0.0, 0.0), "sigma > 0.0"),
    _filler(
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
    _of_rates("bernoulli", assert_bernoulli, 1, valid=lambda p: ((p >= 0) & (p <= 1)).all()),
    _of_rates("poisson", assert_poisson, 30, domain=(0, 100), supports_out=False),
    OpInfo(
        "multinomial",
        dtypes=FLOATS,
        sample_inputs_func=_multinomial_samples,
        error_inputs_func=errors(lambda make: [((make(3, low=1), 4), "without replacement")]),
        valid=_can_choose,
        verify=assert_multinomial,
        is_random=True,
        supports_autograd=False,
    ),
]
