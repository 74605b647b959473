"""The six algorithms of Triton's tutorials, with the language features that the tutorials use.

Each has one host function that takes tensors. They also run on Triton's own interpreter, which
has no driver: there they skip the occupancy query and the autotuner.
"""

import torch
import triton
import triton.language as tl
from triton.runtime import driver
from triton.tools.tensor_descriptor import TensorDescriptor

LOG2_E = tl.constexpr(1.4426950408889634)


def has_driver():
    try:
        return driver.active is not None
    except RuntimeError:
        return False


@triton.jit
def add_kernel(left, right, out, size, BLOCK: tl.constexpr):
    index = tl.arange(0, BLOCK) + BLOCK * tl.program_id(axis=0)
    inside = index < size
    total = tl.load(left + index, mask=inside) + tl.load(right + index, mask=inside)
    tl.store(out + index, total, mask=inside)


def add(left, right):
    out, size = torch.empty_like(left), left.numel()
    add_kernel[lambda meta: (triton.cdiv(size, meta["BLOCK"]),)](left, right, out, size, BLOCK=1024)
    return out


@triton.jit
def softmax_kernel(x, out, x_stride, height, width, BLOCK: tl.constexpr, STAGES: tl.constexpr):
    column = tl.arange(0, BLOCK)
    inside = column < width
    for row in tl.range(tl.program_id(0), height, tl.num_programs(0), num_stages=STAGES):
        logits = tl.load(x + row * x_stride + column, inside, -float("inf")).to(tl.float32)
        weights = tl.exp(logits - tl.max(logits, axis=0))
        tl.store(out + row * width + column, weights / tl.sum(weights, axis=0), inside)


def softmax(x, max_programs=None):
    """Normalize each row, with no more programs than the device can hold at once."""
    height, width = x.shape
    out = x.new_empty(height, width)
    arguments = (x, out, x.stride(0), height, width)
    block, stages, warps = triton.next_power_of_2(width), 2, 8
    programs = min(height, max_programs or height)
    if not has_driver():
        softmax_kernel[(programs,)](*arguments, block, stages)
        return out
    compiled = softmax_kernel.warmup(
        *arguments, BLOCK=block, STAGES=stages, num_warps=warps, grid=(1,)
    )
    compiled._init_handles()
    limits = driver.active.utils.get_device_properties(x.device.index)
    by_registers = limits["max_num_regs"] // (compiled.n_regs * limits["warpSize"] * warps)
    by_memory = limits["max_shared_mem"] // compiled.metadata.shared
    resident = limits["multiprocessor_count"] * min(by_registers, by_memory)
    compiled[(min(programs, resident), 1, 1)](*arguments, block, stages)
    return out


@triton.jit
def grouped_tile(tiles_down, tiles_across, GROUP: tl.constexpr):
    """Number the tiles column by column within each band of GROUP rows."""
    band_size = GROUP * tiles_across
    top = tl.program_id(0) // band_size * GROUP
    position = tl.program_id(0) % band_size
    band_height = min(GROUP, tiles_down - top)
    return top + position % band_height, position // band_height


