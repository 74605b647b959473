"""Scaled dot-product attention and multi-head attention."""

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from devtest.opdb.dim_helpers import require
from devtest.opdb.nn.defaults import ONCE_DIFFERENTIABLE, functional
from devtest.opdb.nn.linear import linear
from devtest.opdb.nn.softmax import safe_softmax
from devtest.opdb.shorthand import Make, defect, errors, samples
from devtest.opinfo.sample_input import SampleInput
from devtest.tensors.tree import tensor_leaves


def _weights(query: Any, key: Any, mask: Any = None, scale: float | None = None) -> Any:
    scores = query @ key.swapaxes(-1, -2) * (query.shape[-1] ** -0.5 if scale is None else scale)
    if mask is not None:
        bias = np.where(mask, 0, -np.inf) if mask.dtype == bool else mask
        scores = scores + np.broadcast_to(bias, scores.shape)
    return safe_softmax(scores, -1)


def _attention(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    if enable_gqa:
        key, value = (x.repeat(query.shape[-3] // x.shape[-3], -3) for x in (key, value))
    require(query.shape[:-2] == key.shape[:-2] == value.shape[:-2])
    if is_causal:
        attn_mask = np.tri(query.shape[-2], key.shape[-2], dtype=bool)
    return _weights(query, key, attn_mask, scale) @ value


def _multi_head_attention(
    query: Any,
    key: Any,
    value: Any,
    embed_dim_to_check: int,
    num_heads: int,
    in_proj_weight: Any,
    in_proj_bias: Any,
    out_proj_weight: Any,
    out_proj_bias: Any,
    attn_mask: Any = None,
    need_weights: bool = True,
    average_attn_weights: bool = True,
    **unused: Any,
) -> Any:
    def heads(x: Any, weight: Any, bias: Any) -> Any:
        require(num_heads > 0 and x.shape[1:] == query.shape[1:] and x.ndim == 3)
        y = linear(x, weight, bias).reshape(*x.shape[:2], num_heads, -1)
        return y.transpose(1, 2, 0, 3)

    require(
        not any(unused.values())
        and in_proj_weight.shape == (3 * embed_dim_to_check, query.shape[-1])
    )
    require(attn_mask is None or attn_mask.shape == (len(query), len(key)))
    q, k, v = map(
        heads, (query, key, value), np.split(in_proj_weight, 3), np.split(in_proj_bias, 3)
    )
    weights = _weights(q, k, attn_mask)
    require(weights.any(-1).all())
    joined = (weights @ v).transpose(2, 0, 1, 3).reshape(query.shape)
    shown = weights.mean(1) if average_attn_weights else weights
    return linear(joined, out_proj_weight, out_proj_bias), shown if need_weights else None


def _has_precise_scores(query: Any, key: Any, value: Any, *settings: Any, **kwargs: Any) -> bool:
    """Reject large projections in 16 bits, where rounding between the layers ruins the scores.

    In any dtype, a huge bias adds the same term to a row of scores, and rounds their differences.
    """
    weight, bias = (x.double() for x in settings[2:4])
    peaks = ((x.double() @ weight.T + bias).abs().max() for x in (query, key, value))
    return not (bias.abs() > 100).any() if query.itemsize > 2 else not any(x > 8 for x in peaks)


@samples
def _attention_samples(make: Make) -> Iterator[Any]:
    small = functools.partial(make, low=-1.5, high=1.5)
    yield SampleInput(small(2, 3, 5, 8), small(2, 3, 7, 8), make(2, 3, 7, 8), is_causal=True)
    yield small(2, 3, 5, 4), small(2, 3, 7, 4), make(2, 3, 7, 4), make.mask(5, 7)
    yield SampleInput(small(2, 5, 4), small(2, 7, 4), make(2, 7, 3), small(5, 7), scale=0.3)
    yield SampleInput(small(1, 4, 5, 3), small(1, 2, 7, 3), make(1, 2, 7, 3), enable_gqa=True)


@samples
def _multi_head_samples(make: Make) -> Iterator[Any]:
    small = functools.partial(make, low=-1, high=1)
    for settings in (
        {"attn_mask": small(4, 5), "average_attn_weights": False},
        {"need_weights": False},
    ):
        yield SampleInput(
            *(small(length, 3, 6) for length in (4, 5, 5)),
            *(6, 2, small(18, 6), small(18)),
            bias_k=None,
            bias_v=None,
            add_zero_attn=False,
            dropout_p=0.0,
            out_proj_weight=small(6, 6),
            out_proj_bias=small(6),
            **settings,
        )


@errors
def _attention_errors(make: Make) -> Iterator[Any]:
    yield (make(3), make(3), make(3)), "at least 2 dimensional"
    yield (make(2, 3), make(2, 3), make(2, 3).double()), "to have the same dtype"


_DROPS_NAN = defect(
    "a NaN among the scores can give a row of zeros",
    when=lambda *args, **kwargs: any(x.isnan().any() for x in args if torch.is_tensor(x)),
    match="NaN mismatches",
)

OPS = [
    functional(
        "scaled_dot_product_attention",
        _attention,
        _attention_samples,
        error_inputs_func=_attention_errors,
        defects=[_DROPS_NAN],
        **ONCE_DIFFERENTIABLE,
    ),
    functional(
        "multi_head_attention_forward",
        _multi_head_attention,
        _multi_head_samples,
        valid=_has_precise_scores,
        gradcheck_wrapper=lambda op, *args, **kwargs: tuple(tensor_leaves(op(*args, **kwargs))),
        defects=[_DROPS_NAN],
        **ONCE_DIFFERENTIABLE,
    ),
]
