"""Dropout. In training, its results are compared with the formula's by their distribution."""

import functools
from typing import Any

import torch
from torch import nn

from devtest.core.marks import Function
from devtest.moduledb.activation import SELU_ALPHA, SELU_SCALE
from devtest.moduledb.shorthand import entry, init
from devtest.nninfo.module_info import ModuleInfo

Tensor = torch.Tensor


def _kept(m: Any, x: Tensor, shared_dims: int) -> Tensor:
    """Return which elements are kept. One choice covers all of the last ``shared_dims`` dims."""
    shape = (*x.shape[: x.ndim - shared_dims], *[1] * shared_dims)
    return torch.rand(shape, device=x.device).ge(m.p)


def _dropout(m: Any, x: Tensor, shared_dims: int) -> Tensor:
    return x * _kept(m, x, shared_dims) / (1 - m.p) if m.training else x


def _alpha_dropout(m: Any, x: Tensor, shared_dims: int) -> Tensor:
    if not m.training:
        return x
    saturated = -SELU_SCALE * SELU_ALPHA
    spread = ((1 - m.p) * (1 + m.p * saturated**2)) ** 0.5
    result: Tensor = (
        torch.where(_kept(m, x, shared_dims), x, saturated) - m.p * saturated
    ) / spread
    return result


def _entry(module_cls: type[nn.Module], formula: Function, shared_dims: int = 0) -> ModuleInfo:
    shape = (7, 9, *(4, 2, 3)[:shared_dims])
    return entry(
        module_cls,
        functools.partial(formula, shared_dims=shared_dims),
        lambda make: [(init(p=0.25), make(*shape)), (init(), make(*shape))],
        is_random=True,
    )


MODULES = [
    _entry(nn.Dropout, _dropout),
    _entry(nn.Dropout1d, _dropout, 1),
    _entry(nn.Dropout2d, _dropout, 2),
    _entry(nn.Dropout3d, _dropout, 3),
    _entry(nn.AlphaDropout, _alpha_dropout),
    _entry(nn.FeatureAlphaDropout, _alpha_dropout, 2),
]
