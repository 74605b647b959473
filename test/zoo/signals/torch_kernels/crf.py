"""The log partition function of a linear-chain conditional random field."""

import torch

from ...library.common import INDICES, Draw, bounded, domain, family, require, widen, witness

WRT = (0, 1)


def check(scores, moves, lengths):
    require(scores.dim() == 3 and min(scores.shape) > 0, "expected (batch, steps, tags)")
    require(moves.shape == (scores.shape[2],) * 2 and moves.dtype == scores.dtype, "bad moves")
    require(lengths.shape == scores.shape[:1] and lengths.dtype in INDICES, "bad lengths")
    require(bool(((lengths >= 1) & (lengths <= scores.shape[1])).all()), "length out of range")


def reference(scores, moves, lengths):
    check(scores, moves, lengths)
    wide, links = widen(scores), widen(moves)
    alpha = wide[:, 0]
    for step in range(1, scores.shape[1]):
        new = (alpha[:, :, None] + links).logsumexp(1) + wide[:, step]
        alpha = torch.where((step < lengths)[:, None], new, alpha)
    return (alpha.logsumexp(1) + 0 * links.sum()).to(scores.dtype)


def make(bug):
    def log_partition(scores, moves, lengths):
        check(scores, moves, lengths)
        wide, links = widen(scores), widen(moves)
        steps = int(lengths[0] if bug == "assumes_sorted" else lengths.max())
        alpha, result = wide[:, 0], wide.new_zeros(len(scores))
        if bug == "narrow_total":
            result = result.to(scores.dtype)
        for step in range(1, steps + 1):
            result = result + (alpha.logsumexp(1) * (step <= lengths)).to(result.dtype)
            belief = alpha.log_softmax(1)
            if bug == "exp_moves":
                alpha = (belief.exp() @ links.exp()).log()
            else:
                alpha = (belief[:, :, None] + links).logsumexp(1)
            alpha = alpha + wide[:, min(step, steps - 1)]
        if steps == 1:
            result = result + 0 * links.sum()
        return result.to(scores.dtype)

    return log_partition


def from_the_end(scores, moves, lengths):
    """Run the recursion from the last step to the first."""
    check(scores, moves, lengths)
    wide, links = widen(scores), widen(moves)
    beta, shifts = torch.zeros_like(wide[:, 0]), [0 * links.sum().expand(len(scores))]
    for step in range(scores.shape[1] - 1, 0, -1):
        beta = (links + (beta + wide[:, step])[:, None]).logsumexp(2) * (step < lengths)[:, None]
        shifts.append(beta.detach().amax(1))
        beta = beta - shifts[-1][:, None]
    return ((beta + wide[:, 0]).logsumexp(1) + torch.stack(shifts, 1).sum(1)).to(scores.dtype)


def inputs(draw, steps, tags, lengths, scale=1):
    scores, moves = draw.normal(len(lengths), steps, tags), draw.normal(tags, tags) * scale
    return scores, moves, torch.tensor(lengths, device=draw.device)


def samples(device, dtype):
    draw = Draw(device, dtype)
    return [inputs(draw, 6, 4, [6, 6]), inputs(draw, 8, 5, [8, 5, 2])]


def sweep(draw, size):
    yield inputs(draw, size, 3, [1, size, (size + 1) // 2])
    yield inputs(draw, 3, size, [2, 3])


BUGS = {
    "assumes_sorted": ("mask", witness(reference, lambda d: inputs(d, 6, 4, [3, 6]))),
    "exp_moves": ("numerics", witness(reference, lambda d: inputs(d, 6, 4, [6, 4], 100))),
    "narrow_total": (
        "accumulation",
        witness(reference, lambda d: inputs(d, 900, 4, [900]), dtype=torch.bfloat16),
    ),
}
CASES = family(
    "crf",
    make,
    {"from_the_end": from_the_end},
    BUGS,
    samples,
    torch_ref=reference,
    valid=domain(check, lambda s, m, _: bounded(s, m, limit=1e4)),
)
