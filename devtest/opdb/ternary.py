"""Elementwise arithmetic on three tensors."""

from collections.abc import Iterator
from typing import Any

import torch

from devtest.opdb.shorthand import FORWARD_AD, INEXACT, NUMBERS, Make, samples
from devtest.opdb.ufunc_helpers import coefficient
from devtest.opinfo.info import OpInfo
from devtest.opinfo.sample_input import SampleInput


@samples
def _fused_samples(make: Make) -> Iterator[Any]:
    def last(*shape: int) -> torch.Tensor:
        return make(*shape, low=1)

    yield SampleInput(make(3, 5), make(3, 5), last(3, 5), value=coefficient(make.dtype))
    yield make(4, 7), make(4, 1), last(7)
    yield SampleInput(make(3), make(), last(2, 3), value=2).with_metadata(broadcasts_input=True)
    yield make(), make(), last()
    yield make(0, 3), make(3), last(0, 1)


@samples
def _lerp_samples(make: Make) -> Iterator[Any]:
    yield make(3, 5), make(3, 5), make(3, 5, low=-0.5, high=1.5)
    yield make(4, 7), make(7), 0.3
    yield make(4, 7), make(4, 1), 0.8
    yield SampleInput(make(3), make(), make(2, 1, low=0, high=1)).with_metadata(
        broadcasts_input=True
    )
    yield make(), make(), make(low=0, high=1)


OPS = [
    OpInfo(
        "addcmul",
        lambda x, y, z, *, value=1: x + value * y * z,
        dtypes=NUMBERS,
        sample_inputs_func=_fused_samples,
        **FORWARD_AD,
    ),
    OpInfo(
        "addcdiv",
        lambda x, y, z, *, value=1: x + value * y / z,
        dtypes=INEXACT,
        sample_inputs_func=_fused_samples,
        **FORWARD_AD,
    ),
    OpInfo(
        "lerp",
        lambda start, end, weight: start + weight * (end - start),
        dtypes=INEXACT,
        sample_inputs_func=_lerp_samples,
        **FORWARD_AD,
    ),
]
