"""Races between the programs of a launch, from public trackers, each rewritten as a small kernel.

Every public function is a case that returns ``(actual, expected)``. With ``fixed`` false, the
result depends on the order in which programs reach the lines marked ``BUG``. It can still be
right when they run one after another. Every access is in bounds.
"""

import torch
import triton
import triton.language as tl


def _ramp(device, *shape):
    """Return distinct positive float32 values of the given shape."""
    count = torch.Size(shape).numel()
    return torch.arange(1, count + 1, dtype=torch.float32, device=device).reshape(shape) / 8


@triton.jit
def _add_mirror_kernel(src, dst, WIDTH: tl.constexpr):
    row = tl.program_id(0)
    lane = tl.arange(0, WIDTH)
    own = tl.load(src + row * WIDTH + lane)
    mirror = tl.load(src + (tl.num_programs(0) - 1 - row) * WIDTH + lane)  # BUG
    tl.store(dst + row * WIDTH + lane, own + mirror)  # BUG


def flip_added_in_place(device, fixed):
    """One tensor is both input and output, so a program reads the row that its mirror writes.

    https://github.com/pytorch/pytorch/issues/198033
    """
    x = _ramp(device, 4, 8)
    expected = x + x.flip(0)
    _add_mirror_kernel[(4,)](x.clone() if fixed else x, x, WIDTH=8)
    return x, expected


@triton.jit
def _slide_kernel(old, fresh, new, kept, shift, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    survivors = tl.load(old + at + shift, mask=at < kept, other=0.0)  # BUG
    arrivals = tl.load(fresh + at - kept, mask=at >= kept, other=0.0)
    tl.store(new + at, tl.where(at < kept, survivors, arrivals))  # BUG


def window_slid_in_place(device, fixed):
    """A window moves left in place, so each block reads entries that the next one overwrites.

    https://github.com/pytorch/pytorch/issues/164701
    """
    window, fresh = _ramp(device, 24), -_ramp(device, 2)
    expected = torch.cat([window[2:], fresh])
    _slide_kernel[(3,)](window.clone() if fixed else window, fresh, window, 22, 2, BLOCK=8)
    return window, expected


@triton.jit
def _commit_state_kernel(history, states, accepted, next_accepted, DEPTH: tl.constexpr):
    request, layer = tl.program_id(0), tl.program_id(1)
    slot = request * tl.num_programs(1) + layer
    count = tl.load(accepted + request)  # BUG
    tl.store(states + slot, tl.load(history + slot * DEPTH + count - 1))
    if layer == 0:
        tl.store(next_accepted + request, 1)  # BUG


def counter_reset_while_read(device, fixed):
    """The first layer's program resets a count that the programs of the other layers read.

    https://github.com/vllm-project/vllm/pull/50432
    """
    history = _ramp(device, 2, 3, 4)
    accepted = torch.tensor([3, 2], dtype=torch.int32, device=device)
    states = torch.zeros(2, 3, device=device)
    source = accepted.clone() if fixed else accepted
    _commit_state_kernel[(2, 3)](history, states, source, accepted, DEPTH=4)
    return states, torch.stack([history[0, :, 2], history[1, :, 1]])


@triton.jit
def _row_dot_kernel(a, b, out, width, BLOCK: tl.constexpr):
    tile, row = tl.program_id(0), tl.program_id(1)
    at = row * width + tile * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + row, tl.sum(tl.load(a + at) * tl.load(b + at)))  # BUG


