"""Symmetric int8 quantization, with one float32 scale for each group of a row."""

import torch
import triton
import triton.language as tl

from ..common import FLOATS, Family, agree, normal


def reference(x, group_size):
    groups = x.float().unflatten(1, (x.shape[1] // group_size, group_size))
    scale = groups.abs().amax(-1).clamp(min=1e-10) / 127
    q = (groups / scale[..., None]).round().clamp(-127, 127)
    return q.flatten(1).to(torch.int8), scale


def valid(x, group_size):
    return (
        x.ndim == 2
        and x.dtype in FLOATS
        and 1 <= group_size <= 1024
        and x.shape[1] % group_size == 0
        and bool(x.isfinite().all())
    )


def allocate(x, group_size):
    scale = x.new_empty(len(x), x.shape[1] // group_size, dtype=torch.float32)
    return x.new_empty(x.shape, dtype=torch.int8), scale


@triton.jit
def group_kernel(
    X, Q, SCALE, per_row, size, row_stride, col_stride, BLOCK: tl.constexpr, BUG: tl.constexpr
):
    pid = tl.program_id(0).to(tl.int64)
    lanes = tl.arange(0, BLOCK)
    cols = pid % per_row * size + lanes
    mask = lanes < size
    if BUG == "mask_by_row":
        mask = cols < per_row * size
    x = tl.load(X + pid // per_row * row_stride + cols * col_stride, mask, 0.0).to(tl.float32)
    top = tl.max(tl.abs(x))
    if BUG != "zero_group":
        top = tl.maximum(top, 1e-10)
    scale = tl.div_rn(top, 127.0)
    y = tl.div_rn(x, scale)
    low = tl.floor(y)
    odd = low - 2 * tl.floor(low * 0.5) == 1
    q = tl.where((y > low + 0.5) | ((y == low + 0.5) & odd), low + 1, low)
    tl.store(Q + pid * size + lanes, tl.minimum(tl.maximum(q, -127.0), 127.0), lanes < size)
    tl.store(SCALE + pid, scale)


def make(bug):
    def quantize(x, group_size):
        q, scale = allocate(x, group_size)
        if x.numel():
            strides = x.stride()
            if bug == "dense_rows":
                x = x if x.stride(1) == 1 else x.contiguous()
                strides = x.shape[1], 1
            block = triton.next_power_of_2(group_size)
            group_kernel[(scale.numel(),)](
                x, q, scale, scale.shape[1], group_size, *strides, block, bug
            )
        return q, scale

    return quantize


@triton.jit
def tile_kernel(X, Q, SCALE, count, size, GROUPS: tl.constexpr, BLOCK: tl.constexpr):
    groups = tl.program_id(0).to(tl.int64) * GROUPS + tl.arange(0, GROUPS)
    lanes = tl.arange(0, BLOCK)[None, :]
    at = groups[:, None] * size + lanes
    mask = (groups[:, None] < count) & (lanes < size)
    x = tl.load(X + at, mask, 0.0).to(tl.float32)
    scale = tl.div_rn(tl.maximum(tl.max(tl.abs(x), 1), 1e-10), 127.0)
    # Adding 1.5 * 2**23 rounds to the nearest integer, with ties to even.
    q = (tl.div_rn(x, scale[:, None]) + 12582912.0) - 12582912.0
    tl.store(Q + at, q.to(tl.int8), mask)
    tl.store(SCALE + groups, scale, groups < count)


def tiled_quantize(x, group_size):
    q, scale = allocate(x, group_size)
    if count := scale.numel():
        block = triton.next_power_of_2(group_size)
        tile_kernel[(triton.cdiv(count, 8),)](x.contiguous(), q, scale, count, group_size, 8, block)
    return q, scale


def samples(device, dtype):
    draw = normal(device, dtype)
    return [(draw(5, 64), 32), (draw(3, 48), 16)]


family = Family(
    "group_quant", make, samples, torch_ref=reference, device="cuda", valid=valid, derivatives=0
)
family.right("per_group", "one program per group, any strides", make(""))
family.right("tiled", "several groups per program", tiled_quantize)


@family.bug
def mask_by_row(op):
    """The load is masked by the row, so the maximum takes in part of the next group."""
    agree(op, reference, torch.arange(48.0, device="cuda").view(1, 48), 24)


@family.bug
def zero_group(op):
    """A group of zeros is divided by a scale of zero."""
    agree(op, reference, torch.zeros(1, 16, device="cuda"), 16, tol=0)


@family.bug
def dense_rows(op):
    """Only the last stride is checked, and rows are taken to be adjacent."""
    agree(op, reference, normal("cuda")(3, 48)[:, :32], 16)
