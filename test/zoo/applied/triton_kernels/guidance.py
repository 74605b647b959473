"""Classifier-free guidance, rescaled towards the deviation of the conditional prediction."""

import torch
import triton
import triton.language as tl

from zoo.library.common import (
    Draw,
    bounded,
    domain,
    family,
    require,
    require_floats,
    widen,
    witness,
)

BLOCK, EPS = 128, 1e-6


def check(cond, uncond, scale, rescale):
    require(cond.dim() == 2 and cond.shape == uncond.shape, "expected two of (batch, n)")
    require(cond.shape[1] > 0 and scale.shape == cond.shape[:1], "expected a scale per sample")
    require(cond.dtype == uncond.dtype == scale.dtype, "dtypes differ")
    require(0 <= rescale <= 1, "rescale must lie in [0, 1]")


def in_range(cond, uncond, scale, rescale):
    return bounded(cond, uncond, limit=1e3) and bounded(scale, limit=30) and len(cond) < 2**31


def variance(x):
    return (x - x.mean(1, keepdim=True)).square().mean(1, keepdim=True)


def reference(cond, uncond, scale, rescale):
    check(cond, uncond, scale, rescale)
    guided = widen(uncond) + widen(scale)[:, None] * (widen(cond) - widen(uncond))
    ratio = ((variance(widen(cond)) + EPS) / (variance(guided) + EPS)).sqrt()
    return (guided * (rescale * ratio + (1 - rescale))).to(cond.dtype)


@triton.jit
def predictions(C, U, scale, cols, n, c_col, u_col):
    cond = tl.load(C + cols * c_col, cols < n, 0.0).to(tl.float32)
    uncond = tl.load(U + cols * u_col, cols < n, 0.0).to(tl.float32)
    return cond, uncond + scale * (cond - uncond)


@triton.jit
def guidance_kernel(
    C, U, S, Y, n, c_row, c_col, u_row, u_col, rescale, eps, BUG: tl.constexpr, BLOCK: tl.constexpr
):
    row, lanes = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK).to(tl.int64)
    C += row * c_row
    U += row * u_row
    scale = tl.load(S + row).to(tl.float32)
    c_pivot, g_pivot = predictions(C, U, scale, tl.zeros_like(lanes), n, c_col, u_col)
    c_sum, g_sum = tl.zeros([BLOCK], tl.float32), tl.zeros([BLOCK], tl.float32)
    for start in range(0, n, BLOCK):
        cond, guided = predictions(C, U, scale, start + lanes, n, c_col, u_col)
        c_sum += tl.where(start + lanes < n, cond - c_pivot, 0.0)
        g_sum += tl.where(start + lanes < n, guided - g_pivot, 0.0)
    c_mean, g_mean = tl.sum(c_sum) / n, tl.sum(g_sum) / n
    c_sum, g_sum = tl.zeros([BLOCK], tl.float32), tl.zeros([BLOCK], tl.float32)
    for start in range(0, n, BLOCK):
        cond, guided = predictions(C, U, scale, start + lanes, n, c_col, u_col)
        cond, guided = cond - c_pivot - c_mean, guided - g_pivot - g_mean
        if BUG != "padded_variance":
            cond = tl.where(start + lanes < n, cond, 0.0)
            guided = tl.where(start + lanes < n, guided, 0.0)
        c_sum += cond * cond
        g_sum += guided * guided
    c_total, g_total = tl.sum(c_sum), tl.sum(g_sum)
    if BUG == "narrow_totals":
        c_total = c_total.to(Y.dtype.element_ty).to(tl.float32)
        g_total = g_total.to(Y.dtype.element_ty).to(tl.float32)
    factor = rescale * tl.sqrt((c_total / n + eps) / (g_total / n + eps)) + (1 - rescale)
    for start in range(0, n, BLOCK):
        cond, guided = predictions(C, U, scale, start + lanes, n, c_col, u_col)
        tl.store(Y + row * n + start + lanes, guided * factor, start + lanes < n)


@triton.jit
def combine_kernel(C, U, S, Y, count, n, BLOCK: tl.constexpr):
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    scale = tl.load(S + at // n, at < count, 0.0).to(tl.float32)
    _, guided = predictions(C, U, scale, at, count, 1, 1)
    tl.store(Y + at, guided, at < count)


def make(bug):
    def guidance(cond, uncond, scale, rescale):
        check(cond, uncond, scale, rescale)
        require_floats(cond)
        out = cond.new_empty(cond.shape)
        strides = (*cond.stride(), *(cond if bug == "shared_strides" else uncond).stride())
        if len(cond):
            tensors = (cond, uncond, scale.contiguous(), out)
            guidance_kernel[(len(cond),)](
                *tensors, cond.shape[1], *strides, float(rescale), EPS, bug, BLOCK
            )
        return out

    return guidance


def two_steps(cond, uncond, scale, rescale):
    """Combine the predictions in a kernel, and rescale them in torch."""
    check(cond, uncond, scale, rescale)
    require_floats(cond)
    guided = cond.new_empty(cond.shape, dtype=torch.float32)
    tensors = [t.contiguous() for t in (cond, uncond, scale)]
    if count := cond.numel():
        combine_kernel[(triton.cdiv(count, 1024),)](*tensors, guided, count, cond.shape[1], 1024)
    c_var, g_var = (variance(t - t[:, :1]) for t in (cond.float(), guided))
    ratio = ((c_var + EPS) / (g_var + EPS)).sqrt()
    return (guided * (rescale * ratio + (1 - rescale))).to(cond.dtype)


def inputs(draw, batch, n, rescale=0.7, shift=0):
    cond, uncond = draw.normal(batch, n) + shift, draw.normal(batch, n) + shift
    return cond, uncond, 4 + 4 * draw.uniform(batch), rescale


def samples(device, dtype):
    draw = Draw(device, dtype)
    return [inputs(draw, 2, 256), inputs(draw, 3, 128, 0.5)]


def sweep(draw, size):
    yield inputs(draw, 2, size, shift=2)
    yield inputs(draw, min(size, 9), 7, 1.0)
    yield inputs(draw, 0, size)


def one_negative_prompt(draw):
    cond, uncond, scale, rescale = inputs(draw, 3, 128)
    return cond, uncond[:1].expand_as(cond), scale, rescale


BUGS = {
    "padded_variance": ("masking", witness(reference, lambda d: inputs(d, 2, 100, shift=2))),
    "narrow_totals": (
        "overflow",
        witness(reference, lambda d: inputs(d, 1, 4096), dtype=torch.float16),
    ),
    "shared_strides": ("strides", witness(reference, one_negative_prompt)),
}
CASES = family(
    "guidance",
    make,
    {"two_steps": two_steps},
    BUGS,
    samples,
    torch_ref=reference,
    valid=domain(check, in_range),
    device="cuda",
)