@triton.autotune(
    configs=[
        triton.Config({"ROWS": 32, "COLUMNS": 64, "DEPTH": 32, "GROUP": 2}, num_stages=3),
        triton.Config({"ROWS": 64, "COLUMNS": 32, "DEPTH": 16, "GROUP": 4}, num_warps=2),
    ],
    key=["m", "n", "k"],
)
@triton.jit
def matmul_kernel(
    a,
    b,
    out,
    m,
    n,
    k,
    a_row_stride,
    a_column_stride,
    b_row_stride,
    b_column_stride,
    ACTIVATION: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    GROUP: tl.constexpr,
):
    down, across = grouped_tile(tl.cdiv(m, ROWS), tl.cdiv(n, COLUMNS), GROUP)
    tl.assume(down >= 0)
    tl.assume(a_row_stride > 0)
    tl.assume(b_column_stride > 0)
    row = (down * ROWS + tl.arange(0, ROWS))[:, None]
    column = (across * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    inner = tl.arange(0, DEPTH)
    # Rows and columns past the edge wrap around, so only the inner dimension needs a mask.
    a += row % m * a_row_stride + inner[None, :] * a_column_stride
    b += column % n * b_column_stride + inner[:, None] * b_row_stride
    total = tl.zeros((ROWS, COLUMNS), dtype=tl.float32)
    for step in range(tl.cdiv(k, DEPTH)):
        inside = step * DEPTH + inner < k
        left = tl.load(a, mask=inside[None, :], other=0.0)
        right = tl.load(b, mask=inside[:, None], other=0.0)
        total = tl.dot(left, right, total, input_precision="ieee")
        a += DEPTH * a_column_stride
        b += DEPTH * b_row_stride
    if ACTIVATION == "leaky_relu":
        total = tl.where(total < 0, total * 0.01, total)
    tl.store(out + row * n + column, total.to(out.dtype.element_ty), (row < m) & (column < n))


def matmul(a, b, activation=""):
    (m, k), n = a.shape, b.shape[1]
    out = a.new_empty(m, n)

    def grid(meta):
        return (triton.cdiv(m, meta["ROWS"]) * triton.cdiv(n, meta["COLUMNS"]),)

    arguments = (a, b, out, m, n, k, *a.stride(), *b.stride())
    if has_driver():
        matmul_kernel[grid](*arguments, ACTIVATION=activation)
    else:
        matmul_kernel.fn[grid](*arguments, activation, **matmul_kernel.configs[0].kwargs)
    return out


@triton.jit
def dropout_kernel(x, out, size, probability, seed, BLOCK: tl.constexpr):
    index = tl.arange(0, BLOCK) + BLOCK * tl.program_id(axis=0)
    inside = index < size
    scaled = tl.load(x + index, mask=inside).to(tl.float32) / (1 - probability)
    tl.store(out + index, tl.where(tl.rand(seed, index) > probability, scaled, 0.0), mask=inside)


def dropout(x, probability=0.5, seed=0, block=1024):
    out, size = torch.empty_like(x), x.numel()
    dropout_kernel[(triton.cdiv(size, block),)](x, out, size, probability, seed, BLOCK=block)
    return out


@triton.jit
def load_float32(row, column, width):
    return tl.load(row + column, mask=column < width, other=0.0).to(tl.float32)


@triton.jit
def layer_norm_kernel(x, weight, bias, out, means, scales, width, eps, BLOCK: tl.constexpr):
    row = tl.program_id(0)
    x += row * width
    out += row * width
    lane = tl.arange(0, BLOCK)
    sums = tl.zeros([BLOCK], dtype=tl.float32)
    for start in range(0, width, BLOCK):
        sums += load_float32(x, start + lane, width)
    mean = tl.sum(sums, axis=0) / width
    squares = tl.zeros([BLOCK], dtype=tl.float32)
    for start in range(0, width, BLOCK):
        centered = load_float32(x, start + lane, width) - mean
        squares += tl.where(start + lane < width, centered * centered, 0.0)
    scale = 1 / tl.sqrt(eps + tl.sum(squares, axis=0) / width)
    for start in range(0, width, BLOCK):
        column = start + lane
        inside = column < width
        normalized = scale * (load_float32(x, column, width) - mean)
        result = normalized * tl.load(weight + column, inside) + tl.load(bias + column, inside)
        tl.store(out + column, result, inside)
    tl.store(means + row, mean)
    tl.store(scales + row, scale)


@triton.jit
def layer_norm_backward_kernel(
    grad, x, weight, means, scales, x_grad, partials, locks, width, slots, BLOCK: tl.constexpr
):
    """Write one row of x's gradient, and add the row's share of the other two to its slot."""
    row, column = tl.program_id(0), tl.arange(0, BLOCK)
    inside = column < width
    scale = tl.load(scales + row)
    normalized = scale * (load_float32(x + row * width, column, width) - tl.load(means + row))
    bias_share = load_float32(grad + row * width, column, width)
    weight_share = bias_share * normalized
    weighted = bias_share * load_float32(weight, column, width)
    projection = (tl.sum(weighted) + normalized * tl.sum(weighted * normalized)) / width
    tl.store(x_grad + row * width + column, scale * (weighted - projection), inside)

    slot = row % slots
    lock, used = locks + 2 * slot, locks + 2 * slot + 1
    partials += 2 * slot * width + column
    while tl.atomic_cas(lock, 0, 1) != 0:
        pass
    if tl.load(used) != 0:
        weight_share += tl.load(partials, inside)
        bias_share += tl.load(partials + width, inside)
    tl.store(partials, weight_share, inside)
    tl.store(partials + width, bias_share, inside)
    # Every thread must have read the flag and stored its sums before either is changed.
    tl.debug_barrier()
    tl.atomic_xchg(used, 1)
    tl.atomic_xchg(lock, 0)


@triton.jit
def column_sum_kernel(x, out, height, width, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    column = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    sums = tl.zeros((ROWS, COLUMNS), dtype=tl.float32)
    for top in range(0, height, ROWS):
        row = top + tl.arange(0, ROWS)[:, None]
        inside = (row < height) & (column[None, :] < width)
        sums += tl.load(x + row * width + column[None, :], mask=inside, other=0.0)
    tl.store(out + column, tl.sum(sums, axis=0), mask=column < width)


class LayerNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, bias, eps):
        height, width = x.shape
        out = torch.empty_like(x)
        means, scales = (x.new_empty(height, dtype=torch.float32) for _ in range(2))
        layer_norm_kernel[(height,)](
            x, weight, bias, out, means, scales, width, eps, BLOCK=128, num_warps=1, num_ctas=1
        )
        ctx.save_for_backward(x, weight, means, scales)
        return out

    @staticmethod
    def backward(ctx, grad):
        x = ctx.saved_tensors[0]
        height, width = x.shape
        slots = min(height, 5)
        x_grad, sums = torch.empty_like(x), x.new_empty(2, width)
        partials = x.new_empty(slots, 2 * width, dtype=torch.float32)
        locks = x.new_zeros(slots, 2, dtype=torch.int32)
        arguments = (grad.contiguous(), *ctx.saved_tensors, x_grad, partials, locks, width, slots)
        layer_norm_backward_kernel[(height,)](*arguments, BLOCK=triton.next_power_of_2(width))
        column_sum_kernel[(triton.cdiv(2 * width, 128),)](partials, sums, slots, 2 * width, 4, 128)
        return x_grad, sums[0], sums[1], None


def layer_norm(x, weight, bias, eps=1e-5):
    """Normalize each row of a matrix. Autograd runs the backward kernels."""
    return LayerNorm.apply(x.contiguous(), weight, bias, eps)


@triton.jit
def as_descriptor(source, length, BLOCK: tl.constexpr, DIM: tl.constexpr):
    if isinstance(source, tl.tensor_descriptor):
        descriptor = source
    else:
        shape = [tl.num_programs(1), length, DIM]
        descriptor = tl.make_tensor_descriptor(
            source, shape, [length * DIM, DIM, 1], [1, BLOCK, DIM]
        )
    return descriptor


@triton.jit
def load_tile(descriptor, start):
    tile = descriptor.load([tl.program_id(1), start, 0])
    return tile.reshape([tile.shape[1], tile.shape[2]])


@triton.jit
def attend(state, query, keys, values, first, last, limit, factor, MASKED: tl.constexpr):
    """Fold the keys from first to last into an online softmax. A query sees those below limit."""
    total, mass, peak = state
    BLOCK: tl.constexpr = query.shape[0]
    for start in tl.range(first, last, BLOCK, warp_specialize=False):
        start = tl.multiple_of(start, BLOCK)
        scores = factor * tl.dot(query, load_tile(keys, start).T, input_precision="ieee")
        if MASKED:
            scores += tl.where(start + tl.arange(0, BLOCK)[None, :] < limit, 0, -1.0e9)
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        decay = tl.math.exp2(peak - new_peak)
        weights = tl.math.exp2(scores - new_peak[:, None])
        mass = decay * mass + tl.sum(weights, 1)
        value = load_tile(values, start)
        total = tl.dot(weights.to(value.dtype), value, decay[:, None] * total, "ieee")
        peak = new_peak
    return total, mass, peak


@triton.jit
def attention_kernel(
    q, k, v, out, lse, length, scale, CAUSAL: tl.constexpr, BLOCK: tl.constexpr, DIM: tl.constexpr
):
    tl.static_assert(DIM % 16 == 0)
    top, head = tl.program_id(0) * BLOCK, tl.program_id(1)
    row = top + tl.arange(0, BLOCK)
    query = load_tile(as_descriptor(q, length, BLOCK, DIM), top)
    keys, values = as_descriptor(k, length, BLOCK, DIM), as_descriptor(v, length, BLOCK, DIM)
    if CAUSAL:
        edge, end, limit = top, top + BLOCK, row[:, None] + 1
    else:
        edge, end, limit = length // BLOCK * BLOCK, length, length
    zeros = tl.zeros([BLOCK], dtype=tl.float32)
    state = tl.zeros([BLOCK, DIM], dtype=tl.float32), zeros, zeros - float("inf")
    state = attend(state, query, keys, values, 0, edge, limit, scale * LOG2_E, False)
    total, mass, peak = attend(state, query, keys, values, edge, end, limit, scale * LOG2_E, True)
    tl.store(lse + head * length + row, peak + tl.math.log2(mass), row < length)
    result = (total / mass[:, None]).to(query.dtype)
    as_descriptor(out, length, BLOCK, DIM).store([head, top, 0], result[None, :, :])


@triton.jit
def tile_offsets(row, length, DIM: tl.constexpr):
    position = tl.program_id(1).to(tl.int64) * length + row
    return position[:, None] * DIM + tl.arange(0, DIM)[None, :]


@triton.jit
def load_rows(x, row, length, DIM: tl.constexpr):
    return tl.load(x + tile_offsets(row, length, DIM), row[:, None] < length, 0.0)


@triton.jit
def attention_delta_kernel(out, grad, delta, length, BLOCK: tl.constexpr, DIM: tl.constexpr):
    row = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    products = load_rows(out, row, length, DIM).to(tl.float32) * load_rows(grad, row, length, DIM)
    tl.store(delta + tl.program_id(1) * length + row, tl.sum(products, axis=1), row < length)


@triton.jit
def score_gradients(inputs, row, column, length, scale, CAUSAL: tl.constexpr, DIM: tl.constexpr):
    """Recompute a tile of the attention weights, and the gradient of its scores."""
    q, k, v, grad, lse, delta = inputs
    query, upstream = load_rows(q, row, length, DIM), load_rows(grad, row, length, DIM)
    key, value = load_rows(k, column, length, DIM), load_rows(v, column, length, DIM)
    position, inside = tl.program_id(1) * length + row[:, None], row[:, None] < length
    scores = scale * LOG2_E * tl.dot(query, tl.trans(key), input_precision="ieee")
    visible = column[None, :] < length
    if CAUSAL:
        visible = visible & (column[None, :] <= row[:, None])
    weights = tl.where(visible, tl.math.exp2(scores - tl.load(lse + position, inside, 0.0)), 0.0)
    weights_grad = tl.dot(upstream, tl.trans(value), input_precision="ieee")
    scores_grad = weights * (weights_grad - tl.load(delta + position, inside, 0.0))
    return query, key, upstream, weights.to(key.dtype), scores_grad.to(key.dtype)


@triton.jit
def attention_backward_kernel(
    q,
    k,
    v,
    grad,
    lse,
    delta,
    q_grad,
    k_grad,
    v_grad,
    length,
    scale,
    CAUSAL: tl.constexpr,
    BLOCK: tl.constexpr,
    DIM: tl.constexpr,
):
    """Compute the gradients of one block of keys and values, then of one block of queries."""
    inputs = q, k, v, grad, lse, delta
    top, lane = tl.program_id(0) * BLOCK, tl.arange(0, BLOCK)
    own = top + lane
    offsets, inside = tile_offsets(own, length, DIM), own[:, None] < length
    k_total, v_total = tl.zeros([BLOCK, DIM], tl.float32), tl.zeros([BLOCK, DIM], tl.float32)
    for start in range(top if CAUSAL else 0, length, BLOCK):
        tile = score_gradients(inputs, start + lane, own, length, scale, CAUSAL, DIM)
        query, _key, upstream, weights, scores_grad = tile
        k_total += tl.dot(tl.trans(scores_grad), query, input_precision="ieee")
        v_total += tl.dot(tl.trans(weights), upstream, input_precision="ieee")
    tl.store(k_grad + offsets, scale * k_total, inside)
    tl.store(v_grad + offsets, v_total, inside)
    q_total = tl.zeros([BLOCK, DIM], tl.float32)
    for start in range(0, top + 1 if CAUSAL else length, BLOCK):
        tile = score_gradients(inputs, own, start + lane, length, scale, CAUSAL, DIM)
        _query, key, _upstream, _weights, scores_grad = tile
        q_total += tl.dot(scores_grad, key, input_precision="ieee")
    tl.store(q_grad + offsets, scale * q_total, inside)


class Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx, q, k, v, causal, host_descriptors, block):
        heads, length, dim = q.shape
        out, lse = torch.empty_like(q), q.new_empty(heads, length, dtype=torch.float32)
        operands = [q, k, v, out]
        if host_descriptors:
            operands = [TensorDescriptor.from_tensor(x, [1, block, dim]) for x in operands]
        else:
            triton.set_allocator(lambda size, *_: q.new_empty(size, dtype=torch.int8))
        ctx.grid = (triton.cdiv(length, block), heads)
        ctx.causal, ctx.sizes = causal, {"BLOCK": block, "DIM": dim}
        attention_kernel[ctx.grid](*operands, lse, length, dim**-0.5, causal, **ctx.sizes)
        ctx.save_for_backward(q, k, v, out, lse)
        return out

    @staticmethod
    def backward(ctx, grad):
        q, k, v, out, lse = ctx.saved_tensors
        _, length, dim = q.shape
        grad, delta = grad.contiguous(), torch.empty_like(lse)
        grads = [torch.empty_like(x) for x in (q, k, v)]
        attention_delta_kernel[ctx.grid](out, grad, delta, length, **ctx.sizes)
        attention_backward_kernel[ctx.grid](
            q, k, v, grad, lse, delta, *grads, length, dim**-0.5, ctx.causal, **ctx.sizes
        )
        return *grads, None, None, None


def attention(q, k, v, causal=False, host_descriptors=True, block=32):
    """Attend over (heads, length, dim) tensors. Autograd runs the backward kernels."""
    q, k, v = q.contiguous(), k.contiguous(), v.contiguous()
    return Attention.apply(q, k, v, causal, host_descriptors, block)
