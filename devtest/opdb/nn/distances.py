"""Distances and similarities between rows, and the losses that are built on them."""

import functools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from devtest.opdb.dim_helpers import require
from devtest.opdb.nn.defaults import ONCE_DIFFERENTIABLE, functional, layer
from devtest.opdb.nn.float16_defects import epsilon_underflows, overflows
from devtest.opdb.nn.losses import are_signs, loss, signs
from devtest.opdb.shorthand import NUMBERS, REAL_AND_BOOL, Make, defect, errors, samples
from devtest.opinfo.info import Function
from devtest.opinfo.sample_input import SampleInput
from devtest.opinfo.skips import Defect
from devtest.tensors.dtype_sets import floating_types


def _pairwise_distance(
    x: Any, y: Any, p: float = 2.0, eps: float = 1e-6, keepdim: bool = False
) -> Any:
    require(x.shape[-1] == y.shape[-1])
    return np.linalg.norm(x - y + eps, p, -1, keepdim)


def _cdist(x: Any, y: Any, p: float = 2.0, compute_mode: str = "") -> Any:
    require(p >= 0)
    return _pairwise_distance(x[..., np.newaxis, :], y[..., np.newaxis, :, :], p, eps=0)


def _pdist(x: Any, p: float = 2.0) -> Any:
    require(x.ndim == 2)
    return _cdist(x, x, p)[np.triu_indices(len(x), 1)]


def _cosine_similarity(x: Any, y: Any, dim: int = 1, eps: float = 1e-8) -> Any:
    x, y = (
        rows / np.maximum(np.linalg.norm(rows, axis=dim, keepdims=True), eps)
        for rows in np.broadcast_arrays(x, y)
    )
    return (x * y).sum(dim)


def _cosine_embedding(x: Any, y: Any, target: Any, margin: float = 0.0) -> Any:
    require(x.ndim <= 2 and x.shape == y.shape and target.shape == x.shape[:-1])
    x, y = x.astype(float), y.astype(float)
    # torch adds this undocumented constant to keep the norms away from zero.
    cosine = (x * y).sum(-1) / np.sqrt(((x * x).sum(-1) + 1e-12) * ((y * y).sum(-1) + 1e-12))
    return np.where(target > 0, 1 - cosine, np.maximum(cosine - margin, 0))


def _triplet_margin(
    anchor: Any, positive: Any, negative: Any, margin: float = 1.0, swap: bool = False, **norm: Any
) -> Any:
    require(margin > 0 and anchor.shape == positive.shape == negative.shape)
    far = _pairwise_distance(anchor, negative, **norm)
    if swap:
        far = np.minimum(far, _pairwise_distance(positive, negative, **norm))
    return np.maximum(_pairwise_distance(anchor, positive, **norm) - far + margin, 0)


def _has_powers_in_range(x: Any, y: Any, p: float = 2.0, eps: float = 1e-6, *rest: Any) -> bool:
    """Reject inputs whose p-th powers leave the dtype's range, since torch does not scale them."""
    peak = (x - y + eps).abs().nan_to_num(1, 1).max().item() or 1
    return p == math.inf or abs(p * math.log10(peak)) < 30


def _is_not_parallel(x: Any, y: Any, dim: int = 1, *rest: Any) -> bool:
    """Reject a dim of size 1 or a broadcast one, where the gradient is only rounding error."""
    dim = range(-max(x.ndim, y.ndim), 0)[dim]
    return bool(x.shape[dim] == y.shape[dim] != 1)


def _has_a_zero_vector(x: Any, y: Any, dim: int = 1, *rest: Any, **settings: Any) -> bool:
    return not all(each.any(dim).all() for each in torch.broadcast_tensors(x, y))


def _has_distinct_distances(
    anchor: Any, positive: Any, negative: Any, eps: float = 1e-6, **settings: Any
) -> bool:
    """Reject a distant anchor or a large ``eps``, which make both distances round to one value."""
    gap, reach = ((positive - x).abs().nan_to_num(0, 0, 0).max() for x in (negative, anchor))
    return bool(gap > max(eps, reach / 8))


@samples
def _pairwise_samples(make: Make) -> Iterator[Any]:
    yield make(3, 7), make(3, 7)
    yield make(2, 3, 5), make(3, 5), 3.0, 0.25, True
    yield make(6), make(6), 1.0, 1e-6, False


@samples
def _cdist_samples(make: Make) -> Iterator[Any]:
    yield make(2, 4, 5), make(2, 3, 5), 3.0
    yield make(4, 7), make(3, 7), 2.0, "donot_use_mm_for_euclid_dist"
    yield make(4, 7), make(2, 3, 7), 2.0, "use_mm_for_euclid_dist"
    yield make(3, 5), make(4, 5), 1.0
    yield make(3, 5), make(4, 5), math.inf


