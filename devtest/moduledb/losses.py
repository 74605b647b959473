"""Losses. Most formulas give the loss of each element, and ``_loss`` adds the reductions."""

import math
from typing import Any

import torch
from torch import nn

from devtest.core.marks import Function
from devtest.moduledb.activation import log_softmax, relu, softplus
from devtest.moduledb.linear import cosine, distance, linear
from devtest.moduledb.shorthand import HALVES, entry, init, no_cpu_kernel, skip_tests
from devtest.moduledb.windows import pad_dim
from devtest.nninfo.module_info import ModuleInfo
from devtest.opdb.shorthand import FLOATS

Tensor = torch.Tensor


def _reduce(m: Any, losses: Tensor, total_weight: Any = None) -> Tensor:
    if m.reduction == "none":
        return losses
    count = losses.numel() if total_weight is None else total_weight
    return losses.sum() / {"sum": 1, "mean": count, "batchmean": len(losses)}[m.reduction]


def _loss(
    module_cls: type[nn.Module],
    formula: Function,
    inputs: Function,
    settings: Function = lambda make: [{}],
    is_reduced: bool = False,
    **options: Any,
) -> ModuleInfo:
    """Describe a loss by a function that makes its inputs, and one that makes its keywords.

    It is tried unreduced with its defaults, and then with the settings and the other reductions.
    """

    def cases(make: Any) -> list[tuple[Any, ...]]:
        given = settings(make)
        keywords = [{"reduction": "none"}, *given, given[0] | {"reduction": "sum"}]
        return [(init(**each), *inputs(make)) for each in keywords]

    def reduced(m: Any, *args: Any) -> Any:
        return _reduce(m, formula(m, *args))

    return entry(module_cls, formula if is_reduced else reduced, cases, **options)


def _weighted(weight: Tensor | None, losses: Tensor) -> Tensor:
    return losses if weight is None else weight * losses


def _huber(x: Tensor, y: Tensor, delta: float) -> Tensor:
    error = (x - y).abs()
    return torch.where(error < delta, error**2 / 2, delta * (error - delta / 2))


def _binary_cross_entropy(m: Any, x: Tensor, y: Tensor) -> Tensor:
    return _weighted(m.weight, -y * x.log() - (1 - y) * (-x).log1p())


def _logistic(m: Any, x: Tensor, y: Tensor) -> Tensor:
    positive = _weighted(getattr(m, "pos_weight", None), y * softplus(-x))
    return _weighted(m.weight, positive + (1 - y) * softplus(x))


def _kl_divergence(m: Any, x: Tensor, y: Tensor) -> Tensor:
    return y.exp() * (y - x) if m.log_target else y * (y.log() - x)


def _poisson(m: Any, x: Tensor, y: Tensor) -> Tensor:
    losses = x.exp() - y * x if m.log_input else x - y * (x + m.eps).log()
    stirling = y * y.log() - y + (2 * math.pi * y).log() / 2
    return losses + stirling * (y > 1) if m.full else losses


def _gaussian(m: Any, x: Tensor, y: Tensor, variance: Tensor) -> Tensor:
    variance = variance + relu(m.eps - variance).detach()  # Its gradient ignores the clamp.
    constant = math.log(2 * math.pi) if m.full else 0
    return (variance.log() + (x - y) ** 2 / variance + constant) / 2


def _cosine_embedding(m: Any, x: Tensor, y: Tensor, sign: Tensor) -> Tensor:
    similarity = cosine(x, y, -1, 0)
    return (1 - similarity) * (sign == 1) + relu(similarity - m.margin) * (sign == -1)


def _triplet(m: Any, anchor: Tensor, positive: Tensor, negative: Tensor) -> Tensor:
    settings = (m.p, m.eps) if hasattr(m, "p") else ()
    far = distance(anchor, negative, *settings)
    if m.swap:
        far = far.minimum(distance(positive, negative, *settings))
    return relu(distance(anchor, positive, *settings) - far + m.margin)


def _negative_log_likelihood(m: Any, x: Tensor, y: Tensor) -> Tensor:
    """``y`` holds classes or their probabilities, which are smoothed if the module does that."""
    x, smoothing = x.movedim(1, -1), getattr(m, "label_smoothing", 0)
    if y.is_floating_point():
        shares, is_counted, total = y.movedim(1, -1), True, None
    else:
        is_counted = y != (-100 if m.ignore_index is None else m.ignore_index)  # type: ignore[assignment]
        shares = (y[..., None] == torch.arange(x.shape[-1])).to(x.dtype)
        total = (_weighted(m.weight, shares).sum(-1) * is_counted).sum()
    shares = _weighted(m.weight, (1 - smoothing) * shares + smoothing / x.shape[-1])
    return _reduce(m, -(shares * x).sum(-1) * is_counted, total)


def _cross_entropy(m: Any, x: Tensor, y: Tensor) -> Tensor:
    return _negative_log_likelihood(m, log_softmax(x, 1), y)


