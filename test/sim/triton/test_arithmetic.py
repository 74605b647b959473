"""Values are those of a compiled kernel. The oracles are torch, NumPy and Python's integers."""

import math

import pytest
import torch
import triton
import triton.language as tl

from devtest import assert_close

FLOAT8 = [torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz]
EXACT = {"rtol": 0, "atol": 0, "equal_nan": True}


@triton.jit
def elementwise_kernel(out, inputs, function: tl.constexpr, N: tl.constexpr):
    lanes = tl.arange(0, N)
    tl.store(out + lanes, function(*[tl.load(each + lanes) for each in inputs]))


def apply(function, *tensors, dtype=None):
    out = torch.empty_like(tensors[0], dtype=dtype)
    elementwise_kernel[(1,)](out, tensors, function, out.numel())
    return out.cpu()


def awkward_floats(device, size=4096):
    """Random bits, so every exponent, with special values and exact ties of each narrow type."""
    bits = torch.randint(-(2**31), 2**31, (size,), dtype=torch.int32)
    bits[: size // 4] &= -(2**15)
    x = bits.view(torch.float32)
    x[size // 2 :] = torch.randint(-4096, 4096, (size // 2,)) * 2.0 ** torch.randint(
        -22, 5, (size // 2,)
    )
    x[:6] = torch.tensor([0.0, -0.0, math.inf, -math.inf, math.nan, 3.4e38])
    return x.to(device)


@triton.jit
def same(x):
    return x


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, *FLOAT8], ids=str)
def test_a_cast_rounds_to_nearest_even_and_float8_saturates(device, dtype):
    x = awkward_floats(device)
    limit = torch.finfo(dtype).max if dtype in FLOAT8 else math.inf
    expected = x.cpu().clamp(-limit, limit).to(dtype)
    assert_close(apply(same, x, dtype=dtype).float(), expected.float(), **EXACT)
    assert_close(apply(same, expected.to(device), dtype=torch.float32), expected.float(), **EXACT)


def test_float64_and_integers_are_rounded_once(device):
    above_a_tie = torch.tensor([1 + 2**-8 + 2**-40, 1 + 2**-8], dtype=torch.float64, device=device)
    assert apply(same, above_a_tie, dtype=torch.bfloat16).tolist() == [1 + 2**-7, 1]
    integers = torch.tensor([2**30 + 2**22 + 1, -3], dtype=torch.int32, device=device)
    assert apply(same, integers, dtype=torch.bfloat16).tolist() == [2**30 + 2**23, -3]


@triton.jit
def toward_zero(x):
    return x.to(tl.bfloat16, fp_downcast_rounding="rtz")


def test_rounding_toward_zero(device):
    x = awkward_floats(device).nan_to_num()
    expected = (x.cpu().view(torch.int32) & -(2**16)).view(torch.float32)
    assert_close(apply(toward_zero, x), expected, **EXACT)


def test_a_cast_to_an_integer_saturates(device):
    x = torch.tensor([-1.9, 1e20, -math.inf, math.nan], device=device)
    assert apply(same, x, dtype=torch.int32).tolist() == [-1, 2**31 - 1, -(2**31), 0]
    assert apply(same, x, dtype=torch.int64).tolist() == [-1, 2**63 - 1, -(2**63), 0]


@triton.jit
def polynomial(x, y):
    return tl.where(x < y, x * y + 3, tl.abs(x - y) * -0.5)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_narrow_arithmetic_rounds_after_each_operation(device, dtype):
    x, y = torch.randn(2, 512).to(dtype)
    expected = torch.where(x < y, x * y + 3, (x - y).abs() * -0.5)
    assert_close(apply(polynomial, x.to(device), y.to(device)), expected, **EXACT)


@triton.jit
def ignores_nan(x, y):
    return tl.maximum(x, y) + tl.clamp(x, -1.0, 1.0)


def test_maximum_and_clamp_ignore_nan(device):
    x, y = torch.tensor([[math.nan, 3.0], [2.0, math.nan]], device=device)
    assert apply(ignores_nan, x, y).tolist() == [1, 4]


@triton.jit
def integer_mix(x, y):
    return (x * y + (x >> 3)) ^ (x // y) ^ (x % y) ^ tl.umulhi(x, y)


def test_int32_wraps_and_divides_as_in_c(device):
    x, y = torch.randint(-(2**31), 2**31, (2, 256), dtype=torch.int32)
    y[:128] = y[:128] % 99 + 1

    def expected(a, b):
        quotient = abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)
        high = (a % 2**32) * (b % 2**32) >> 32
        return (((a * b + (a >> 3)) ^ quotient ^ (a - quotient * b) ^ high) + 2**31) % 2**32 - 2**31

    assert apply(integer_mix, x.to(device), y.to(device)).tolist() == list(
        map(expected, x.tolist(), y.tolist())
    )


@triton.jit
def dot_kernel(out, a, b, PRECISION: tl.constexpr):
    tile = tl.arange(0, 32)[:, None] * 32 + tl.arange(0, 32)[None, :]
    tl.store(out + tile, tl.dot(tl.load(a + tile), tl.load(b + tile).T, input_precision=PRECISION))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.int8, *FLOAT8[:2]], ids=str)
