"""The losses of ``torch.nn`` as their formulas, in elementary torch operators.

Each takes the arguments of its namesake in torch's framework, and is differentiable.
"""

import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

_IGNORED = -100


def _reduce(losses: Tensor, reduction: str, total_weight: Tensor | None = None) -> Tensor:
    if reduction == "none":
        return losses
    if reduction == "sum":
        return losses.sum()
    if reduction == "mean":
        return losses.mean() if total_weight is None else losses.sum() / total_weight
    raise ValueError(f"reduction must be 'none', 'sum' or 'mean', not {reduction!r}.")


def _kl_div(
    input: Tensor, target: Tensor, reduction: str = "mean", log_target: bool = False
) -> Tensor:
    losses = target.exp() * (target - input) if log_target else target * (target.log() - input)
    if reduction == "batchmean":
        return losses.sum() / (len(losses) if losses.dim() else 1)
    return _reduce(losses, reduction)


def _class_weights(input: Tensor, weight: Tensor | None) -> Tensor:
    return input.new_ones(input.size(1)) if weight is None else weight.to(input.dtype)


def _nll(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    ignore_index: int = _IGNORED,
    reduction: str = "mean",
) -> Tensor:
    return _smoothed_nll(input, target, weight, ignore_index, reduction, 0.0)


def _smoothed_nll(
    log_probs: Tensor,
    target: Tensor,
    weight: Tensor | None,
    ignore_index: int,
    reduction: str,
    smoothing: float,
) -> Tensor:
    weights = _class_weights(log_probs, weight)
    per_class = -log_probs.movedim(1, -1) * weights
    counted = target != ignore_index
    classes = target.long().where(counted, 0)
    losses = per_class.gather(-1, classes[..., None])[..., 0]
    if smoothing:
        losses = (1 - smoothing) * losses + smoothing * per_class.mean(-1)
    return _reduce(losses.where(counted, 0), reduction, weights[classes][counted].sum())


def _cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    ignore_index: int = _IGNORED,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    log_probs = input.log_softmax(1)
    if input.shape != target.shape:
        return _smoothed_nll(log_probs, target, weight, ignore_index, reduction, label_smoothing)
    probs = (1 - label_smoothing) * target + label_smoothing / input.size(1)
    per_class = -(log_probs * probs).movedim(1, -1) * _class_weights(input, weight)
    return _reduce(per_class.sum(-1), reduction)


def _linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    linear_bias: Tensor | None = None,
    weight: Tensor | None = None,
    ignore_index: int | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    logits = torch.inner(input, linear_weight)
    if linear_bias is not None:
        logits = logits + linear_bias
    ignored = _IGNORED if ignore_index is None else ignore_index
    if input.dim() > 1:
        return _cross_entropy(logits, target, weight, ignored, reduction, label_smoothing)
    losses = _cross_entropy(logits[None], target[None], weight, ignored, reduction, label_smoothing)
    return losses.squeeze(0)


def _huber(input: Tensor, target: Tensor, reduction: str = "mean", delta: float = 1.0) -> Tensor:
    error = (input - target).abs()
    return _reduce(torch.where(error < delta, error**2 / 2, delta * (error - delta / 2)), reduction)


def _smooth_l1(input: Tensor, target: Tensor, reduction: str = "mean", beta: float = 1.0) -> Tensor:
    if beta == 0:
        return _reduce((input - target).abs(), reduction)
    return _huber(input, target, reduction, beta) / beta


def _multilabel_margin(input: Tensor, target: Tensor, reduction: str = "mean") -> Tensor:
    scores, labels = torch.atleast_1d(input, target)
    listed = (labels >= 0).cumprod(-1)  # The first negative label ends the list.
    counts = torch.zeros_like(listed).scatter_add(-1, labels * listed, listed)
    hinges = (1 - scores[..., :, None] + scores[..., None, :]).relu()
    pairs = counts[..., :, None] * (counts == 0)[..., None, :]
    return _reduce((hinges * pairs).sum(-2).mean(-1), reduction)


def _multi_margin(
    input: Tensor,
    target: Tensor,
    p: int = 1,
    margin: float = 1,
    weight: Tensor | None = None,
    reduction: str = "mean",
) -> Tensor:
    scores, classes = torch.atleast_2d(input), target.reshape(-1, 1)
    hinges = (margin - scores.gather(1, classes) + scores).relu() ** p
    losses = (hinges.scatter(1, classes, 0) * _class_weights(scores, weight)[classes]).mean(1)
    return _reduce(losses.reshape(target.shape), reduction)


