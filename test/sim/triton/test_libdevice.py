"""libdevice in kernels, against torch, `math` and exact arithmetic."""

import itertools
import math
import operator
import random
from fractions import Fraction
from math import inf, nan

import pytest
import torch

pytest.importorskip("triton")

import triton
import triton.language as tl
from triton.language.extra import libdevice

from devtest.sim.triton.libdevice import find_function

floats = pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)

MAGNITUDES = [0.0, 1e-20, 0.3, 0.5, 0.9, 1.0, 1.5, 2.0, 2.5, 3.0, 7.25, 30.0, inf]
VALUES = [*MAGNITUDES, *(-x for x in MAGNITUDES), nan]


@triton.jit
def apply_kernel(out, a, b, c, NAME: tl.constexpr, ARITY: tl.constexpr, SIZE: tl.constexpr):
    i = tl.arange(0, SIZE)
    if ARITY == 1:
        result = getattr(libdevice, NAME)(tl.load(a + i))
    elif ARITY == 2:
        result = getattr(libdevice, NAME)(tl.load(a + i), tl.load(b + i))
    else:
        result = getattr(libdevice, NAME)(tl.load(a + i), tl.load(b + i), tl.load(c + i))
    tl.store(out + i, result)


def apply(device, name, *arguments, dtype=None):
    length = len(arguments[0])
    size = triton.next_power_of_2(length)
    padded = [torch.cat([x, x])[:size].to(device) for x in arguments]
    out = torch.empty(size, dtype=dtype or arguments[0].dtype, device=device)
    apply_kernel[(1,)](out, *(padded * 3)[:3], name, len(arguments), size)
    return out.cpu()[:length]


def assert_same(name, actual, expected, ulps=0):
    """Compare the values, and the signs of zeros."""
    expected = torch.as_tensor(expected, dtype=torch.float64).to(actual.dtype)
    rtol = ulps * torch.finfo(actual.dtype).eps
    torch.testing.assert_close(
        actual, expected, rtol=rtol, atol=0, equal_nan=True, msg=lambda text: f"{name}: {text}"
    )
    assert torch.equal(actual[actual == 0].signbit(), expected[actual == 0].signbit()), name


def columns(rows, dtype):
    return torch.tensor(list(rows), dtype=dtype).unbind(1)


SAME_IN_TORCH = """
    abs acos acosh asin asinh atan atanh ceil cos cosh erf erfc erfinv exp exp2 expm1 floor isinf
    isnan lgamma log log10 log1p log2 rsqrt signbit sin sinh sqrt tan tanh trunc
"""
UNARY = {name: getattr(torch, name) for name in SAME_IN_TORCH.split()} | {
    "cbrt": lambda x: x.abs().pow(1 / 3).copysign(x),
    "erfcx": torch.special.erfcx,
    "exp10": lambda x: 10**x,
    "nearbyint": torch.round,
    "normcdf": lambda x: torch.erfc(-x / math.sqrt(2)) / 2,
    "normcdfinv": torch.special.ndtri,
    "rcbrt": lambda x: x.abs().pow(-1 / 3).copysign(x),
    "rcp_rn": torch.reciprocal,
    "rint": torch.round,
    "sqrt_rn": torch.sqrt,
}
BINARY = {
    "add_rn": torch.add,
    "atan2": torch.atan2,
    "copysign": torch.copysign,
    "div_rn": torch.div,
    "fdim": lambda x, y: torch.where(x <= y, 0, x - y),
    "fmod": torch.fmod,
    "hypot": torch.hypot,
    "mul_rn": torch.mul,
    "pow": torch.pow,
    "rhypot": lambda x, y: 1 / torch.hypot(x, y),
    "sub_rn": torch.sub,
}


@floats
def test_functions_that_torch_has(device, dtype):
    for arity, table in ((1, UNARY), (2, BINARY)):
        arguments = columns(itertools.product(VALUES, repeat=arity), dtype)
        for name, reference in table.items():
            expected = reference(*(x.double() for x in arguments))
            # In float64 the references have errors too, most of all in the tail of normcdf.
            ulps = 2 if dtype == torch.float32 else 1000 if name == "normcdf" else 64
            assert_same(name, apply(device, name, *arguments), expected, ulps)


