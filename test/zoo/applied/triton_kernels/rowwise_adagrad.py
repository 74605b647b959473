"""A step of row-wise Adagrad on some rows of a table, in place. An index of -1 is padding."""

import torch
import triton
import triton.language as tl

from zoo.library.common import (
    INDICES,
    Draw,
    assert_close,
    bounded,
    column_major,
    domain,
    family,
    require,
    require_floats,
    widen,
)

BLOCK = 64


def check(table, state, indices, grad, lr, eps):
    require(table.dim() == 2 and table.shape[1] > 0, "expected (rows, dim)")
    require(state.shape == table.shape[:1], "expected one state per row")
    require(indices.dim() == 1 and indices.dtype in INDICES, "expected a list of rows")
    require(grad.shape == (len(indices), table.shape[1]), "expected a gradient per index")
    require(table.dtype == state.dtype == grad.dtype, "dtypes differ")
    require(lr >= 0 and eps > 0, "bad step size or eps")
    rows = indices.tolist()
    require(all(-1 <= row < len(table) for row in rows), "no such row")
    require(len(set(rows) - {-1}) == len(rows) - rows.count(-1), "rows must be distinct")


def overlaps_itself(tensor):
    extent = 0
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride <= extent:
            return True
        extent += stride * max(size - 1, 0)
    return False


def in_range(table, state, indices, grad, lr, eps):
    storages = [t.untyped_storage().data_ptr() for t in (table, state, grad) if t.numel()]
    apart = len(set(storages)) == len(storages)
    writable = apart and not overlaps_itself(table) and not overlaps_itself(state)
    values = bounded(table, state, limit=1e4) and bounded(grad, limit=200) and (state >= 0).all()
    return writable and values and lr <= 10 and 1e-10 <= eps <= 1 and len(indices) < 2**31


def reference(table, state, indices, grad, lr, eps):
    check(table, state, indices, grad, lr, eps)
    rows, grad = indices[indices >= 0].long(), widen(grad[indices >= 0])
    total = widen(state[rows]) + grad.square().mean(1)
    table[rows] = (widen(table[rows]) - lr * grad / (total.sqrt() + eps)[:, None]).to(table.dtype)
    state[rows] = total.to(state.dtype)


@triton.jit
def step_kernel(
    T, S, Rows, G, dim, t_row, t_col, s_row, lr, eps, BUG: tl.constexpr, BLOCK: tl.constexpr
):
    pid, lanes = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK).to(tl.int64)
    row = tl.load(Rows + pid).to(tl.int64)
    if BUG == "clamps_padding":
        row = tl.maximum(row, 0)
    if row >= 0:
        squares = tl.zeros([BLOCK], tl.float32)
        for start in range(0, dim, BLOCK):
            grad = tl.load(G + pid * dim + start + lanes, start + lanes < dim, 0.0).to(tl.float32)
            if BUG == "last_block_only":
                squares = grad * grad
            else:
                squares += grad * grad
        total = tl.load(S + row * s_row).to(tl.float32) + tl.sum(squares) / dim
        tl.debug_barrier()  # Every warp must read the old state before one replaces it.
        tl.store(S + row * s_row, total)
        if BUG == "narrow_denominator":
            denominator = (tl.sqrt(total) + eps).to(T.dtype.element_ty).to(tl.float32)
        else:
            denominator = tl.sqrt(total) + eps
        for start in range(0, dim, BLOCK):
            cols = start + lanes
            grad = tl.load(G + pid * dim + cols, cols < dim, 0.0).to(tl.float32)
            target = T + row * t_row + cols * t_col
            weight = tl.load(target, cols < dim, 0.0).to(tl.float32)
            tl.debug_barrier()
            tl.store(target, weight - lr * grad / denominator, cols < dim)


def make(bug):
    def rowwise_adagrad(table, state, indices, grad, lr, eps):
        check(table, state, indices, grad, lr, eps)
        require_floats(table)
        if bug == "updates_a_copy":
            table = table.contiguous()
        if len(table) and len(indices):
            tensors = (table, state, indices.contiguous(), grad.contiguous())
            sizes = (table.shape[1], *table.stride(), state.stride(0))
            step_kernel[(len(indices),)](*tensors, *sizes, float(lr), float(eps), bug, BLOCK)
            torch.autograd.graph.increment_version((table, state))

    return rowwise_adagrad


def staged(table, state, indices, grad, lr, eps):
    """Gather the rows in float32, update them there, and write them back."""
    check(table, state, indices, grad, lr, eps)
    require_floats(table)
    rows, grad = indices[indices >= 0].long(), grad[indices >= 0].float()
    weights, totals = table[rows].float(), state[rows].float()
    make("")(weights, totals, torch.arange(len(rows), device=rows.device), grad, lr, eps)
    table[rows], state[rows] = weights.to(table.dtype), totals.to(state.dtype)


def inputs(draw, rows, dim, indices):
    indices = torch.tensor(indices, dtype=torch.int64, device=draw.device)
    grad = draw.normal(len(indices), dim)
    return [draw.normal(rows, dim), draw.uniform(rows), indices, grad, 0.1, 1e-8]


def samples(device, dtype):
    draw = Draw(device, dtype)
    return [tuple(inputs(draw, 10, 16, [7, 2, 4])), tuple(inputs(draw, 20, 48, [0, 19, 5, 11, 8]))]


def sweep(draw, size):
    yield inputs(draw, 5, size, [4, -1, 1, -1])
    yield inputs(draw, size, 3, list(range(size - 1, -1, -16)))
    yield inputs(draw, size, 3, [])


def updates(build, dtype=torch.float32):
    """Give a witness that compares the table and the state after the step."""

    def run(op, device):
        args = build(Draw(device, dtype))
        copies = [a.cpu().clone() if torch.is_tensor(a) else a for a in args]
        op(*args)
        reference(*copies)
        assert_close(args[0], copies[0])
        assert_close(args[1], copies[1])

    return run


def transposed(draw):
    table, *rest = inputs(draw, 6, 8, [1, 4])
    return column_major(table), *rest


def first_step(draw):
    table, state, indices, grad, lr, eps = inputs(draw, 6, 8, [1, 4])
    grad[0] = 0
    return table, state.zero_(), indices, grad, lr, eps


BUGS = {
    "clamps_padding": ("indexing", updates(lambda d: inputs(d, 6, 8, [3, -1]))),
    "last_block_only": ("size", updates(lambda d: inputs(d, 6, 128, [3, 1]))),
    "narrow_denominator": ("underflow", updates(first_step, torch.float16)),
    "updates_a_copy": ("mutation", updates(transposed)),
}
CASES = family(
    "rowwise_adagrad",
    make,
    {"staged": staged},
    BUGS,
    samples,
    torch_ref=reference,
    valid=domain(check, in_range),
    mutates=["table", "state"],
    device="cuda",
)
