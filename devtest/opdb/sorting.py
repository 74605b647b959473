"""Operators that order or select elements."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from devtest.opdb.shorthand import FORWARD_AD, REAL
from devtest.opinfo.info import OpInfo
from devtest.opinfo.inputs import ErrorInput, SampleInput
from devtest.tensors.creation import Device, make_tensor


def _distinct(shape: tuple[int, ...], device: Device, dtype: torch.dtype) -> torch.Tensor:
    """Return up to 128 different values in random order, since ties leave indices unspecified."""
    count = math.prod(shape)
    values = torch.randperm(count) - (count // 2 if dtype.is_signed else 0)
    return values.reshape(shape).to(device=device, dtype=dtype)


def _topk(x: Any, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Any:
    if x.ndim == 0:
        return x, np.zeros((), np.int64)
    order = np.argsort(x, axis=dim)
    indices = (np.flip(order, dim) if largest else order).take(np.arange(k), axis=dim)
    return np.take_along_axis(x, indices, dim), indices


def _topk_samples(
    op: OpInfo, device: Device, dtype: torch.dtype, requires_grad: bool, **kwargs: Any
) -> Iterator[SampleInput]:
    def make(*shape: int) -> torch.Tensor:
        return _distinct(shape, device, dtype).requires_grad_(
            requires_grad and dtype.is_floating_point
        )

    yield SampleInput(make(11), 3)
    yield SampleInput(make(2, 11), 3, dim=1)
    yield SampleInput(make(3, 7, 4), 2, -2, False)
    yield SampleInput(make(5, 3), 5, dim=0, largest=False)
    yield SampleInput(make(3, 5), 1, sorted=False)
    yield SampleInput(make(3, 5), 0)
    yield SampleInput(make(0, 5), 2)
    yield SampleInput(make(), 1)


def _topk_errors(op: OpInfo, device: Device, **kwargs: Any) -> Iterator[ErrorInput]:
    x = make_tensor((2, 3), device, torch.float32)
    yield ErrorInput(SampleInput(x, 4), error_regex="k out of range")
    yield ErrorInput(SampleInput(x, 1, dim=2), error_type=IndexError, error_regex="out of range")


OPS = [
    OpInfo(
        "topk",
        _topk,
        dtypes=REAL,
        sample_inputs_func=_topk_samples,
        error_inputs_func=_topk_errors,
        **FORWARD_AD,
    ),
]