@samples
def _cosine_samples(make: Make) -> Iterator[Any]:
    yield make(3, 7), make(3, 7)
    yield make(2, 4, 5), make(4, 5), -1, 1e-3


@samples
def _cosine_embedding_samples(make: Make) -> Iterator[Any]:
    small = functools.partial(make, low=-2, high=3)
    yield SampleInput(small(7, 5), small(7, 5), signs(make, 7), -0.25, reduction="none")
    yield small(3, 6), small(3, 6), signs(make, 3)
    yield SampleInput(small(4), small(4), signs(make), reduction="sum")


@samples
def _triplet_samples(make: Make) -> Iterator[Any]:
    norm: dict[str, Any] = {} if "distance" in make.op.name else {"p": 3.0, "eps": 0.25}
    triplet = make(7, 5), make(7, 5), make(7, 5)
    yield SampleInput(*triplet, margin=4.0, swap=True, reduction="none", **norm)
    yield make(6, 4), make(6, 4), make(6, 4)


def _squared_norms(x: Any, y: Any, *args: Any) -> Any:
    return (x * x).sum(-1) * (y * y).sum(-1)


def _has_an_angle(x: Any, y: Any, target: Any, *args: Any, **kwargs: Any) -> bool:
    """Reject rows of one element, which are parallel, and integers whose squares would wrap."""
    return (
        are_signs(target)
        and _is_not_parallel(x, y, -1)
        and (x.is_floating_point() or (x.double().abs() + y.double().abs()).max() < 2**10)
    )


def _has_tied_maximum(x: Any, y: Any, p: float = 2.0, *args: Any, **kwargs: Any) -> bool:
    """Return whether two rows reach their largest difference in several columns, for ``p=inf``."""
    gaps = (x.unsqueeze(-2) - y.unsqueeze(-3)).abs()
    is_largest = (gaps == gaps.amax(-1, keepdim=True)) & (gaps > 0)
    return p == math.inf and bool((is_largest.sum(-1) > 1).any())


def _repeats_the_gradient_at_ties(when: Function) -> Defect:
    reason = "with p=inf, each of the tied columns gets the whole gradient"
    return defect(reason, when=when, match="gradient of", derivative=1, on_cuda=True)


_COSINE_DEFECTS = [
    overflows(
        "the product of the squared norms",
        lambda *args, **_: _squared_norms(*args).isinf().any(),
        all_devices=True,
    ),
    epsilon_underflows(lambda *args, **_: not _squared_norms(*args).all(), all_devices=True),
]
_NAN_AT_ZERO = defect(
    "its second derivative at a vector of zeros is NaN, although `eps` makes it linear there",
    when=_has_a_zero_vector,
    match="NaN mismatches",
    derivative=2,
    all_devices=True,
)
_POWER_OVERFLOWS = overflows(
    "in the gradient of a norm, a power",
    match="NaN mismatches|Infinity mismatches",
    when=None,
    derivative=1,
    all_devices=True,
)
_ALL_PAIRS: dict[str, Any] = {"dtypes": floating_types(), **ONCE_DIFFERENTIABLE}

OPS = [
    functional(
        "pairwise_distance",
        _pairwise_distance,
        _pairwise_samples,
        dtypes=NUMBERS,
        valid=_has_powers_in_range,
        defects=[_POWER_OVERFLOWS],
    ),
    layer(
        "cdist",
        _cdist,
        _cdist_samples,
        error_inputs_func=errors(lambda make: [((make(2, 3), make(2, 4)), "number of columns")]),
        defects=[_repeats_the_gradient_at_ties(_has_tied_maximum)],
        **_ALL_PAIRS,
    ),
    functional(
        "pdist",
        _pdist,
        samples(lambda make: [(make(4, 7), p) for p in (2.0, 1.0, 3.0, math.inf)]),
        error_inputs_func=errors(lambda make: [(make(3), "only supports 2D")]),
        defects=[_repeats_the_gradient_at_ties(lambda x, p=2.0: _has_tied_maximum(x, x, p))],
        **_ALL_PAIRS,
    ),
    functional(
        "cosine_similarity",
        _cosine_similarity,
        _cosine_samples,
        valid=_is_not_parallel,
        defects=[overflows("a norm", all_devices=True), _NAN_AT_ZERO],
    ),
    loss(
        "cosine_embedding_loss",
        _cosine_embedding,
        _cosine_embedding_samples,
        dtypes=REAL_AND_BOOL,
        valid=_has_an_angle,
        defects=_COSINE_DEFECTS,
    ),
    *(
        loss(
            name,
            _triplet_margin,
            _triplet_samples,
            dtypes=NUMBERS,
            valid=_has_distinct_distances,
            defects=[_POWER_OVERFLOWS],
        )
        for name in ("triplet_margin_loss", "triplet_margin_with_distance_loss")
    ),
]
