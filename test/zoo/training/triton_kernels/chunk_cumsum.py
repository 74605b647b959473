"""Scaled running sums of log-gates over time, which start again in each chunk."""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl

from ...library.common import (
    INF,
    Draw,
    bounded,
    domain,
    family,
    require,
    require_floats,
    widen,
    witness,
)


def check(gates, chunk=16, reverse=False, scale=1.0):
    require(gates.dim() == 3, "expected batch, time and heads")
    require(chunk in (16, 32, 64, 128), "unsupported chunk size")
    require(1e-3 <= scale <= 1e3, "scale is out of range")


def in_range(gates, chunk=16, reverse=False, scale=1.0):
    return bounded(gates[gates != -INF], limit=1e30)


def reference(gates, chunk=16, reverse=False, scale=1.0):
    check(gates, chunk, reverse, scale)
    time = gates.shape[1]
    padded = F.pad(widen(gates), (0, 0, 0, -time % chunk))
    parts = padded.unflatten(1, (padded.shape[1] // chunk, chunk))
    sums = parts.flip(2).cumsum(2).flip(2) if reverse else parts.cumsum(2)
    return sums.flatten(1, 2)[:, :time] * scale


@triton.jit
def scan_kernel(
    gates,
    out,
    scale,
    batch,
    time,
    heads,
    chunks,
    stride_b,
    stride_t,
    stride_h,
    CHUNK: tl.constexpr,
    REVERSE: tl.constexpr,
    BUG: tl.constexpr,
):
    pid = tl.program_id(0).to(tl.int64)
    b = pid // chunks
    step = tl.arange(0, CHUNK)
    if REVERSE and BUG != "total_minus_prefix":
        step = CHUNK - 1 - step
    t = pid % chunks * CHUNK + step
    readable = t < time
    if BUG == "next_sequence":
        readable = b * time + t < batch * time
    for start in range(0, heads, 8):
        h = (start + tl.arange(0, 8)).to(tl.int64)[None, :]
        source = gates + b * stride_b + t[:, None] * stride_t + h * stride_h
        g = tl.load(source, readable[:, None] & (h < heads), other=0.0).to(tl.float32)
        sums = tl.cumsum(g, 0)
        if REVERSE and BUG == "total_minus_prefix":
            sums = tl.sum(g, 0)[None, :] - sums + g
        if not REVERSE or BUG != "reverse_scale":
            sums = sums * scale
        tl.store(out + (b * time + t[:, None]) * heads + h, sums, (t[:, None] < time) & (h < heads))


@triton.jit
def serial_kernel(
    gates,
    out,
    scale,
    time,
    heads,
    chunks,
    CHUNK: tl.constexpr,
    REVERSE: tl.constexpr,
):
    pid = tl.program_id(0).to(tl.int64)
    first = pid % chunks * CHUNK
    count = tl.minimum(time - first, CHUNK)
    for start in range(0, heads, 128):
        h = start + tl.arange(0, 128)
        total = tl.zeros([128], tl.float32)
        for i in range(count):
            t = first + i
            if REVERSE:
                t = first + count - 1 - i
            at = (pid // chunks * time + t) * heads + h
            total += tl.load(gates + at, h < heads, other=0.0).to(tl.float32)
            tl.store(out + at, total * scale, h < heads)


def make(bug):
    def chunk_cumsum(gates, chunk=16, reverse=False, scale=1.0):
        check(gates, chunk, reverse, scale)
        require_floats(gates)
        if bug == "next_sequence":
            gates = gates.contiguous()
        batch, time, heads = gates.shape
        chunks = triton.cdiv(time, chunk)
        out = gates.new_empty(gates.shape, dtype=torch.float32)
        if out.numel():
            scan_kernel[(batch * chunks,)](
                gates,
                out,
                float(scale),
                batch,
                time,
                heads,
                chunks,
                *gates.stride(),
                chunk,
                bool(reverse),
                bug,
            )
        return out

    return chunk_cumsum


def serial(gates, chunk=16, reverse=False, scale=1.0):
    """Walk through each chunk one step at a time."""
    check(gates, chunk, reverse, scale)
    require_floats(gates)
    batch, time, heads = gates.shape
    chunks = triton.cdiv(time, chunk)
    out = gates.new_empty(gates.shape, dtype=torch.float32)
    if out.numel():
        serial_kernel[(batch * chunks,)](
            gates.contiguous(), out, float(scale), time, heads, chunks, chunk, bool(reverse)
        )
    return out


def samples(device, dtype):
    draw = Draw(device, dtype)
    return [(-draw.uniform(2, 40, 3), 16, False, 1.5), (-draw.uniform(3, 32, 4), 16, True, 1.0)]


def closed_gate(draw):
    gates = -draw.uniform(2, 32, 3)
    gates[:, 4] = -1e9
    return gates, 16, True


BUGS = {
    "total_minus_prefix": ("numerics", witness(reference, closed_gate)),
    "next_sequence": ("tail", witness(reference, lambda d: (-d.uniform(2, 20, 3), 16, True))),
    "reverse_scale": ("option", witness(reference, lambda d: (-d.uniform(2, 32, 3), 16, True, 2))),
}
CASES = family(
    "chunk_cumsum",
    make,
    {"serial": serial},
    BUGS,
    samples,
    torch_ref=reference,
    device="cuda",
    valid=domain(check, in_range),
    derivatives=0,
    out_dtype=torch.float32,
)
