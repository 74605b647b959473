"""Top-k filtering with a k per request. Ties are kept, and a k below 1 keeps everything."""

import torch

from ...library.common import INDICES, INF, Draw, domain, family, require, witness


def check(logits, k):
    require(logits.dim() == 2 and logits.is_floating_point(), "expected (requests, vocabulary)")
    require(logits.shape[1] > 0, "the vocabulary must not be empty")
    require(k.shape == logits.shape[:1] and k.dtype in INDICES, "expected a k per request")


def reference(logits, k):
    check(logits, k)
    size = logits.shape[1]
    k = k.long().clamp(max=size).where(k > 0, size)
    lowest = logits.sort(1, descending=True).values.gather(1, k[:, None] - 1)
    return logits.masked_fill(logits < lowest, -INF)


def make(bug):
    def top_k(logits, k):
        check(logits, k)
        rows, size = logits.shape
        k = k.long()
        if bug == "disabled_row":
            if (k <= 0).all():
                return logits.clone()
            k = k.clamp(min=1)
        k = k.where(k > 0, size)
        if bug != "k_wraps":
            k = k.clamp(max=size)
        ordered, order = logits.sort(1)
        if bug == "drops_ties":
            drop = torch.arange(size, device=k.device) < (size - k)[:, None]
        else:
            drop = ordered < ordered[torch.arange(rows, device=k.device), size - k][:, None]
        return torch.empty_like(logits).scatter_(1, order, ordered.masked_fill(drop, -INF))

    return top_k


def partial_sort(logits, k):
    """Select only as many values as the largest k needs."""
    check(logits, k)
    active = (k > 0) & (k.long() < logits.shape[1])
    if not active.any():
        return logits.clone()
    k = k.long().where(active, 1)
    lowest = logits.topk(int(k.max())).values.gather(1, k[:, None] - 1)
    return logits.where(~active[:, None] | (logits >= lowest), -INF)


def requests(d, size, ks):
    return d.normal(len(ks), size), torch.tensor(ks, device=d.device)


def samples(device, dtype):
    d = Draw(device, dtype)
    return [requests(d, 32, [1, 5, 20]), requests(d, 50, [50, 8]), requests(d, 12, [-1])]


def sweep(d, n):
    logits, k = requests(d, n, [-1, 0, 1, 3, n, n + 2, 10**6])
    banned = logits.masked_fill(logits < 0.5, -INF)
    return [(logits, k), (logits.round(), k.int()), (banned, k), (logits[:0], k[:0])]


BUGS = {
    "k_wraps": ("indexing", witness(reference, lambda d: requests(d, 10, [3, 13]))),
    "disabled_row": ("option", witness(reference, lambda d: requests(d, 10, [3, -1]))),
    "drops_ties": (
        "ties",
        witness(reference, lambda d: (d.normal(1, 40).sign(), d.integers(3, 4, 1))),
    ),
}
CASES = family(
    "top_k",
    make,
    {"partial_sort": partial_sort},
    BUGS,
    samples,
    torch_ref=reference,
    valid=domain(check, lambda logits, k: not logits.isnan().any()),
    derivatives=0,
)
