"""Losses over classes and sequences of classes."""

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from devtest.opdb.dim_helpers import require
from devtest.opdb.nn.defaults import ONCE_DIFFERENTIABLE, functional
from devtest.opdb.nn.float16_defects import overflows
from devtest.opdb.nn.linear import linear
from devtest.opdb.nn.losses import loss, reduced, with_logits
from devtest.opdb.nn.softmax import log_softmax
from devtest.opdb.shorthand import Make, defect, errors, known_difference, samples
from devtest.opinfo.info import SampleGenerator
from devtest.opinfo.sample_input import SampleInput
from devtest.tensors.dtype_sets import floating_types


def _classes_last(x: Any, weight: Any) -> tuple[Any, Any]:
    """Return the scores with the classes in the last dim, and a weight for each class."""
    scores = np.moveaxis(x, min(x.ndim - 1, 1), -1)
    require(weight is None or weight.shape == scores.shape[-1:])
    return scores, np.ones(scores.shape[-1]) if weight is None else weight


def _target_scores(scores: Any, target: Any) -> Any:
    require(target.shape == scores.shape[:-1] and (target >= 0).all())
    return np.take_along_axis(scores, target[..., np.newaxis], -1)[..., 0]


def _nll_loss(
    x: Any,
    target: Any,
    weight: Any = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Any:
    scores, weight = _classes_last(x, weight)
    counts = target != ignore_index
    target = np.where(counts, target, 0)
    terms = _target_scores(scores, target) * weight[target]
    if label_smoothing:
        terms = (1 - label_smoothing) * terms + label_smoothing * (scores * weight).mean(-1)
    terms = np.where(counts, -terms, 0)
    return (
        terms.sum() / weight[target][counts].sum()
        if reduction == "mean"
        else reduced(terms, reduction)
    )


def _cross_entropy(x: Any, target: Any, weight: Any = None, **settings: Any) -> Any:
    x, smoothing = log_softmax(x, min(x.ndim - 1, 1)), settings.get("label_smoothing", 0)
    require(0 <= smoothing <= 1)
    if target.dtype.kind != "f":
        return _nll_loss(x, target, weight, **settings)
    require(target.shape == x.shape)
    (scores, weight), (shares, _) = _classes_last(x, weight), _classes_last(target, None)
    shares = (1 - smoothing) * shares + smoothing / len(weight)
    return reduced(-(scores * weight * shares).sum(-1), settings.get("reduction", "mean"))


def _linear_cross_entropy(
    x: Any,
    linear_weight: Any,
    target: Any,
    *,
    linear_bias: Any = None,
    options: Any = None,
    **settings: Any,
) -> Any:
    require(x.ndim in (1, 2) and linear_weight.ndim == 2)
    require(linear_bias is None or linear_bias.shape == linear_weight.shape[:1])
    return _cross_entropy(linear(x, linear_weight, linear_bias), target, **settings)


def _multi_margin(x: Any, target: Any, p: int = 1, margin: float = 1.0, weight: Any = None) -> Any:
    require(p in (1, 2) and x.ndim <= 2)
    scores, weight = _classes_last(x, weight)
    hinges = np.maximum(margin - _target_scores(scores, target)[..., np.newaxis] + scores, 0) ** p
    is_other = np.arange(len(weight)) != target[..., np.newaxis]
    return weight[target] * np.where(is_other, hinges, 0).mean(-1)


def _multilabel_margin(x: Any, target: Any) -> Any:
    classes = x.shape[-1]
    require(x.ndim <= 2 and x.shape == target.shape and 0 < classes < 2**11)
    require(((target >= -1) & (target < classes)).all())
    is_listed = np.minimum.accumulate(target, -1)[..., np.newaxis] >= 0
    is_other = ~(is_listed & (target[..., np.newaxis] == np.arange(classes))).any(-2, keepdims=True)
    hinges = 1 - np.take_along_axis(x, target, -1)[..., np.newaxis] + x[..., np.newaxis, :]
    return np.where(is_listed & is_other, np.maximum(hinges, 0), 0).sum((-2, -1)) / classes


def _ctc_loss(
    x: Any,
    targets: Any,
    input_lengths: Any,
    target_lengths: Any,
    blank: int = 0,
    reduction: str = "mean",
    zero_infinity: bool = False,
) -> Any:
    """Sum over the alignments by the forward recursion, in the log domain."""
    (steps, batch, classes), longest = x.shape, targets.shape[1]
    frames, lengths = np.array(input_lengths), np.array(target_lengths)
    require(frames.shape == lengths.shape == targets.shape[:1] == (batch,) and x.size > 0)
    require(((frames > 0) & (frames <= steps) & (lengths >= 0) & (lengths <= longest)).all())
    require(0 <= blank < classes and ((targets >= 0) & (targets != blank)).all())
    states = np.full((batch, 2 * longest + 1), blank)
    states[:, 1::2] = targets
    may_skip = states != np.pad(states, ((0, 0), (2, 0)), constant_values=blank)[:, :-2]
    # Pad with two impossible states, so that every state has three predecessors.
    paths = np.full((batch, 2 * longest + 3), -np.inf)
    paths[:, 2] = 0
    for step, scores in enumerate(x[: frames.max()]):
        sources = paths[:, 2:], paths[:, 1:-1], np.where(may_skip, paths[:, :-2], -np.inf)
        extended = np.logaddexp.reduce(sources) + np.take_along_axis(scores, states, 1)
        paths[step < frames, 2:] = extended[step < frames]
    terms = -np.logaddexp(*(paths[np.arange(batch), 2 * lengths + end] for end in (1, 2)))
    terms = np.where(zero_infinity & np.isinf(terms), 0, terms)
    return reduced(terms / np.maximum(lengths, 1) if reduction == "mean" else terms, reduction)


def _has_precise_scores(x: torch.Tensor, matrix: torch.Tensor, *args: Any, **settings: Any) -> bool:
    """Reject large scores in 16 bits, where rounding them before the softmax ruins the loss."""
    bias = settings.get("linear_bias")
    scores = F.linear(x.double(), matrix.double(), None if bias is None else bias.double())
    return x.itemsize > 2 or not (scores.abs() > 8).any()


def _ctc_of_logits(x: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
    return F.ctc_loss(x.log_softmax(-1), *args, **kwargs)


@samples
def _nll_samples(make: Make) -> Iterator[Any]:
    weight = make.constant(5, low=0.5)
    yield SampleInput(make(7, 5), make.index(5, 7), weight, ignore_index=2)
    yield SampleInput(make(2, 5, 3, 4), make.index(5, 2, 3, 4), weight, reduction="none")
    yield SampleInput(make(6), make.index(6), reduction="sum")


@samples
def _cross_entropy_samples(make: Make) -> Iterator[Any]:
    weight, shares = make.constant(5, low=0.5), make(3, 5, low=0.05, high=0.4)
    yield make(7, 5), make.index(5, 7)
    yield SampleInput(
        make(2, 5, 4), make.index(5, 2, 4), weight, ignore_index=2, label_smoothing=0.2
    )
    yield SampleInput(make(3, 5), shares, weight, label_smoothing=0.2, reduction="none")
    yield SampleInput(make(6), make.index(6), reduction="sum")


def _linear_samples(*settings: dict[str, Any], chunk_size: int = 0) -> SampleGenerator:
    """Make two samples for each of ``settings``. With a ``chunk_size``, the batch is split."""

    def write(make: Make) -> Iterator[Any]:
        small = functools.partial(make, low=-1.5, high=1.5)
        for each in settings:
            if chunk_size:
                options = torch.nn.LinearCrossEntropyOptions(True, chunk_size, chunking_method=None)
                each = each | {"options": options}
            extras: dict[str, Any] = {
                "linear_bias": small(5),
                "weight": make.constant(5, low=0.5, high=2),
                **each,
            }
            target = make.index(5, 7)
            yield SampleInput(small(7, 4), small(5, 4), target, ignore_index=2, **extras)
            yield SampleInput(small(3), small(6, 3), make.index(6), **each)

    return samples(write)


@errors
def _linear_errors(make: Make) -> Iterator[Any]:
    yield (make(2, 3), make(5, 4), make.index(5, 2)), "last dimensions"


@errors
def _class_errors(make: Make) -> Iterator[Any]:
    yield (make(2, 3), make.index(3, 4)), "batch_size", ValueError
    yield (make(2, 3), make.index(3, 2), make(4)), "weight tensor should be defined"


@samples
def _multi_margin_samples(make: Make) -> Iterator[Any]:
    weight = make.constant(5, low=0.5)
    yield SampleInput(make(7, 5), make.index(5, 7), 2, 0.5, weight, reduction="none")
    yield make(3, 6), make.index(6, 3)
    yield SampleInput(make(6), make.index(6), reduction="sum")


@samples
def _multilabel_margin_samples(make: Make) -> Iterator[Any]:
    labels = torch.tensor([[3, 0, -1, 1], [1, 2, 3, -1], [-1, 0, 0, 2]], device=make.device)
    yield SampleInput(make(3, 4), labels, reduction="none")
    yield make(3, 4), labels
    yield SampleInput(make(4), labels[0], reduction="sum")


@samples
def _multilabel_samples(make: Make) -> Iterator[Any]:
    weight = make.constant(7, low=0.5)
    yield SampleInput(make(3, 7), make.of(make.mask(3, 7)), weight, reduction="none")
    yield make(4, 5), make.of(make.mask(4, 5))


@samples
def _ctc_samples(make: Make) -> Iterator[Any]:
    def scores(*shape: int) -> torch.Tensor:
        return make.of(make(*shape, low=-2, high=2, dtype=torch.float64).log_softmax(-1))

    yield scores(9, 2, 5), make.index(4, 2, 3) + 1, (9, 7), (3, 2)
    yield SampleInput(
        scores(7, 3, 6),
        make.index(5, 3, 4),
        (7, 2, 5),
        (2, 4, 0),
        blank=5,
        reduction="none",
        zero_infinity=True,
    )


_DROPS_NAN = known_difference(
    "the documented max(0, margin) does not say what a NaN gives, and it counts as no loss",
    when=lambda x, *args, **kwargs: x.isnan().any(),
    on_cuda=True,
)
_ASSUMES_LOG_SOFTMAX = known_difference(
    "the input is documented as log-probabilities, and the gradient assumes a log_softmax",
    match="finite differences",
    derivative=1,
    all_devices=True,
)
_READS_PAST_THE_END = defect(
    "its decomposition counts class 0 as a target for each place from the first -1 on",
    tests=["test_compile", "test_inductor"],
    match="differ in their",
    all_devices=True,
)
_COUNTS_IGNORED_ROWS = defect(
    "in chunks, a row whose target is ignored still gives NaN if its scores are not finite",
    when=lambda x, matrix, target, ignore_index=None, **settings: (
        ignore_index is not None and (target == ignore_index).any()
    ),
    match="NaN mismatches|but got nan",
    all_devices=True,
)
_CHUNKED_DEFECTS = [
    _COUNTS_IGNORED_ROWS,
    defect(
        "the losses of the chunks are added up in 16 bits",
        when=lambda x, *args, reduction, **settings: reduction != "none" and x[..., 0].numel() > 30,
        dtypes=[torch.float16, torch.bfloat16],
        all_devices=True,
    ),
]
_BY_CLASS: dict[str, Any] = {
    "error_inputs_func": _class_errors,
    "defects": [overflows("the sum behind the mean")],
}
_MARGIN: dict[str, Any] = {"dtypes": floating_types(), **ONCE_DIFFERENTIABLE}
_CTC = _MARGIN | {"supports_tracing": False}

OPS = [
    functional("nll_loss", _nll_loss, _nll_samples, **_BY_CLASS),
    functional("cross_entropy", _cross_entropy, _cross_entropy_samples, **_BY_CLASS),
    loss(
        "multi_margin_loss", _multi_margin, _multi_margin_samples, defects=[_DROPS_NAN], **_MARGIN
    ),
    loss(
        "multilabel_margin_loss",
        _multilabel_margin,
        _multilabel_margin_samples,
        defects=[_DROPS_NAN, _READS_PAST_THE_END],
        **_MARGIN,
    ),
    loss(
        "multilabel_soft_margin_loss",
        lambda *args: with_logits(*args).mean(-1),
        _multilabel_samples,
        defects=[overflows("the sum over the classes", all_devices=True)],
    ),
    functional("ctc_loss", _ctc_loss, _ctc_samples, defects=[_ASSUMES_LOG_SOFTMAX], **_CTC),
    functional(
        "ctc_loss",
        lambda x, *args, **kwargs: _ctc_loss(log_softmax(x, -1), *args, **kwargs),
        _ctc_samples,
        op=_ctc_of_logits,
        variant_test_name="of_logits",
        **_CTC,
    ),
]

if hasattr(F, "linear_cross_entropy"):  # Older versions of torch lack it.
    _MEAN, _SUM, _NONE = ({"reduction": name} for name in ("mean", "sum", "none"))
    OPS += [
        functional(
            "linear_cross_entropy",
            _linear_cross_entropy,
            inputs,
            variant_test_name=variant,
            error_inputs_func=_linear_errors,
            valid=_has_precise_scores,
            defects=_CHUNKED_DEFECTS if variant else _BY_CLASS["defects"],
            **(ONCE_DIFFERENTIABLE if variant else {}),
        )
        for variant, inputs in {
            "": _linear_samples(_MEAN, _NONE | {"label_smoothing": 0.2}),
            "chunked": _linear_samples(_MEAN, _SUM, chunk_size=3),
            "chunked_none": _linear_samples(_NONE, chunk_size=3),
        }.items()
    ]
