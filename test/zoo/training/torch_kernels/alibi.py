"""Add linear position biases to attention scores. The last query lines up with the last key."""

import torch

from ...library.common import Draw, family, require, require_floats, widen, witness


def check(scores):
    require(scores.dim() == 4, "expected batch, heads, queries and keys")
    require(scores.shape[1] > 0, "expected at least one head")


def head_slopes(heads):
    base = 1 << (heads.bit_length() - 1)
    first = [2 ** (-8 * (i + 1) / base) for i in range(base)]
    return first + [2 ** (-4 * (2 * i + 1) / base) for i in range(heads - base)]


def reference(scores):
    check(scores)
    _, heads, queries, keys = scores.shape
    wide = widen(scores)
    rows = torch.arange(queries, device=scores.device) + keys - queries
    distance = (torch.arange(keys, device=scores.device) - rows[:, None]).abs()
    return (wide - wide.new_tensor(head_slopes(heads))[:, None, None] * distance).to(scores.dtype)


def make(bug):
    def alibi(scores):
        check(scores)
        require_floats(scores)
        _, heads, queries, keys = scores.shape
        base = heads if bug == "power_of_two_heads" else 1 << (heads.bit_length() - 1)
        head = torch.arange(heads, device=scores.device, dtype=torch.float64)
        steps = torch.where(head < base, head + 1, head - base + 0.5)
        slopes = torch.exp2(-8 * steps / base).float()
        offset = 0 if bug == "no_decode_offset" else keys - queries
        rows = torch.arange(queries, device=scores.device) + offset
        columns = torch.arange(keys, device=scores.device)
        if bug == "half_positions":
            rows, columns = rows.to(scores.dtype), columns.to(scores.dtype)
        distance = (rows[:, None] - columns).abs().float()
        return (scores.float() - slopes[:, None, None] * distance).to(scores.dtype)

    return alibi


def from_table(scores):
    """Look the bias up in a table with one entry for each distance."""
    check(scores)
    require_floats(scores)
    _, heads, queries, keys = scores.shape
    steps = torch.arange(max(queries, keys), device=scores.device)
    table = torch.outer(torch.tensor(head_slopes(heads), device=scores.device), -steps.float())
    distance = (steps[:queries, None] + (keys - queries) - steps[:keys]).abs()
    return (scores.float() + table[:, distance]).to(scores.dtype)


def samples(device, dtype):
    draw = Draw(device, dtype)
    return [(draw.normal(2, 4, 9, 9),), (draw.normal(3, 8, 16, 16),)]


BUGS = {
    "power_of_two_heads": ("size", witness(reference, lambda d: (d.normal(2, 12, 9, 9),))),
    "no_decode_offset": ("indexing", witness(reference, lambda d: (d.normal(2, 4, 1, 9),))),
    "half_positions": (
        "dtype",
        witness(reference, lambda d: (d.normal(1, 8, 1, 1500),), dtype=torch.bfloat16),
    ),
}
CASES = family("alibi", make, {"table": from_table}, BUGS, samples, torch_ref=reference)