def _multi_margin(m: Any, x: Tensor, y: Tensor) -> Tensor:
    is_other = y[:, None] != torch.arange(x.shape[1])
    hinges = relu(m.margin - x.gather(1, y[:, None]) + x) ** m.p * is_other
    return _weighted(None if m.weight is None else m.weight[y], hinges.mean(1))


def _multilabel_margin(m: Any, x: Tensor, y: Tensor) -> Tensor:
    is_listed = (y < 0).cumsum(1) == 0
    counts = torch.zeros_like(x).scatter_add(1, y.clamp(min=0), is_listed.to(x.dtype))
    hinges = relu(1 - x[:, :, None] + x[:, None, :])
    return (hinges * counts[:, :, None] * (counts == 0)[:, None, :]).sum(1).mean(1)


def _ctc(m: Any, x: Tensor, targets: Tensor, lengths: Any, target_lengths: Any) -> Tensor:
    if (targets == m.blank).any():
        raise ValueError("A target cannot be the blank.")
    losses = []
    for item, target, length, count in zip(
        x.unbind(1), targets, lengths, target_lengths, strict=True
    ):
        labels = torch.full((2 * count + 1,), m.blank)
        labels[1::2] = target[:count]
        may_skip = labels != pad_dim(labels, 0, 2, -2, "constant", m.blank)
        chances = item[:length].exp()
        paths = chances[0, labels] * (torch.arange(len(labels)) < 2)
        for chance in chances[1:]:
            one, two = (pad_dim(paths, 0, shift, -shift, "constant") for shift in (1, 2))
            paths = (paths + one + two * may_skip) * chance[labels]
        # torch's gradient has this further term, which a log-softmax before the loss cancels.
        losses.append(-paths[-2:].sum().log() + chances.sum() - chances.sum().detach())
    divisors = torch.tensor(target_lengths) if m.reduction == "mean" else 1
    return _reduce(m, torch.stack(losses) / divisors)