def reduction_split_without_accumulation(device, fixed):
    """A cap on the block size splits a reduction, and each part is stored as the whole result.

    https://github.com/fla-org/flash-linear-attention/pull/941
    """
    a, b = _ramp(device, 3, 16), _ramp(device, 3, 16) - 2
    out = torch.zeros(3, device=device)
    block = 16 if fixed else 8
    _row_dot_kernel[(16 // block, 3)](a, b, out, 16, BLOCK=block)
    return out, (a * b).sum(1)


@triton.jit
def _unpool_kernel(upstream, winners, grad, BLOCK: tl.constexpr, FIXED: tl.constexpr):
    window = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    targets = grad + tl.load(winners + window)
    values = tl.load(upstream + window)
    if FIXED:
        tl.atomic_add(targets, values)
    else:
        tl.store(targets, values)  # BUG


def overlapping_pooling_windows(device, fixed):
    """Two pooling windows share their maximum, and both store its gradient instead of adding.

    https://github.com/flagos-ai/FlagGems/pull/3906
    """
    upstream = _ramp(device, 4)
    # Adaptive pooling of 7 elements to 4 puts element 3 in the second and the third window.
    winners = torch.tensor([0, 3, 3, 6], device=device)
    grad = torch.zeros(7, device=device)
    _unpool_kernel[(2,)](upstream, winners, grad, BLOCK=2, FIXED=fixed)
    return grad, torch.zeros_like(grad).index_add(0, winners, upstream)


@triton.jit
def _nll_gradient_kernel(labels, grad, classes, ignored, BLOCK: tl.constexpr, FIXED: tl.constexpr):
    row = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    label = tl.load(labels + row)
    cells = grad + row * classes + label
    if FIXED:
        tl.store(cells, -1.0, mask=label != ignored)
    else:
        tl.store(cells, tl.where(label != ignored, -1.0, 0.0))  # BUG


def ignored_label_lands_in_next_row(device, fixed):
    """An ignored row stores a zero at its sentinel label, which is a cell of the next row.

    https://github.com/flagos-ai/FlagGems/pull/5026
    """
    labels = torch.tensor([1, 3, 0, 2], device=device)
    grad = torch.zeros(4, 3, device=device)
    _nll_gradient_kernel[(2,)](labels, grad, 3, 3, BLOCK=2, FIXED=fixed)
    return grad, torch.where(labels[:, None] == torch.arange(3, device=device), -1.0, 0.0)


@triton.jit
def _outer_kernel(u, v, out, height, width, TILE: tl.constexpr, FIXED: tl.constexpr):
    row = tl.program_id(0) * TILE + tl.arange(0, TILE)[:, None]
    col = tl.program_id(1) * TILE + tl.arange(0, TILE)[None, :]
    left = tl.load(u + row, mask=row < height, other=0.0)
    right = tl.load(v + col, mask=col < width, other=0.0)
    if FIXED:
        tl.store(out + row * width + col, left * right, mask=(row < height) & (col < width))
    else:
        tl.store(out + row * width + col, left * right)  # BUG


def edge_tile_wraps_into_next_row(device, fixed):
    """The rightmost tile is stored without a mask, over cells that belong to the leftmost.

    https://github.com/Dao-AILab/flash-attention/issues/2789
    """
    u, v = _ramp(device, 4), _ramp(device, 6)
    # The spare row keeps the last row's excess in bounds, so that only the race is left.
    out = torch.zeros(5, 6, device=device)
    _outer_kernel[(1, 2)](u, v, out, 4, 6, TILE=4, FIXED=fixed)
    return out[:4], torch.outer(u, v)


@triton.jit
def _cache_rows_kernel(rows, slots, cache, scales, WIDTH: tl.constexpr):
    token = tl.program_id(0)
    lane = tl.arange(0, WIDTH)
    slot = tl.load(slots + token)
    values = tl.load(rows + token * WIDTH + lane)
    peak = tl.max(tl.abs(values))
    tl.store(cache + slot * WIDTH + lane, values / peak)  # BUG
    tl.store(scales + slot, peak)  # BUG


def duplicate_cache_slots(device, fixed):
    """Slots are drawn with replacement, so two tokens write one cache row and its scale.

    https://github.com/thunlp/TritonBench/pull/11
    """
    rows = _ramp(device, 4, 8)
    slots = torch.tensor([2, 0, 3, 1] if fixed else [2, 0, 3, 2], device=device)
    cache, scales = torch.zeros_like(rows), torch.zeros(4, device=device)
    _cache_rows_kernel[(4,)](rows, slots, cache, scales, WIDTH=8)
    return (cache * scales[:, None])[slots], rows


@triton.jit
def _advance_state_kernel(tokens, bounds, slots, pool, WIDTH: tl.constexpr):
    request = tl.program_id(0)
    lane = tl.arange(0, WIDTH)
    cells = pool + tl.load(slots + request) * WIDTH + lane
    state = tl.load(cells)  # BUG
    for token in range(tl.load(bounds + request), tl.load(bounds + request + 1)):
        state += tl.load(tokens + token * WIDTH + lane)
    tl.store(cells, state)  # BUG


def padding_shares_live_slot(device, fixed):
    """An empty padding request is sent to a slot in use, whose old state it may write back.

    https://github.com/sgl-project/sglang/issues/36880
    """
    tokens, pool = _ramp(device, 3, 4), _ramp(device, 3, 4)
    bounds = torch.tensor([0, 1, 3, 3], dtype=torch.int32, device=device)
    slots = torch.tensor([1, 2, -1], device=device)
    expected = pool + torch.stack([torch.zeros_like(tokens[0]), tokens[0], tokens[1:].sum(0)])
    reserved = 0 if fixed else len(pool) - 1
    _advance_state_kernel[(3,)](tokens, bounds, slots.where(slots >= 0, reserved), pool, WIDTH=4)
    return pool, expected


@triton.jit
def _stream_k_kernel(x, partial, ready, out, WIDTH: tl.constexpr, FIXED: tl.constexpr):
    part = tl.program_id(0)
    lane = tl.arange(0, WIDTH)
    if not FIXED:
        tl.store(ready + part, 0)  # BUG
    share = tl.load(x + part * WIDTH + lane)
    # The later program waits, so that running the programs in order terminates.
    if part == 0:
        tl.store(partial + lane, share)  # BUG
        tl.debug_barrier()
        tl.atomic_xchg(ready, 1)
    else:
        while tl.atomic_cas(ready, 1, 1) != 1:  # BUG
            pass
        tl.store(out + lane, share + tl.load(partial + lane))  # BUG


def ready_flag_cleared_inside_launch(device, fixed):
    """Each program clears its own flag, so a waiter can see the one left by an earlier launch.

    https://github.com/ROCm/tritonBLAS/issues/61
    """
    x = _ramp(device, 2, 8)
    partial, out = torch.zeros(8, device=device), torch.zeros(8, device=device)
    ready = torch.ones(2, dtype=torch.int32, device=device)
    if fixed:
        ready.zero_()
    _stream_k_kernel[(2,)](x, partial, ready, out, WIDTH=8, FIXED=fixed)
    return out, x.sum(0)
