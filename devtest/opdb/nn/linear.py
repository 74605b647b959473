"""Fully connected layers."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from devtest.opdb.dim_helpers import require
from devtest.opdb.nn.defaults import functional
from devtest.opdb.nn.float16_defects import overflows
from devtest.opdb.shorthand import FLOATS, NUMBERS, Make, defect, errors, samples


def linear(x: Any, weight: Any, bias: Any = None) -> Any:
    require(weight.ndim <= 2 and (bias is None or bias.shape == weight.shape[:-1]))
    return x @ weight.T if bias is None else x @ weight.T + bias


def _bilinear(left: Any, right: Any, weight: Any, bias: Any = None) -> Any:
    require(left.shape[:-1] == right.shape[:-1])
    require(weight.shape[1:] == (left.shape[-1], right.shape[-1]))
    pairs = left[..., :, np.newaxis] * right[..., np.newaxis, :]
    return linear(pairs.reshape(*left.shape[:-1], -1), weight.reshape(len(weight), -1), bias)


@samples
def _linear_samples(make: Make) -> Iterator[Any]:
    yield make(3, 7), make(5, 7), make(5)
    yield make(2, 3, 4), make(6, 4), make(6)
    yield make(5), make(3, 5)


@samples
def _bilinear_samples(make: Make) -> Iterator[Any]:
    # For complex dtypes only the bias has a gradient, which would make backward look supported.
    bias = None if make.dtype.is_complex else make(5)
    yield make(2, 3), make(2, 4), make(5, 3, 4), bias
    yield make(4), make(2), make(3, 4, 2)


OPS = [
    functional(
        "linear",
        linear,
        _linear_samples,
        dtypes=NUMBERS,
        supports_out=True,
        defects=[
            defect(
                "unless the input is a matrix, out= is taken to be contiguous",
                tests=["test_out"],
                match="with gaps|transposed",
            )
        ],
        error_inputs_func=errors(lambda make: [((make(2, 3), make(4, 5)), "cannot be multiplied")]),
    ),
    functional(
        "bilinear",
        _bilinear,
        _bilinear_samples,
        dtypes=NUMBERS,
        backward_dtypes=FLOATS,
        defects=[overflows("the product with the first input", all_devices=True)],
        error_inputs_func=errors(
            lambda make: [
                ((make(2, 3), make(4, 3), make(1, 3, 3)), "batch dimensions do not match")
            ]
        ),
    ),
]
