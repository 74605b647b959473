"""Softmax and its variants."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from devtest.opdb.dim_helpers import require
from devtest.opdb.nn.defaults import functional, layer
from devtest.opdb.shorthand import NUMBERS, NUMBERS_AND_BOOL, Make, errors, samples
from devtest.opinfo.sample_input import SampleInput


def log_softmax(x: Any, dim: int, dtype: Any = None) -> Any:
    rows = np.atleast_1d(x).real.astype(np.float64)
    shifted = rows - rows.max(dim, keepdims=True, initial=-np.inf)
    return (shifted - np.log(np.exp(shifted).sum(dim, keepdims=True))).reshape(x.shape)


def softmax(x: Any, dim: int, dtype: Any = None) -> Any:
    return np.exp(log_softmax(x, dim))


def safe_softmax(x: Any, dim: int) -> Any:
    """Return the softmax, but zeros for a row that is entirely masked."""
    return np.where(np.isneginf(x).all(dim, keepdims=True), 0, softmax(x, dim))


def _softmin(x: Any, dim: int, dtype: Any = None) -> Any:
    return softmax(-x, dim)


def _softmax_backward(grad: Any, output: Any, dim: int, input_dtype: Any) -> Any:
    require(grad.shape == output.shape)
    return output * (grad - (grad * output).sum(dim, keepdims=True))


def _log_softmax_backward(grad: Any, output: Any, dim: int, input_dtype: Any) -> Any:
    require(grad.shape == output.shape)
    return grad - np.exp(output) * grad.sum(dim, keepdims=True)


def _is_a_distribution(y: Any, x: Any, tau: float, hard: bool, dim: int) -> None:
    assert y.shape == x.shape
    assert (y > -1e-2).all()
    if y.size:
        assert np.allclose(y.sum(dim), 1, atol=2e-2)
        assert not hard or np.allclose(y.max(dim), 1, atol=2e-2)


@samples
def _samples(make: Make) -> Iterator[Any]:
    yield make(3, 11), -1
    yield make(2, 5, 7), 1
    yield make(), 0


@samples
def _widening_samples(make: Make) -> Iterator[Any]:
    wide = torch.float64 if make.dtype in (torch.float64, torch.complex128) else torch.float32
    yield SampleInput(make(3, 11), -1, dtype=wide)
    yield SampleInput(make(5, 2, 3), 0, dtype=wide)


@samples
def _backward_samples(make: Make) -> Iterator[Any]:
    for shape, dim in ((3, 11), -1), ((2, 5, 7), 1):
        output = make(*shape, low=-2, high=2, dtype=torch.float32).log_softmax(dim)
        output = output if "log" in make.op.name else output.exp()
        yield make(*shape), make.of(output), dim, make.dtype


@errors
def _errors(make: Make) -> Iterator[Any]:
    yield (make(2, 3), 2), "out of range", IndexError


_WITH_DTYPE: dict[str, Any] = {"variant_test_name": "with_dtype", "dtypes": NUMBERS_AND_BOOL}

OPS = [
    *(
        layer(
            name,
            ref,
            inputs,
            aliases=[f"special.{name}", f"nn.functional.{name}"],
            error_inputs_func=_errors,
            supports_out=True,
            **options,
        )
        for name, ref in (("softmax", softmax), ("log_softmax", log_softmax))
        for inputs, options in ((_samples, {}), (_widening_samples, _WITH_DTYPE))
    ),
    functional("softmin", _softmin, _samples, error_inputs_func=_errors),
    functional("softmin", _softmin, _widening_samples, **_WITH_DTYPE | {"dtypes": NUMBERS}),
    layer(
        "torch.ops.aten._safe_softmax.default",
        safe_softmax,
        _samples,
        op=torch.ops.aten._safe_softmax.default,
    ),
    layer("_softmax_backward_data", _softmax_backward, _backward_samples),
    layer("_log_softmax_backward_data", _log_softmax_backward, _backward_samples),
    functional(
        "gumbel_softmax",
        None,
        samples(
            lambda make: [
                SampleInput(make(3, 11), tau=2.0, hard=False, dim=-1),
                SampleInput(make(5, 2, 3), tau=0.5, hard=True, dim=0),
            ]
        ),
        is_random=True,
        verify=_is_a_distribution,
        # By design, hard=True has the gradient of hard=False.
        gradcheck_wrapper=lambda op, x, **settings: op(x, **settings | {"hard": False}),
    ),
]