DOCUMENTED = {
    "cospi": [(0.0, 1), (0.5, 0.0), (-1.5, 0.0), (3, -1), (0.25, 0.5**0.5), (1e30, 1), (inf, nan)],
    "sinpi": [(-0.0, -0.0), (1, 0.0), (-3, -0.0), (1.5, -1), (2.25, 0.5**0.5), (inf, nan)],
    "erfcinv": [(0, inf), (2, -inf), (-1, nan), (3, nan), (math.erfc(0.75), 0.75)],
    "tgamma": [(0.0, inf), (-0.0, -inf), (-2, nan), (-inf, nan), (inf, inf), (5, 24)],
    "logb": [(0, -inf), (-inf, inf), (nan, nan), (-0.75, -1), (8, 3), (1, 0)],
    "round": [(0.5, 1), (-2.5, -3), (-0.25, -0.0), (2**23 + 1, 2**23 + 1), (-inf, -inf)],
    "j0": [(0, 1), (inf, 0.0), (-inf, 0.0), (1, 0.7651976865579666)],
    "j1": [(0, 0.0), (inf, 0.0), (-inf, -0.0), (1, 0.4400505857449335)],
    "y0": [(0, -inf), (-1, nan), (inf, 0.0), (1, 0.08825696421567696)],
    "y1": [(0, -inf), (-1, nan), (inf, 0.0), (1, -0.7812128213002887)],
    "cyl_bessel_i0": [(0, 1), (-inf, inf), (1, 1.2660658777520084)],
    "cyl_bessel_i1": [(0, 0.0), (-inf, -inf), (1, 0.565159103992485)],
}


@floats
def test_documented_values(device, dtype):
    for name, pairs in DOCUMENTED.items():
        x, expected = columns(pairs, dtype)
        assert_same(name, apply(device, name, x), expected, 16)
    below_half = torch.tensor([0.5], dtype=dtype).nextafter(torch.zeros(1, dtype=dtype))
    assert apply(device, "round", below_half).item() == 0


def test_functions_that_only_float32_has(device):
    x = torch.tensor([-0.5, 0.25, 3, nan])
    assert_same("saturatef", apply(device, "saturatef", x), [0, 0.25, 1, 0])
    assert_same("finitef", apply(device, "finitef", x), [1, 1, 1, 0])
    assert_same("fast_expf", apply(device, "fast_expf", x), x.exp(), 8)
    assert_same("fast_powf", apply(device, "fast_powf", x, x * 0 + 2), [nan, 0.0625, 9, nan], 8)
    x, y, expected = columns([(3, 2, 1.5), (2e38, 2e38, 0), (inf, 2e38, nan)], torch.float32)
    assert_same("fast_dividef", apply(device, "fast_dividef", x, y), expected)


@floats
def test_remainder_and_nextafter(device, dtype):
    x, y = columns(itertools.product(VALUES, repeat=2), dtype)
    pairs = zip(x.tolist(), y.tolist(), strict=True)
    expected = [math.remainder(a, b) if b and not math.isinf(a) else nan for a, b in pairs]
    assert_same("remainder", apply(device, "remainder", x, y), expected)
    assert_same("nextafter", apply(device, "nextafter", x, y), x.nextafter(y))


@floats
def test_integer_arguments_and_results(device, dtype):
    x = torch.tensor([-1.5, 0, inf, 1, nan], dtype=dtype)
    n = torch.tensor([3, -1, 2, 2, 0], dtype=torch.int32)
    assert_same("pow", apply(device, "pow", x, n), [-3.375, inf, inf, 1, 1])
    for name in ("ldexp", "scalbn"):
        assert_same(name, apply(device, name, x, n), [-12, 0, inf, 4, nan])
    bessel = {
        "jn": [-0.06096395114113963, nan, 0, 0.11490348493190047, nan],
        "yn": [nan, nan, 0, -1.6506826068162543, nan],
    }
    for name, expected in bessel.items():
        assert_same(name, apply(device, name, n, x, dtype=dtype), expected, 16)
    exponents = apply(device, "ilogb", x, dtype=torch.int32)
    assert exponents.tolist() == [0, -(2**31), 2**31 - 1, 0, -(2**31)]


@floats
def test_fma_rounds_once(device, dtype):
    eps, largest = torch.finfo(dtype).eps, torch.finfo(dtype).max
    generator = torch.Generator().manual_seed(0)
    a, b, c = torch.randn(3, 64, dtype=dtype, generator=generator)
    for addend in (c, -a * b):
        rows = zip(a.tolist(), b.tolist(), addend.tolist(), strict=True)
        expected = [float(Fraction(x) * Fraction(y) + Fraction(z)) for x, y, z in rows]
        assert_same("fma", apply(device, "fma", a, b, addend), expected)
    cases = [
        (1.5, 1 + eps, -1e-30, 1.5 + eps),  # The product is a tie, which the addend breaks.
        (largest, 2, -largest, largest),
        (largest, 2, -inf, -inf),
        (inf, 0, 1, nan),
        (-0.0, 1, -0.0, -0.0),
        (2, 3, -6, 0.0),
    ]
    *arguments, expected = columns(cases, dtype)
    assert_same("fma_rn", apply(device, "fma_rn", *arguments), expected)


@pytest.mark.parametrize("name", ["add", "sub", "mul", "div"])
def test_directed_rounding(device, name):
    x, y = columns(itertools.product([1e-15, -0.3, 1.0, -1.0, 7.1, 1e15], repeat=2), torch.float32)
    down, up, inward = (apply(device, f"{name}_{mode}", x, y) for mode in ("rd", "ru", "rz"))
    operation = getattr(operator, name.replace("div", "truediv"))
    for a, b, low, high in torch.stack([x, y, down, up], 1).tolist():
        exact = operation(Fraction(a), Fraction(b))
        assert low == exact == high or low < exact < high
    assert torch.equal(down.nextafter(up), up)
    assert_same(name, inward, torch.where(up < 0, up, down.abs()))
    assert down[up == 0].signbit().all()


