"""Out-of-bounds accesses from public trackers, each rewritten as a small kernel.

Every public function is a case that returns ``(actual, expected)``. With ``fixed`` false, the
lines marked ``BUG`` reach outside a tensor, which can corrupt or crash an unchecked process.
"""

import torch
import triton
import triton.language as tl


def _ramp(device, *shape):
    """Return distinct positive float32 values of the given shape."""
    count = torch.Size(shape).numel()
    return torch.arange(1, count + 1, dtype=torch.float32, device=device).reshape(shape) / 8


@triton.jit
def _squared_relu_kernel(src, dst, count, BLOCK: tl.constexpr, FIXED: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    if FIXED:
        positive = tl.maximum(tl.load(src + at, mask=at < count, other=0.0), 0.0)
        tl.store(dst + at, positive * positive, mask=at < count)
    else:
        positive = tl.maximum(tl.load(src + at), 0.0)  # BUG
        tl.store(dst + at, positive * positive)  # BUG


def unmasked_last_block(device, fixed):
    """An elementwise kernel has no mask, although its last block is only partly filled.

    https://github.com/fla-org/flash-linear-attention/pull/1103
    """
    x = _ramp(device, 21) - 1
    out = torch.zeros_like(x)
    _squared_relu_kernel[(3,)](x, out, 21, BLOCK=8, FIXED=fixed)
    return out, x.relu().square()


@triton.jit
def _decay_kernel(values, gates, out, steps, width, BLOCK: tl.constexpr, FIXED: tl.constexpr):
    lane = tl.arange(0, BLOCK)
    live = lane < width
    state = tl.zeros((BLOCK,), tl.float32)
    for step in range(steps):
        at = step * width + lane
        value = tl.load(values + at, mask=live, other=0.0)
        if FIXED:  # noqa: SIM108
            gate = tl.load(gates + at, mask=live, other=0.0)
        else:
            gate = tl.load(gates + at)  # BUG
        state = state * tl.exp(gate) + value
    tl.store(out + lane, state, mask=live)


def unmasked_gate_in_padded_head(device, fixed):
    """One load of a recurrence lacks the mask for a width that is not a power of two.

    https://github.com/fla-org/flash-linear-attention/issues/1134
    """
    values, gates = _ramp(device, 3, 6), -_ramp(device, 3, 6)
    out = torch.zeros(6, device=device)
    _decay_kernel[(1,)](values, gates, out, 3, 6, BLOCK=8, FIXED=fixed)
    expected = torch.zeros_like(out)
    for value, gate in zip(values, gates, strict=True):
        expected = expected * gate.exp() + value
    return out, expected


@triton.jit
def _negate_heads_kernel(x, heads, DIM: tl.constexpr, GROUP: tl.constexpr, FIXED: tl.constexpr):
    first = tl.program_id(0) * GROUP
    local = tl.arange(0, GROUP)[:, None]
    tile = x + first * DIM + local * DIM + tl.arange(0, DIM)[None, :]
    live = local < heads
    if FIXED:
        live = first + local < heads
    old = tl.load(tile, mask=live, other=0.0)  # BUG
    tl.store(tile, -old, mask=live)  # BUG


def mask_in_local_coordinates(device, fixed):
    """The mask compares a head's index within its block with the total number of heads.

    https://github.com/NVIDIA/Megatron-LM/issues/7103
    """
    x = _ramp(device, 6, 4)
    expected = -x
    _negate_heads_kernel[(2,)](x, 6, DIM=4, GROUP=4, FIXED=fixed)
    return x, expected


@triton.jit
def _lengths_kernel(ends, lengths, count, BLOCK: tl.constexpr, FIXED: tl.constexpr):
    seq = tl.arange(0, BLOCK)
    live = seq < count
    if FIXED:
        before = tl.load(ends + seq - 1, mask=live & (seq > 0), other=0)
    else:
        before = tl.load(ends + seq - 1, mask=live, other=0)  # BUG
    begin = tl.where(seq > 0, before, 0)
    tl.store(lengths + seq, tl.load(ends + seq, mask=live, other=0) - begin, mask=live)


def cumulative_length_before_first(device, fixed):
    """A select discards the entry before the first cumulative length, but it is still loaded.

    https://github.com/vllm-project/vllm-ascend/issues/16275
    """
    expected = torch.tensor([2, 5, 1], dtype=torch.int32, device=device)
    lengths = torch.zeros_like(expected)
    _lengths_kernel[(1,)](expected.cumsum(0, dtype=torch.int32), lengths, 3, BLOCK=4, FIXED=fixed)
    return lengths, expected


@triton.jit
def _token_probability_kernel(probs, tokens, out, vocab, FIXED: tl.constexpr):
    row = tl.program_id(0)
    token = tl.load(tokens + row)
    if FIXED:
        chance = tl.load(probs + row * vocab + token, mask=token >= 0, other=0.0)
    else:
        chance = tl.load(probs + row * vocab + token)  # BUG
    tl.store(out + row, chance)


def padding_token_as_index(device, fixed):
    """The padding token -1 is used as an offset into a row of probabilities.

    https://github.com/vllm-project/vllm-ascend/pull/8531
    """
    probs = _ramp(device, 3, 5).softmax(1)
    tokens = torch.tensor([-1, 4, 2], device=device)
    out = torch.zeros(3, device=device)
    _token_probability_kernel[(3,)](probs, tokens, out, 5, FIXED=fixed)
    return out, probs.gather(1, tokens.clamp(min=0)[:, None])[:, 0] * (tokens >= 0)


@triton.jit
def _scale_rows_kernel(x, factors, factor_stride, WIDTH: tl.constexpr):
    row = tl.program_id(0)
    factor = tl.load(factors + row * factor_stride)  # BUG
    cells = x + row * WIDTH + tl.arange(0, WIDTH)
    tl.store(cells, tl.load(cells) * factor)


def expanded_gradient_read_as_dense(device, fixed):
    """The host infers a stride of 1 from the size of a gradient that is one expanded element.

    https://github.com/ROCm/TransformerEngine/pull/623
    """
    x = _ramp(device, 4, 8)
    upstream = torch.full((1,), 0.5, device=device).expand(4)
    expected = x * upstream[:, None]
    if fixed:
        upstream = upstream.contiguous()
    _scale_rows_kernel[(4,)](x, upstream, int(upstream.numel() > 1), WIDTH=8)
    return x, expected


@triton.jit
def _channel_gradient_kernel(upstream, weight, grad, stride, size, BLOCK: tl.constexpr):
    channel = tl.program_id(0)
    lane = tl.arange(0, BLOCK)
    at = channel * stride + lane
    scaled = tl.load(upstream + at, mask=lane < size, other=0.0) * tl.load(weight + channel)
    tl.store(grad + at, scaled, mask=lane < size)  # BUG


def output_sized_before_flattening(device, fixed):
    """The output is sized by an image's width, then addressed with the stride of a whole image.

    https://github.com/linkedin/Liger-Kernel/issues/1375
    """
    images, weight = _ramp(device, 3, 2, 4), _ramp(device, 3)
    flat = images.flatten(1)
    size = flat.shape[-1] if fixed else images.shape[-1]
    grad = torch.zeros(3, size, device=device)
    _channel_gradient_kernel[(3,)](flat, weight, grad, flat.stride(0), size, BLOCK=8)
    return grad, flat * weight[:, None]


@triton.jit
def _sum_over_splits_kernel(parts, total, length, BLOCK: tl.constexpr, FIXED: tl.constexpr):
    time = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    part = tl.load(parts + tl.program_id(1) * length + time, mask=time < length, other=0.0)
    if FIXED:
        tl.atomic_add(total + time, part, mask=time < length, sem="relaxed")
    else:
        tl.atomic_add(total + time, part, sem="relaxed")  # BUG


def unmasked_atomic_add(device, fixed):
    """An atomic addition covers the whole last block of a sequence that ends inside it.

    https://github.com/fla-org/flash-linear-attention/commit/a9dac8b17b57e50353ff72959a75907b6803157e
    """
    parts = _ramp(device, 2, 11)
    total = torch.zeros(11, device=device)
    _sum_over_splits_kernel[(2, 2)](parts, total, 11, BLOCK=8, FIXED=fixed)
    return total, parts.sum(0)


@triton.jit
def _modulate_kernel(x, table, out, length, shift, rows, BLOCK: tl.constexpr, FIXED: tl.constexpr):
    time = tl.arange(0, BLOCK)
    position = time + shift
    in_sequence = time < length
    known = in_sequence
    if FIXED:
        known = in_sequence & (position >= 0) & (position < rows)
    cosine = tl.load(table + position, mask=known, other=1.0)  # BUG
    tl.store(out + time, tl.load(x + time, mask=in_sequence, other=0.0) * cosine, mask=in_sequence)


def shifted_position_outside_table(device, fixed):
    """A rotary table is read at shifted positions under a mask made for the unshifted ones.

    https://github.com/fla-org/flash-linear-attention/pull/423
    """
    x, table = _ramp(device, 6), _ramp(device, 8).cos()
    out = torch.zeros_like(x)
    _modulate_kernel[(1,)](x, table, out, 6, 4, 8, BLOCK=8, FIXED=fixed)
    return out, torch.cat([x[:4] * table[4:], x[4:]])


@triton.jit
def _group_sums_kernel(
    x, sums, rows, GROUPS: tl.constexpr, DIM: tl.constexpr, SPAN: tl.constexpr, FIXED: tl.constexpr
):
    span, group = tl.program_id(0), tl.program_id(1)
    limit = rows
    if FIXED:
        limit = rows // GROUPS
    token = span * SPAN + tl.arange(0, SPAN)[:, None]
    lane = tl.arange(0, DIM)
    at = (token * GROUPS + group) * DIM + lane[None, :]
    tile = tl.load(x + at, mask=token < limit, other=0.0)  # BUG
    tl.store(sums + (span * GROUPS + group) * DIM + lane, tl.sum(tile, 0))


def boundary_counts_all_groups(device, fixed):
    """The boundary check of one group's rows uses the number of rows of all groups together.

    https://github.com/fla-org/flash-linear-attention/commit/bd32e7b54b1ec75b4d155be3ba91df9dc65d8155
    """
    x = _ramp(device, 5, 2, 4)
    sums = torch.zeros(2, 2, 4, device=device)
    _group_sums_kernel[(2, 2)](x, sums, 10, GROUPS=2, DIM=4, SPAN=4, FIXED=fixed)
    return sums.sum(0), x.sum(0)


@triton.jit
def _pack_rows_kernel(src, dst, stride, WIDTH: tl.constexpr, FIXED: tl.constexpr):
    row = tl.program_id(0)
    if FIXED:
        row = row.to(tl.int64)
    lane = tl.arange(0, WIDTH)
    values = tl.load(src + row * stride + lane)  # BUG
    tl.store(dst + row * WIDTH + lane, values)


def row_offset_overflows_int32(device, fixed):
    """A row index times a large stride wraps around in 32 bits.

    https://github.com/ByteDance-Seed/Triton-distributed/issues/201
    """
    expected = torch.arange(24, dtype=torch.int8, device=device).reshape(3, 8)
    # This reserves 2 GiB of addresses, and touches three pages.
    src = torch.empty_strided((3, 8), (2**30, 1), dtype=torch.int8, device=device)
    src.copy_(expected)
    dst = torch.zeros_like(expected)
    _pack_rows_kernel[(3,)](src, dst, src.stride(0), WIDTH=8, FIXED=fixed)
    return dst, expected


@triton.jit
def _slice_gradient_kernel(upstream, grad, count, start, step, BLOCK: tl.constexpr):
    lane = tl.arange(0, BLOCK)
    values = tl.load(upstream + lane, mask=lane < count, other=0.0)
    tl.store(grad + start + lane * step, values, mask=lane < count)  # BUG


def negative_slice_start(device, fixed):
    """A slice's start counts from the end, and reaches the kernel without being normalized.

    https://github.com/flagos-ai/FlagGems/pull/2187
    """
    upstream = _ramp(device, 3)
    grad, expected = torch.zeros(10, device=device), torch.zeros(10, device=device)
    expected[-5::2] = upstream
    start = 10 - 5 if fixed else -5
    _slice_gradient_kernel[(1,)](upstream, grad, 3, start, 2, BLOCK=4)
    return grad, expected


@triton.jit
def _causal_prefix_kernel(x, out, length, ROWS: tl.constexpr, STEP: tl.constexpr):
    block = tl.program_id(0)
    visible = (block + 1) * ROWS
    lane = tl.arange(0, STEP)
    cursor = out + block * length + lane
    for start in range(0, visible, STEP):
        values = tl.load(x + start + lane, mask=start + lane < visible, other=0.0)
        tl.store(cursor, values, mask=start + lane < length)
        cursor += STEP
    for start in range(visible, length, STEP):
        tl.store(cursor, 0.0, mask=start + lane < length)  # BUG
        cursor += STEP


def pointer_overshoots_between_loops(device, fixed):
    """A second loop resumes a pointer that the first loop's larger step took past its bound.

    https://github.com/state-spaces/mamba/pull/537
    """
    x = _ramp(device, 8)
    out = torch.ones(2, 8, device=device)
    _causal_prefix_kernel[(2,)](x, out, 8, ROWS=4, STEP=4 if fixed else 16)
    return out, torch.stack([torch.cat([x[:4], torch.zeros_like(x[4:])]), x])


@triton.jit
def _dequantize_kernel(x, scales, out, row_stride, group_stride, GROUP: tl.constexpr):
    row, group = tl.program_id(0), tl.program_id(1)
    scale = tl.load(scales + row * row_stride + group * group_stride)  # BUG
    at = (row * tl.num_programs(1) + group) * GROUP + tl.arange(0, GROUP)
    tl.store(out + at, tl.load(x + at) * scale)


def strides_transposed_twice(device, fixed):
    """The host derives transposed strides for scales whose own strides are already transposed.

    https://github.com/ROCm/aiter/pull/4406
    """
    x, scales = _ramp(device, 3, 2, 4), _ramp(device, 2, 3).t()
    out = torch.zeros_like(x)
    strides = scales.stride() if fixed else (scales.stride(1), scales.numel() // scales.stride(0))
    _dequantize_kernel[(3, 2)](x, scales, out, *strides, GROUP=4)
    return out, x * scales[:, :, None]
