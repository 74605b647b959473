"""Dropout, which is checked by the value of each element and by the fraction that it drops."""

import functools
import math
import operator
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from devtest.opcheck.properties import assert_near
from devtest.opdb.dim_helpers import require
from devtest.opdb.nn.defaults import BACKWARD_ONLY, functional, layer
from devtest.opdb.shorthand import FLOATS, INEXACT, NUMBERS_AND_BOOL, Make, defect, errors, samples
from devtest.opinfo.info import OpInfo
from devtest.opinfo.sample_input import SampleInput
from devtest.tensors.dtype_sets import complex_types

_SELU_SATURATION = -1.7580993408473766


def _kept_and_dropped_values(x: Any, p: float, keeps_variance: bool) -> tuple[Any, Any]:
    """Return the value of each element if it is kept, and its value if it is dropped."""
    if p == 1:
        return 0 * x, 0 * x
    if not keeps_variance:
        return x / (1 - p), 0 * x
    scale = ((1 - p) * (1 + p * _SELU_SATURATION**2)) ** -0.5
    shift = -p * _SELU_SATURATION
    return scale * (x + shift), np.full(x.shape, scale * (_SELU_SATURATION + shift))


def _assert_drop_rate(count: int, total: int, p: float) -> None:
    """Check the fraction dropped with Hoeffding's bound, which fails by chance once in 10**10."""
    assert abs(count - p * total) <= math.sqrt(12 * total), f"{count} of {total} were dropped"


def _verify_dropout(
    by_channel: bool, keeps_variance: bool, y: Any, x: Any, p: float, training: bool
) -> None:
    assert y.shape == x.shape
    if not training:
        np.testing.assert_array_equal(y, x)
        return
    kept, dropped = _kept_and_dropped_values(x, p, keeps_variance)
    units = tuple(range(2, x.ndim)) if by_channel else ()

    def distance(a: Any, b: Any) -> Any:
        return np.abs(a - b).sum(units, keepdims=True)

    is_dropped = distance(y, dropped) < distance(y, kept)
    assert_near(y, np.where(is_dropped, dropped, kept), slack=2)
    is_telling = distance(kept, dropped) > 0.1 * distance(dropped, 0) + 1e-4
    _assert_drop_rate(is_dropped[is_telling].sum(), is_telling.sum(), p)


def _verify_native_dropout(result: Any, x: Any, p: float, train: bool) -> None:
    y, mask = result
    assert y.shape == mask.shape == x.shape
    assert_near(y, np.where(mask, *_kept_and_dropped_values(x, p * train, False)))
    _assert_drop_rate((mask == 0).sum(), mask.size, p * train)


def _masked_gradient(grad: Any, mask: Any, scale: float) -> Any:
    require(grad.shape == mask.shape)
    return grad * mask * scale


@samples
def _native_samples(make: Make) -> Iterator[Any]:
    for arguments in (make(30, 41), 0.2, True), (make(7), 0.5, False):
        yield SampleInput(*arguments).with_metadata(output_process_fn_grad=operator.itemgetter(0))


def _dropout(name: str, *shape: int, **options: Any) -> OpInfo:
    by_channel = len(shape) > 2

    @samples
    def inputs(make: Make) -> Iterator[Any]:
        yield make(*shape), 0.2, True
        yield make(2, 3, *shape[2:]), 1.0, True
        yield make(2, 3, *shape[2:]), 0.5, False

    return functional(
        name,
        None,
        inputs,
        is_random=True,
        verify=functools.partial(_verify_dropout, by_channel, "alpha" in name),
        valid=lambda x, p, training: 0 <= p <= 1 and (x.ndim == len(shape) or not by_channel),
        inplace_variant=functools.partial(getattr(F, name), inplace=True),
        error_inputs_func=errors(
            lambda make: [((make(*shape), 1.5), "between 0 and 1", ValueError)]
        ),
        **options,
    )


OPS = [
    _dropout("dropout", 30, 41),
    _dropout("dropout1d", 15, 20, 4),
    _dropout("dropout2d", 15, 20, 1, 4),
    _dropout("dropout3d", 15, 20, 1, 2, 2),
    _dropout("alpha_dropout", 30, 41),
    _dropout("feature_alpha_dropout", 15, 20, 4, variant_test_name="with_train"),
    functional(
        "feature_alpha_dropout",
        lambda x: x,
        samples(lambda make: [make(2, 3, 5)]),
        variant_test_name="without_train",
        dtypes=NUMBERS_AND_BOOL,
    ),
    layer(
        "native_dropout",
        None,
        _native_samples,
        is_random=True,
        dtypes=INEXACT,
        backward_dtypes=FLOATS,
        verify=_verify_native_dropout,
        defects=[
            defect(
                "the mask of an empty input is not bool", when=lambda x, p, train: not x.numel()
            ),
            defect(
                "a complex input cannot be traced",
                tests=["test_compile", "test_export"],
                dtypes=complex_types(),
                all_devices=True,
            ),
        ],
        valid=lambda x, p, train: 0 <= p <= 1,
    ),
    layer(
        "native_dropout_backward",
        _masked_gradient,
        samples(lambda make: [(make(3, 7), make.mask(3, 7), 1.25), (make(5), make.mask(5), 2.0)]),
        op=torch.ops.aten.native_dropout_backward,
        dtypes=NUMBERS_AND_BOOL,
        backward_dtypes=FLOATS,
        **BACKWARD_ONLY,
    ),
]