@floats
def test_conversions_to_integers_saturate(device, dtype):
    source = "float" if dtype == torch.float32 else "double"
    values = [0.5, -0.5, 1.5, -2.5, 2.75, 2.0**31, 2.0**32, 2.0**63, -1e30, 1e30]
    x = torch.tensor([*values, nan], dtype=dtype)
    modes = {"rn": round, "rz": math.trunc, "rd": math.floor, "ru": math.ceil}
    targets = {"int": torch.int32, "uint": torch.uint32, "ll": torch.int64, "ull": torch.uint64}
    for (mode, function), (target, integer) in itertools.product(modes.items(), targets.items()):
        limits = torch.iinfo(integer)
        *actual, from_nan = apply(device, f"{source}2{target}_{mode}", x, dtype=integer).tolist()
        assert actual == [min(max(function(value), limits.min), limits.max) for value in values]
        is_narrow = source == "float" and limits.bits == 32
        assert abs(from_nan) == (0 if is_narrow else 2 ** (limits.bits - 1))
    assert apply(device, "llrint", x[:5], dtype=torch.int64).tolist() == [0, 0, 2, -2, 3]
    assert apply(device, "llround", x[:5], dtype=torch.int64).tolist() == [1, -1, 2, -3, 3]


def test_conversions_to_float32(device):
    n = torch.tensor([2**24 + 1, -(2**24) - 3], dtype=torch.int32)
    for mode, (above, below) in {"rn": (0, 4), "rz": (0, 2), "rd": (0, 4), "ru": (2, 2)}.items():
        for name, x in ((f"int2float_{mode}", n), (f"double2float_{mode}", n.double())):
            actual = apply(device, name, x, dtype=torch.float32)
            assert_same(name, actual, [2**24 + above, -(2**24) - below])
    # By way of float64, this would become a tie and round down.
    n = torch.tensor([2**60 + 2**36 + 1])
    assert apply(device, "ll2float_rn", n, dtype=torch.float32).item() == 2**60 + 2**37


def test_reinterpretations(device):
    x = torch.tensor(VALUES, dtype=torch.float64)
    low, high = x.view(torch.int32).view(-1, 2).unbind(1)
    cases = [
        ("float_as_int", [x.float()], x.float().view(torch.int32)),
        ("int_as_float", [x.float().view(torch.int32)], x.float()),
        ("double_as_longlong", [x], x.view(torch.int64)),
        ("longlong_as_double", [x.view(torch.int64)], x),
        ("double2loint", [x], low),
        ("double2hiint", [x], high),
        ("hiloint2double", [high, low], x),
    ]
    for name, arguments, expected in cases:
        actual = apply(device, name, *arguments, dtype=expected.dtype)
        assert actual.numpy().tobytes() == expected.numpy().tobytes(), name


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64, torch.uint32, torch.uint64], ids=str)
def test_integer_functions(device, dtype):
    limits, generator = torch.iinfo(dtype), random.Random(0)
    values = [0, 1, 40, limits.min, limits.max]
    values += [generator.randint(limits.min, limits.max) for _ in range(6)]

    def digits(n):
        return f"{n % 2**limits.bits:0{limits.bits}b}"

    references = {"mulhi": (2, lambda a, b: a * b >> limits.bits)}
    if dtype.is_signed:
        references["abs"] = 1, abs
        references["brev"] = 1, lambda a: int(digits(a)[::-1], 2)
        references["clz"] = 1, lambda a: (digits(a) + "1").index("1")
        references["ffs"] = 1, lambda a: digits(a)[::-1].find("1") + 1
        references["popc"] = 1, lambda a: digits(a).count("1")
    if limits.bits == 32:
        references["hadd"] = 2, lambda a, b: (a + b) // 2
        references["rhadd"] = 2, lambda a, b: (a + b + 1) // 2
    for name, (arity, reference) in references.items():
        rows = list(itertools.product(values, repeat=arity))
        actual = apply(device, name, *columns(rows, dtype)).tolist()
        assert [digits(n) for n in actual] == [digits(reference(*row)) for row in rows], name


def test_functions_of_bytes(device):
    arguments = columns([(0x33221100, -0x7F99AABC, 0x7504)], torch.int32)
    assert apply(device, "byte_perm", *arguments).item() % 2**32 == 0x80550044
    assert apply(device, "mul24", *columns([(0x12FFFFFE, 0x34000003)], torch.int32)).item() == -6


@pytest.mark.parametrize("symbol", ["__nv_dadd_rz", "__nv_ll2float_ru", "__nv_rcp64h", "other"])
def test_unimplemented_symbols(symbol):
    assert find_function(symbol) is None
