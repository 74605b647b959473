"""Depthwise causal convolution over (batch, channels, time), as in Mamba."""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch.autograd.function import once_differentiable

from ..common import Draw, assert_agrees, family, require, require_floats, widen

BLOCK = 128


def reference(x, weight, bias):
    width, length = weight.shape[1], x.shape[2]
    padded, taps = F.pad(widen(x), (width - 1, 0)), widen(weight)
    out = sum(padded[..., k : k + length] * taps[:, k, None] for k in range(width))
    return (out + widen(bias)[:, None]).to(x.dtype)


@triton.jit
def _forward(X, W, B, Y, channels, length, width, tiles, BLOCK: tl.constexpr, BUG: tl.constexpr):
    pid = tl.program_id(0).to(tl.int64)
    row = pid // tiles
    channel = row % channels
    t = pid % tiles * BLOCK + tl.arange(0, BLOCK)
    acc = tl.zeros((BLOCK,), tl.float32)
    taps = width
    if BUG == "four_taps":
        taps = tl.minimum(width, 4)
    for lag in range(taps):
        x = tl.load(X + row * length + t - lag, mask=(t >= lag) & (t < length), other=0.0)
        acc += x.to(tl.float32) * tl.load(W + channel * width + width - 1 - lag).to(tl.float32)
    tl.store(Y + row * length + t, acc + tl.load(B + channel).to(tl.float32), t < length)


@triton.jit
def _backward(
    X, W, G, DX, DW, channels, length, width, tiles, BLOCK: tl.constexpr, BUG: tl.constexpr
):
    pid = tl.program_id(0).to(tl.int64)
    row = pid // tiles
    start = pid % tiles * BLOCK
    t = start + tl.arange(0, BLOCK)
    end = length
    if BUG == "no_halo":
        end = tl.minimum(length, start + BLOCK)
    g = tl.load(G + row * length + t, mask=t < length, other=0.0).to(tl.float32)
    dx = tl.zeros((BLOCK,), tl.float32)
    for lag in range(width):
        tap = width - 1 - lag
        w = tl.load(W + row % channels * width + tap).to(tl.float32)
        later = tl.load(G + row * length + t + lag, mask=t + lag < end, other=0.0)
        dx += tl.where(t + lag < end, later.to(tl.float32) * w, 0.0)
        x = tl.load(X + row * length + t - lag, mask=(t >= lag) & (t < length), other=0.0)
        tl.store(DW + pid * width + tap, tl.sum(g * x.to(tl.float32), 0))
    tl.store(DX + row * length + t, dx, t < length)


class CausalConv(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, bias, bug):
        batch, channels, length = x.shape
        tiles = triton.cdiv(length, BLOCK)
        ctx.grid = (batch * channels * tiles,)
        ctx.settings = (channels, length, weight.shape[1], tiles, BLOCK, bug)
        ctx.save_for_backward(x, weight, bias)
        y = x.new_empty(x.shape)
        _forward[ctx.grid](x.contiguous(), weight.contiguous(), bias.contiguous(), y, *ctx.settings)
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        x, weight, bias = ctx.saved_tensors
        channels, _, width, tiles, _, bug = ctx.settings
        if bug != "saves_strided_input":
            x = x.contiguous()
        dx = x.new_empty(x.shape)
        dw = x.new_empty((x.shape[0], channels, tiles, width), dtype=torch.float32)
        _backward[ctx.grid](x, weight.contiguous(), grad.contiguous(), dx, dw, *ctx.settings)
        return dx, dw.sum((0, 2)).to(weight.dtype), grad.float().sum((0, 2)).to(bias.dtype), None


@triton.jit
def _flat_filter(X, W, Y, total, channels, length, width, BACK: tl.constexpr, BLOCK: tl.constexpr):
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    live = index < total
    t = index % length
    acc = tl.zeros((BLOCK,), tl.float32)
    for tap in range(width):
        w = tl.load(W + index // length % channels * width + tap, mask=live, other=0.0)
        if BACK:
            lag = width - 1 - tap
            inside = live & (t + lag < length)
            acc += tl.where(inside, w * tl.load(X + index + lag, mask=inside, other=0.0), 0.0)
        else:
            lag = width - 1 - tap
            acc += w * tl.load(X + index - lag, mask=live & (t >= lag), other=0.0)
    tl.store(Y + index, acc, live)


def _filter(x, weight, back):
    y = x.new_empty(x.shape)
    _flat_filter[(triton.cdiv(x.numel(), 1024),)](
        x.contiguous(), weight.contiguous(), y, x.numel(), *x.shape[1:], weight.shape[1], back, 1024
    )
    return y


class FlatFilter(torch.autograd.Function):
    """The convolution in float32 without its bias. Backward runs the filter the other way."""

    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return _filter(x, weight, False)

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        width, length = weight.shape[1], x.shape[2]
        padded = F.pad(x, (width - 1, 0))
        dw = [(padded[..., k : k + length] * grad).sum((0, 2)) for k in range(width)]
        return _filter(grad, weight, True), torch.stack(dw, 1)


def _check(x, weight, bias):
    require_floats(x, weight, bias)
    require((x.dim(), weight.dim(), bias.dim()) == (3, 2, 1), "wrong number of dimensions")
    require(x.shape[1] == weight.shape[0] == bias.shape[0], "channel counts differ")
    require(weight.shape[1] > 0, "the filter is empty")


def make(bug):
    def causal_conv(x, weight, bias):
        _check(x, weight, bias)
        return CausalConv.apply(x, weight, bias, bug)

    return causal_conv


def flat(x, weight, bias):
    _check(x, weight, bias)
    return (FlatFilter.apply(x.float(), weight.float()) + bias.float()[:, None]).to(x.dtype)


def samples(device, dtype):
    draw = Draw(device, dtype)
    return [
        (draw.normal(2, 5, 33), draw.normal(5, 4), draw.normal(5)),
        (draw.normal(3, 4, 64), draw.normal(4, 2), draw.normal(4)),
    ]


def _wide_filter(op):
    draw = Draw("cuda")
    assert_agrees(op, reference, (draw.normal(1, 2, 12), draw.normal(2, 5), draw.normal(2)))


def _two_tiles(op):
    draw = Draw("cuda")
    assert_agrees(op, reference, (draw.normal(1, 2, 140), draw.normal(2, 4), draw.normal(2)), [0])


def _channels_last(op):
    draw = Draw("cuda")
    x = draw.normal(1, 9, 3).transpose(1, 2)
    assert_agrees(op, reference, (x, draw.normal(3, 4), draw.normal(3)), [1])


BUGS = {
    "four_taps": ("forward silently drops taps beyond the fourth", _wide_filter),
    "no_halo": ("the input gradient misses terms from the next tile", _two_tiles),
    "saves_strided_input": ("only forward makes the input contiguous", _channels_last),
}
OTHERS = {"flat": flat}
CASES = family("causal_conv", make, OTHERS, BUGS, samples, torch_ref=reference, device="cuda")