def _hinge_embedding(
    input: Tensor, target: Tensor, margin: float = 1.0, reduction: str = "mean"
) -> Tensor:
    return _reduce(input.where(target == 1, (margin - input).relu()), reduction)


def _soft_margin(input: Tensor, target: Tensor, reduction: str = "mean") -> Tensor:
    return _reduce(torch.exp(-target * input).log1p(), reduction)


def _cosine_embedding(
    input1: Tensor, input2: Tensor, target: Tensor, margin: float = 0, reduction: str = "mean"
) -> Tensor:
    first, second = (x.square().sum(-1) + 1e-12 for x in (input1, input2))
    cosine = (input1 * input2).sum(-1) / (first * second).sqrt()
    return _reduce(torch.where(target == 1, 1 - cosine, (cosine - margin).relu()), reduction)


def _triplet_margin(
    anchor: Tensor,
    positive: Tensor,
    negative: Tensor,
    margin: float = 1.0,
    p: float = 2,
    eps: float = 1e-6,
    swap: bool = False,
    reduction: str = "mean",
) -> Tensor:
    distance = functools.partial(torch.pairwise_distance, p=p, eps=eps)
    far = distance(anchor, negative)
    if swap:
        far = far.minimum(distance(positive, negative))
    return _reduce((margin + distance(anchor, positive) - far).relu(), reduction)


def _margin_ranking(
    input1: Tensor, input2: Tensor, target: Tensor, margin: float = 0, reduction: str = "mean"
) -> Tensor:
    return _reduce((margin - target * (input1 - input2)).relu(), reduction)


def ctcloss_reference(
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Tensor | Sequence[int],
    target_lengths: Tensor | Sequence[int],
    blank: int = 0,
    reduction: str = "mean",
) -> Tensor:
    """Return the connectionist temporal classification loss, computed in float64.

    Args:
        log_probs: Log-probabilities of shape (time, batch, classes).
        targets: The labels, with a padded row for each sample, or all in one vector.
        input_lengths: The number of time steps of each sample.
        target_lengths: The number of labels of each sample.
        blank: The class that stands for no label.
        reduction: ``"none"``, ``"sum"`` or ``"mean"``, which first divides by the target lengths.
    """
    steps, counts = (torch.as_tensor(each).tolist() for each in (input_lengths, target_lengths))
    rows = targets if targets.dim() == 2 else targets[: sum(counts)].split(counts)
    samples = zip(log_probs.double().unbind(1), steps, rows, counts, strict=True)
    likelihoods = [
        _ctc_likelihood(x[:t].exp(), row[:n].tolist(), blank) for x, t, row, n in samples
    ]
    losses = -torch.stack(likelihoods).log()
    if reduction == "mean":
        losses = losses / losses.new_tensor(counts).clamp(min=1)
    return _reduce(losses, reduction).to(log_probs.dtype)


def _ctc_likelihood(probs: Tensor, labels: list[int], blank: int) -> Tensor:
    """Sum the probabilities of all paths through the labels, with a blank around each label."""
    states = [blank, *(state for label in labels for state in (label, blank))]
    # A path stays, moves on by one, or leaves out the blank between two different labels.
    moves = probs.new_zeros(len(states), len(states))
    for end, state in enumerate(states):
        longest = 2 if end >= 2 and state != states[end - 2] else 1
        moves[max(end - longest, 0) : end + 1, end] = 1
    paths = torch.eye(len(states)).to(probs)[0]
    for step in probs[:, states]:
        paths = (paths @ moves) * step
    return paths[-2:].sum()


loss_reference_fns: dict[str, Callable[..., Tensor]] = {
    "CosineEmbeddingLoss": _cosine_embedding,
    "CrossEntropyLoss": _cross_entropy,
    "CTCLoss": ctcloss_reference,
    "HingeEmbeddingLoss": _hinge_embedding,
    "HuberLoss": _huber,
    "KLDivLoss": _kl_div,
    "KLDivLoss_log_target": functools.partial(_kl_div, log_target=True),
    "LinearCrossEntropyLoss": _linear_cross_entropy,
    "MarginRankingLoss": _margin_ranking,
    "MultiLabelMarginLoss": _multilabel_margin,
    "MultiMarginLoss": _multi_margin,
    "NLLLoss": _nll,
    "NLLLossNd": _nll,
    "SmoothL1Loss": _smooth_l1,
    "SoftMarginLoss": _soft_margin,
    "TripletMarginLoss": _triplet_margin,
}
"""The reference of each loss, by the name of its module."""