def _adaptive_log_softmax(m: Any, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    head = log_softmax(linear(m.head, x), -1)
    parts = [head[:, : m.shortlist_size]]
    for column, (down, up) in enumerate(m.tail, m.shortlist_size):
        parts.append(head[:, column, None] + log_softmax(linear(up, linear(down, x)), -1))
    chosen = torch.cat(parts, 1).gather(1, y[:, None])[:, 0]
    return chosen, -chosen.mean()


# Inputs and settings


def _pair(make: Any) -> tuple[Any, ...]:
    return make(4, 7), make(4, 7)


def _triple(make: Any) -> tuple[Any, ...]:
    return make(6, 7), make(6, 7), make(6, 7)


def _chances(make: Any, *shape: int) -> Any:
    return make(*shape or (4, 7), low=0.05, high=0.95)


def _signs(make: Any, *shape: int) -> Any:
    return make.constant.of(torch.randint(2, shape, device="cpu") * 2 - 1)


def _weights(make: Any) -> Any:
    return make.constant(7, low=0.5, high=2)


def _classes(make: Any, *sizes: int) -> tuple[Any, ...]:
    return make(6, 7, *sizes), make.index(7, 6, *sizes)


def _class_settings(make: Any) -> list[dict[str, Any]]:
    return [{"weight": _weights(make), "ignore_index": 2}]


def _label_lists(make: Any) -> Any:
    labels = make.index(7, 4, 7, unique=True)
    return labels.masked_fill(torch.ones_like(labels, dtype=torch.bool).triu(1), -1)


def _ctc_inputs(make: Any) -> tuple[Any, ...]:
    log_probabilities = torch.randn(6, 2, 5, device="cpu").log_softmax(-1)
    return make.of(log_probabilities), make.index(3, 2, 3) + 1, (6, 5), (3, 2)


def _cross_entropy_cases(make: Any) -> list[tuple[Any, ...]]:
    (settings,) = _class_settings(make)
    return [
        (init(reduction="none"), *_classes(make)),
        (init(**settings, label_smoothing=0.25), *_classes(make)),
        (init(reduction="sum"), *_classes(make, 3)),
        (init(_weights(make), label_smoothing=0.25), make(4, 7), _chances(make)),
    ]


def _bad_reduction(inputs: Function, *arguments: int) -> Function:
    pattern = "not a valid value for reduction"
    return lambda make: [(init(*arguments, reduction="most"), *inputs(make), ValueError, pattern)]


_LIMITED = [
    no_cpu_kernel(*HALVES),
    *skip_tests("torch has no second derivative of it", "test_second_derivative", "test_gradgrad"),
]
_SWAPPED = {"margin": 0.5, "swap": True}

MODULES = [
    _loss(nn.L1Loss, lambda m, x, y: (x - y).abs(), _pair),
    _loss(nn.MSELoss, lambda m, x, y: (x - y) ** 2, _pair),
    _loss(
        nn.HuberLoss,
        lambda m, x, y: _huber(x, y, m.delta),
        _pair,
        lambda make: [{"delta": 0.5}],
        errors=_bad_reduction(_pair),
    ),
    _loss(
        nn.SmoothL1Loss,
        lambda m, x, y: _huber(x, y, m.beta) / m.beta,
        _pair,
        lambda make: [{"beta": 0.5}],
    ),
    _loss(
        nn.BCELoss,
        _binary_cross_entropy,
        lambda make: (_chances(make), _chances(make.constant)),
        lambda make: [{"weight": _weights(make)}],
    ),
    _loss(
        nn.BCEWithLogitsLoss,
        _logistic,
        lambda make: (make(4, 7), _chances(make.constant)),
        lambda make: [{"weight": _weights(make), "pos_weight": _weights(make)}],
    ),
    _loss(
        nn.MultiLabelSoftMarginLoss,
        lambda m, x, y: _logistic(m, x, y).mean(-1),
        lambda make: (make(4, 7), _chances(make.constant)),
        lambda make: [{"weight": _weights(make)}],
    ),
    _loss(
        nn.SoftMarginLoss,
        lambda m, x, y: softplus(-x * y),
        lambda make: (make(4, 7), _signs(make, 4, 7)),
    ),
    _loss(
        nn.KLDivLoss,
        _kl_divergence,
        lambda make: (make(4, 7), _chances(make)),
        lambda make: [{"log_target": True}, {"reduction": "batchmean"}],
    ),
    _loss(
        nn.PoissonNLLLoss,
        _poisson,
        lambda make: (make(4, 7, low=0.1), make.constant(4, 7, low=0.1, high=4)),
        lambda make: [{"log_input": False, "eps": 0.25}, {"full": True}],
    ),
    _loss(
        nn.GaussianNLLLoss,
        _gaussian,
        lambda make: (*_pair(make), make(4, 7, low=0.25)),
        lambda make: [{"full": True}],
    ),
    _loss(
        nn.HingeEmbeddingLoss,
        lambda m, x, y: x * (y != -1) + relu(m.margin - x) * (y != 1),
        lambda make: (make(4, 7), _signs(make, 4, 7)),
        lambda make: [{"margin": 0.5}],
    ),
    _loss(
        nn.MarginRankingLoss,
        lambda m, x, y, sign: relu(m.margin - sign * (x - y)),
        lambda make: (make(11), make(11), _signs(make, 11)),
        lambda make: [{"margin": 0.5}],
    ),
    _loss(
        nn.CosineEmbeddingLoss,
        _cosine_embedding,
        lambda make: (make(6, 7), make(6, 7), _signs(make, 6)),
        lambda make: [{"margin": -0.25}],
    ),
    _loss(
        nn.TripletMarginLoss, _triplet, _triple, lambda make: [_SWAPPED | {"p": 3.0, "eps": 0.25}]
    ),
    _loss(nn.TripletMarginWithDistanceLoss, _triplet, _triple, lambda make: [_SWAPPED]),
    _loss(
        nn.MultiMarginLoss,
        _multi_margin,
        _classes,
        lambda make: [{"p": 2, "margin": 0.5, "weight": _weights(make)}],
        errors=lambda make: [(init(p=3), ValueError, "only p == 1 and p == 2 supported")],
        skips=_LIMITED,
    ),
    _loss(
        nn.MultiLabelMarginLoss,
        _multilabel_margin,
        lambda make: (make(4, 7), _label_lists(make)),
        skips=_LIMITED,
    ),
    _loss(
        nn.NLLLoss,
        _negative_log_likelihood,
        _classes,
        _class_settings,
        is_reduced=True,
        errors=_bad_reduction(_classes),
    ),
    _loss(
        nn.NLLLoss2d,
        _negative_log_likelihood,
        lambda make: _classes(make, 2, 3),
        _class_settings,
        is_reduced=True,
    ),
    entry(
        nn.CrossEntropyLoss,
        _cross_entropy,
        _cross_entropy_cases,
        _bad_reduction(_classes),
        dtypes=(torch.float32, torch.float64, torch.float16),
    ),
    _loss(nn.CTCLoss, _ctc, _ctc_inputs, lambda make: [{"blank": 4}], True, skips=_LIMITED),
    entry(
        nn.AdaptiveLogSoftmaxWithLoss,
        _adaptive_log_softmax,
        # Each class occurs, so that every cluster gets a gradient.
        lambda make: [(init(8, 7, [2, 4], 2.0, True), make(7, 8), make.index(7, 7, unique=True))],
    ),
]

if hasattr(nn, "LinearCrossEntropyLoss"):  # Older releases of torch lack it.
    MODULES.append(
        entry(
            nn.LinearCrossEntropyLoss,
            lambda m, x, y: _cross_entropy(m, linear(m.linear, x), y),
            lambda make: [
                (init(7, 7, reduction="none"), *_classes(make)),
                (init(7, 7, **_class_settings(make)[0], label_smoothing=0.25), *_classes(make)),
            ],
            lambda make: [(init(5, 7, label_smoothing=2.0), RuntimeError, "label_smoothing")],
            dtypes=FLOATS,
            gradcheck_nondet_tol=1e-12,
        )
    )
