"""FBGEMM's row-wise Adagrad step on an embedding table, in place. The id -1 is a pruned row."""

import torch

from zoo.library.common import (
    INDICES,
    Draw,
    bounded,
    column_major,
    domain,
    family,
    require,
    widen,
    witness,
)


def check(table, state, ids, grads, lr, eps):
    require(table.dim() == 2 and min(table.shape) > 0, "expected (rows, width)")
    require(table.is_floating_point() and grads.dtype == table.dtype, "bad dtypes")
    require(state.shape == table.shape[:1], "expected one state for each row")
    require(state.dtype in (torch.float32, table.dtype) and bool((state >= 0).all()), "bad state")
    require(ids.dim() == 1 and ids.dtype in INDICES, "bad ids")
    require(bool(((ids >= -1) & (ids < len(table))).all()), "id out of range")
    require(grads.shape == (len(ids), table.shape[1]), "expected one gradient for each id")
    require(lr >= 0 and eps > 0, "bad step size")


def overlaps(tensor):
    """Tell whether two elements may share memory."""
    reach = 0
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride <= reach:
            return True
        reach += stride * (size - 1)
    return False


def in_range(table, state, ids, grads, lr, eps):
    writable = not overlaps(table) and not overlaps(state)
    return writable and bounded(table, state, grads, limit=1e4) and lr <= 10 and 1e-10 <= eps <= 1


def reference(table, state, ids, grads, lr, eps):
    check(table, state, ids, grads, lr, eps)
    kept = ids >= 0
    total = torch.zeros_like(widen(table)).index_add(0, ids[kept].long(), widen(grads[kept]))
    squares = widen(state) + total.square().mean(1)
    table.copy_(widen(table) - lr * total / (squares.sqrt()[:, None] + eps))
    state.copy_(squares)
    return table, state


def make(bug):
    def step(table, state, ids, grads, lr, eps):
        check(table, state, ids, grads, lr, eps)
        if bug != "pruned_id_wraps":
            ids, grads = ids[ids >= 0], grads[ids >= 0]
        merge = torch.unique_consecutive if bug == "merges_neighbours_only" else torch.unique
        rows, slots = merge(ids.long(), return_inverse=True)
        wide = widen(grads)
        total = wide.new_zeros(len(rows), table.shape[1]).index_add_(0, slots, wide)
        squares = widen(state[rows]) + total.square().mean(1)
        root = squares.sqrt()[:, None]
        if bug == "narrow_eps":
            root = root.to(table.dtype)
        target = table.contiguous() if bug == "updates_a_copy" else table
        target[rows] = (widen(table[rows]) - lr * total / (root + eps)).to(table.dtype)
        state[rows] = squares.to(state.dtype)
        return table, state

    return step


def row_by_row(table, state, ids, grads, lr, eps):
    """Visit each row that has a gradient once."""
    check(table, state, ids, grads, lr, eps)
    for row in set(ids.tolist()) - {-1}:
        total = widen(grads[ids == row]).sum(0)
        square = widen(state[row]) + total.square().mean()
        table[row] = widen(table[row]) - lr * total / (square.sqrt() + eps)
        state[row] = square
    return table, state


def inputs(draw, rows, width, ids, lr=0.1):
    ids = torch.as_tensor(ids, device=draw.device)
    state = draw.uniform(rows).float()
    return draw.normal(rows, width), state, ids, draw.normal(len(ids), width), lr, 1e-8


def strided_table(draw):
    table, *rest = inputs(draw, 6, 4, [1, 4])
    return column_major(table), *rest


def first_step_without_gradient(draw):
    table, state, ids, grads, lr, eps = inputs(draw, 6, 4, [1, 4])
    grads[0] = 0
    return table, state.zero_(), ids, grads, lr, eps


def samples(device, dtype):
    draw = Draw(device, dtype)
    return [inputs(draw, 10, 8, [7, 2, 5, 0]), inputs(draw, 20, 16, [1, 3, 3, 8, 12, 19], 0.5)]


def sweep(draw, size):
    yield inputs(draw, size, 4, draw.integers(-1, size, 20))
    yield inputs(draw, 5, size, draw.integers(-1, 5, size).int())
    yield inputs(draw, 3, size, [-1])


BUGS = {
    "merges_neighbours_only": (
        "duplicates",
        witness(reference, lambda d: inputs(d, 6, 4, [2, 5, 2])),
    ),
    "pruned_id_wraps": ("index", witness(reference, lambda d: inputs(d, 6, 4, [-1, 3]))),
    "updates_a_copy": ("layout", witness(reference, strided_table)),
    "narrow_eps": ("precision", witness(reference, first_step_without_gradient, dtype=torch.half)),
}
CASES = family(
    "row_adagrad",
    make,
    {"row_by_row": row_by_row},
    BUGS,
    samples,
    torch_ref=reference,
    valid=domain(check, in_range),
    mutates=["table", "state"],
)