def test_dot_accumulates_in_32_bits(device, dtype):
    a, b = (torch.randn(2, 32, 32) * 30).to(dtype)
    out = torch.empty(32, 32, dtype=torch.int32 if dtype == torch.int8 else None, device=device)
    dot_kernel[(1,)](out, a.to(device), b.to(device), None)
    assert_close(out.cpu().double(), a.double() @ b.double().T, rtol=1e-6, atol=1e-2)


def test_dot_truncates_to_tf32_on_request(device):
    a, out = torch.eye(32, device=device) * (1 + 2**-11), torch.empty(32, 32, device=device)
    for precision, expected in (("tf32", 1), ("ieee", (1 + 2**-11) ** 2)):
        dot_kernel[(1,)](out, a, a, precision)
        assert out[0, 0].item() == expected


@triton.jit
def block_kernel(out, x, function: tl.constexpr, AXIS: tl.constexpr):
    tile = tl.arange(0, 8)[:, None] * 64 + tl.arange(0, 64)[None, :]
    result = tl.broadcast_to(function(tl.load(x + tile), AXIS), (8, 64))
    tl.store(out + tile, result)


@triton.jit
def larger_with_a_branch(a, b):
    if a > b:
        return a
    return b


@triton.jit
def recurrence(scale1, shift1, scale2, shift2):
    return scale1 * scale2, shift1 * scale2 + shift2


@triton.jit
def total(x, axis: tl.constexpr):
    return tl.sum(x, axis, keep_dims=True)


@triton.jit
def largest(x, axis: tl.constexpr):
    return x.max(axis, keep_dims=True) + x.reduce(axis, larger_with_a_branch, keep_dims=True)


@triton.jit
def position(x, axis: tl.constexpr):
    return tl.argmin(x, axis, keep_dims=True)


@triton.jit
def suffix_sums(x, axis: tl.constexpr):
    return tl.cumsum(x, axis, reverse=True)


@triton.jit
def alternating_sums(x, axis: tl.constexpr):
    return tl.associative_scan((tl.full(x.shape, -1, x.dtype), x), axis, recurrence)[1]


@triton.jit
def in_order(x, axis: tl.constexpr):
    return tl.flip(tl.sort(x), axis)


@triton.jit
def at_least_one(x, axis: tl.constexpr):
    return tl.map_elementwise(larger_with_a_branch, x, tl.full(x.shape, 1, x.dtype))


def alternate(x, axis):
    signs = (-1) ** torch.ones_like(x).cumsum(axis)
    return (x * signs).cumsum(axis) * signs


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int32], ids=str)
@pytest.mark.parametrize("axis", [0, -1])
def test_reductions_and_scans(device, axis, dtype):
    x = torch.randint(-3, 4, (8, 64)).double()  # Every partial sum is exact, and there are ties.
    cases = [
        (total, x.sum(axis, keepdim=True)),
        (largest, 2 * x.amax(axis, keepdim=True)),
        (position, x.argmin(axis, keepdim=True)),
        (suffix_sums, x.flip(axis).cumsum(axis).flip(axis)),
        (alternating_sums, alternate(x, axis)),
        (in_order, x.sort().values.flip(axis)),
        (at_least_one, x.clamp(min=1)),
    ]
    for function, expected in cases:
        out = torch.empty(8, 64, device=device)
        block_kernel[(1,)](out, x.to(device, dtype), function, axis)
        assert_close(out.cpu(), expected.float().expand(8, 64), msg=function.fn.__name__, **EXACT)


def test_a_sum_in_bfloat16_rounds_its_partial_sums(device):
    x = torch.zeros(8, 64, dtype=torch.bfloat16, device=device)
    x[:, 0], x[:, 1], x[:, 2] = 256, 1, 1
    out = torch.empty(8, 64, device=device)
    block_kernel[(1,)](out, x, total, 1)
    assert out[0, 0] == 256


@triton.jit
def scatter_add_kernel(out, indices, values, N: tl.constexpr):
    lanes = tl.program_id(0) * N + tl.arange(0, N)
    tl.atomic_add(out + tl.load(indices + lanes), tl.load(values + lanes), mask=lanes != 5)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.int64])
def test_atomics_with_repeated_addresses(device, dtype):
    indices, values = torch.randint(7, (64,)), torch.randint(-3, 4, (64,)).to(dtype)
    out = torch.zeros(7, dtype=dtype, device=device)
    scatter_add_kernel[(4,)](out, indices.to(device), values.to(device), 16)
    values[5] = 0
    assert_close(out.cpu(), torch.zeros(7, dtype=dtype).index_add(0, indices, values), **EXACT)


@triton.jit
def extremes_kernel(largest, counts, x):
    values = tl.load(x + tl.arange(0, 16))
    tl.atomic_max(largest + tl.zeros((16,), tl.int32), values)
    tl.store(counts + tl.arange(0, 4), tl.histogram(values.to(tl.int32) + 5, 4))


def test_atomic_max_of_negative_floats_and_histogram(device):
    largest, counts = torch.full((1,), -99.0, device=device), torch.empty(4, device=device)
    extremes_kernel[(1,)](largest, counts, -1 - torch.arange(16.0, device=device) // 2)
    assert (largest.item(), counts.tolist()) == (-1, [2, 2, 2, 2])
