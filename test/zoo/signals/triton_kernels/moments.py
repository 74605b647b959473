"""The variance and the mean of each row."""

import triton
import triton.language as tl

from ...library.common import Draw, bounded, domain, family, require, require_floats, widen, witness


def check(x, correction=1):
    require(x.dim() == 2 and 0 <= correction < x.shape[1], "expected more columns than correction")


def reference(x, correction=1):
    check(x, correction)
    wide = widen(x)
    mean = wide.mean(1)
    variance = (wide - mean[:, None]).square().sum(1) / (x.shape[1] - correction)
    return variance.to(x.dtype), mean.to(x.dtype)


@triton.jit
def online_kernel(X, V, M, n, divisor, x_row, x_col, BUG: tl.constexpr, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    pivot = tl.load(X + row * x_row).to(tl.float32)
    seen, mean, spread = (
        tl.zeros((), tl.float32),
        tl.zeros((), tl.float32),
        tl.zeros((), tl.float32),
    )
    total = tl.zeros((), tl.float32)
    for start in range(0, n, BLOCK):
        cols = start + tl.arange(0, BLOCK).to(tl.int64)
        x = tl.load(X + row * x_row + cols * x_col, cols < n, 0.0).to(tl.float32)
        total += tl.sum(x)
        shifted = tl.where(cols < n, x - pivot, 0.0)
        count = tl.sum((cols < n).to(tl.float32))
        centre = tl.sum(shifted) / count
        gaps = tl.where(cols < n, shifted - centre, 0.0)
        if BUG == "raw_moments":
            spread += tl.sum(x * x)
        else:
            spread += tl.sum(gaps * gaps)
            if BUG != "merge_term":
                spread += (centre - mean) * (centre - mean) * (seen * count / (seen + count))
        seen += count
        mean += (centre - mean) * (count / seen)
    if BUG == "raw_moments":
        spread = tl.maximum(spread - total * (total / n), 0.0)
    tl.store(V + row, spread / divisor)
    tl.store(M + row, total / n)


@triton.jit
def two_pass_kernel(X, V, M, n, divisor, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    sums = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, n, BLOCK):
        cols = start + tl.arange(0, BLOCK)
        sums += tl.load(X + row * n + cols, cols < n, 0.0).to(tl.float32)
    mean = tl.sum(sums) / n
    drift, squares = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.float32)
    for start in range(0, n, BLOCK):
        cols = start + tl.arange(0, BLOCK)
        x = tl.load(X + row * n + cols, cols < n, 0.0).to(tl.float32)
        gaps = tl.where(cols < n, x - mean, 0.0)
        drift += gaps
        squares += gaps * gaps
    rest = tl.sum(drift)
    tl.store(V + row, tl.maximum(tl.sum(squares) - rest * (rest / n), 0.0) / divisor)
    tl.store(M + row, mean)


def make(bug):
    def moments(x, correction=1):
        check(x, correction)
        require_floats(x)
        m, n = x.shape
        variance, mean = x.new_empty(m), x.new_empty(m)
        divisor = float(n - (bool(correction) if bug == "boolean_correction" else correction))
        strides = (n, 1) if bug == "row_stride" and x.stride(1) == 1 else x.stride()
        if m:
            block = min(triton.next_power_of_2(n), 1024)
            online_kernel[(m,)](x, variance, mean, n, divisor, *strides, bug, block)
        return variance, mean

    return moments


def two_pass(x, correction=1):
    """Find the mean first, then the squares around it."""
    check(x, correction)
    require_floats(x)
    m, n = x.shape
    variance, mean = x.new_empty(m), x.new_empty(m)
    if m:
        two_pass_kernel[(m,)](x.contiguous(), variance, mean, n, float(n - correction), 512)
    return variance, mean


def samples(device, dtype):
    draw = Draw(device, dtype)
    return [(draw.normal(4, 50), 1), (draw.normal(3, 128), 0)]


def sweep(draw, size):
    yield draw.normal(2, size), 0
    yield draw.normal(min(size, 5), 7) + 30, 2
    yield draw.normal(1, size * 20), 1
    yield draw.normal(0, size), 0


BUGS = {
    "raw_moments": ("numerics", witness(reference, lambda d: (d.normal(3, 50) + 1000, 1))),
    "merge_term": (
        "accumulation",
        witness(reference, lambda d: (d.normal(2, 1500).sort().values, 1)),
    ),
    "boolean_correction": ("option", witness(reference, lambda d: (d.normal(3, 10), 2))),
    "row_stride": ("strides", witness(reference, lambda d: (d.normal(3, 40)[:, :20], 1))),
}
CASES = family(
    "moments",
    make,
    {"two_pass": two_pass},
    BUGS,
    samples,
    torch_ref=reference,
    valid=domain(check, lambda x, *_, **__: bounded(x)),
    derivatives=0,
    device="cuda",
)
