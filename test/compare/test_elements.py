"""Verdicts and diagnoses against exact arithmetic, on every path through the engine."""

import itertools
import math
import random
import re
from fractions import Fraction

import numpy as np
import pytest
import torch

import devtest

FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
FLOAT8 = [torch.float8_e4m3fn, torch.float8_e5m2]
SIGNED = [torch.int8, torch.int16, torch.int32, torch.int64]
UNSIGNED = [torch.uint8, torch.uint16, torch.uint32, torch.uint64]
REALS = FLOATS + FLOAT8 + SIGNED + UNSIGNED
COMPLEX = [torch.complex32, torch.complex64, torch.complex128]
TOLERANCES = [0, 0, 1e-300, 1e-44, 1e-7, 1.3e-6, 1e-3, 0.3, 0.5, 1, 2.5, 256, 2**60, 1e39]

pytestmark = pytest.mark.filterwarnings("ignore:ComplexHalf")


def exactly_close(actual, expected, rtol, atol, equal_nan):
    """The rule in fractions. None where float64's own rounding decides, which is allowed."""
    if actual != actual or expected != expected:
        return equal_nan and actual != actual and expected != expected
    if actual == expected:
        return True
    if any(abs(part) == math.inf for x in (actual, expected) for part in (x.real, x.imag)):
        return False
    gap = modulus(Fraction(actual.real) - Fraction(expected.real), actual.imag, expected.imag)
    limit = Fraction(atol) + Fraction(rtol) * modulus(Fraction(expected.real), expected.imag, 0)
    floating = not (isinstance(actual, int) and isinstance(expected, int))
    rounding = limit / 2**49 + Fraction(1, 2**1073)
    representable = limit < 1e308 and Fraction(float(limit)) == limit == gap and not rtol
    if floating and limit and abs(gap - limit) <= rounding and not representable:
        return None
    return gap <= limit


def modulus(real, first, second):
    imaginary = Fraction(first) - Fraction(second)
    if not imaginary:
        return abs(real)
    return Fraction(math.isqrt(math.floor((real**2 + imaginary**2) * 4**1200)), 2**1200)


def stored(values, dtype):
    """A tensor of the nearest values that the dtype holds."""
    if dtype.is_complex:
        return torch.tensor(values, dtype=torch.complex128).to(dtype)
    values = [value.real for value in values]
    if dtype.is_floating_point:
        return torch.tensor([float(value) for value in values], dtype=torch.float64).to(dtype)
    info = torch.iinfo(dtype)
    whole = [int(v) if v == v and abs(v) != math.inf else 0 for v in values]
    return torch.tensor([min(max(v, info.min), info.max) for v in whole], dtype=dtype)


def awkward(rng, dtype):
    if dtype.is_complex:
        return complex(awkward(rng, dtype.to_real()), awkward(rng, dtype.to_real()))
    if not dtype.is_floating_point:
        info = torch.iinfo(dtype)
        edge = rng.choice([0, 0, 10, info.min, info.max, 2**24, 2**53])
        return rng.choice([edge + rng.randint(-3, 3), rng.randint(info.min, info.max)])
    info = torch.finfo(dtype)
    scale = rng.choice([1, 1, 1, 1000, info.max, info.tiny, info.tiny * info.eps * 8])
    special = rng.choice([0.0, math.inf, -math.inf, math.nan, info.max, -info.max])
    return special if rng.random() < 0.1 else scale * rng.uniform(-1, 1)


def near_the_limit(rng, expected, rtol, atol):
    if expected != expected or math.inf in (abs(expected.real), abs(expected.imag)):
        return expected
    limit = atol + rtol * math.hypot(expected.real, expected.imag)
    if isinstance(expected, int):
        return expected + rng.choice([-1, 1]) * (int(limit) + rng.randint(-1, 1))
    turn = rng.choice([1, -1, 0.6 + 0.8j] if isinstance(expected, complex) else [1, -1])
    return expected + turn * limit * (
        1 + rng.choice([0, 1e-12, 1e-7, 1e-3, 0.5]) * rng.choice([1, -1])
    )


def draw_case(rng, first, second):
    """Return two tensors of 24 elements, the options, and which elements are wrong."""
    rtol, atol, equal_nan = rng.choice(TOLERANCES), rng.choice(TOLERANCES), rng.random() < 0.5
    expected = stored([awkward(rng, second) for _ in range(24)], second)
    guesses = [
        awkward(rng, first) if rng.random() < 0.2 else near_the_limit(rng, e, rtol, atol)
        for e in expected.tolist()
    ]
    actual = stored(guesses, first)
    pairs = zip(actual.tolist(), expected.tolist(), strict=True)
    verdicts = [exactly_close(a, e, rtol, atol, equal_nan) for a, e in pairs]
    options = {"rtol": rtol, "atol": atol, "equal_nan": equal_nan, "exact_dtype": False}
    return actual, expected, options, verdicts


def failure(actual, expected, **options):
    try:
        devtest.TestCase().assertEqual(actual, expected, **options)
    except AssertionError as error:
        return str(error)
    return None


def count_wrong(actual, expected, **options):
    text = failure(actual, expected, **options)
    return int(re.search(r"Mismatched elements: (\d+)", text)[1]) if text else 0


def pick(tensor, positions):
    values = tensor.tolist()
    return stored([values[position] for position in positions], tensor.dtype)


def dtype_pairs():
    rng = random.Random(0)
    mixed = [tuple(rng.sample(REALS + COMPLEX, 2)) for _ in range(30)]
    mixed += [(torch.int64, torch.uint64), (torch.int64, torch.float64), (torch.half, torch.int64)]
    return [(dtype, dtype) for dtype in REALS + COMPLEX] + mixed


@pytest.mark.parametrize(("first", "second"), dtype_pairs(), ids=str)
def test_every_path_counts_what_exact_arithmetic_counts(first, second):
    rng = random.Random(f"{first}{second}")
    for _ in range(40 if first is second else 12):
        actual, expected, options, verdicts = draw_case(rng, first, second)
        right = [i for i, verdict in enumerate(verdicts) if verdict is True]
        wrong = [i for i, verdict in enumerate(verdicts) if verdict is False]
        # Python's numbers, a block with few wrong, a block with many, and a block with none.
        for positions in (right + wrong, right * 40 + wrong[:2], (right + wrong) * 20, right * 40):
            found = count_wrong(pick(actual, positions), pick(expected, positions), **options)
            assert found == sum(i in wrong for i in positions), (actual, expected, options)
        for i in right + wrong:
            a, e = actual[i].item(), expected[i].item()
            assert (failure(a, e, **options) is None) == verdicts[i], (a, e, options)


@pytest.mark.parametrize("dtype", FLOATS + FLOAT8 + COMPLEX + [torch.int8, torch.uint64], ids=str)
def test_the_fast_paths_of_large_tensors_pass_nothing_wrong(dtype):
    rng = random.Random(str(dtype))
    for _ in range(12):
        actual, expected, options, verdicts = draw_case(rng, dtype, dtype)
        for i in rng.sample([i for i, verdict in enumerate(verdicts) if verdict is not None], 8):
            # One element among zeros, at an odd offset and near an odd end.
            x, y = (torch.zeros(140_008, dtype=dtype)[rng.choice([0, 1]) :][:140_003] for _ in "xy")
            position = rng.choice([0, 70_000, -1])
            x[position], y[position] = actual[i], expected[i]
            assert count_wrong(x, y, **options) == (not verdicts[i]), (
                x[position],
                y[position],
                options,
            )


class Opaque(torch.Tensor):
    """Has a hook of its own, and so is compared through torch's operators, as on a device."""

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        return super().__torch_function__(func, types, args, kwargs)


@pytest.mark.parametrize("dtype", REALS + COMPLEX, ids=str)
def test_the_fast_path_on_a_device_passes_nothing_wrong(dtype):
    rng = random.Random(str(dtype))
    for _ in range(15):
        actual, expected, options, verdicts = draw_case(rng, dtype, dtype)
        for i, verdict in enumerate(verdicts):
            pair = (x[i : i + 1].as_subclass(Opaque) for x in (actual, expected))
            if verdict is not None:
                assert (failure(*pair, **options) is None) == verdict, (
                    actual[i],
                    expected[i],
                    options,
                )


def scrambled(rng, tensor):
    """The same values in another layout, or as an array."""
    order = rng.sample(range(tensor.dim()), tensor.dim())
    tensor = tensor.permute(order).contiguous().permute(np.argsort(order).tolist())
    if rng.random() < 0.3:
        tensor = torch.stack([tensor, tensor], dim=-1)[..., 1]
    if rng.random() < 0.3 and tensor.dtype is not torch.bfloat16:
        return np.flip(np.flip(tensor.numpy()).copy()) if rng.random() < 0.5 else tensor.numpy()
    return tensor


@pytest.mark.parametrize("seed", range(40))
def test_the_message_is_right_across_blocks_and_layouts(seed):
    rng = random.Random(seed)
    shape = rng.choice([(200_003,), (515, 301), (3, 70_001), (70_001, 2), (7, 33, 5, 129), (9, 50)])
    dtype = rng.choice([torch.float32, torch.float64, torch.int32, torch.float16, torch.bfloat16])
    generator = torch.Generator().manual_seed(seed)
    expected = torch.randint(4, 20, shape, generator=generator).to(dtype)
    spoilt = torch.rand(shape, generator=generator) < rng.choice([0, 1e-4, 0.02, 0.9])
    actual = expected + spoilt.to(dtype)
    far, small = zip(*(rng.sample(range(size), 2) for size in shape), strict=True)
    expected[far], actual[far], spoilt[far] = 100, 150, True
    expected[small], actual[small], spoilt[small] = 1, 9, True

    text = failure(scrambled(rng, actual), scrambled(rng, expected))

    assert f"Mismatched elements: {int(spoilt.sum())} / {spoilt.numel()} " in text
    assert f"Greatest absolute difference: 50 at index {far}" in text
    assert f"Greatest relative difference: 8 at index {small}" in text
    assert failure(scrambled(rng, expected.clone()), scrambled(rng, expected)) is None


@pytest.mark.parametrize("layout", ["coo", "hybrid", "csr", "csc", "bsr", "bsc"])
@pytest.mark.parametrize("other", ["coo", "duplicated", "hybrid", "csr", "bsc", "dense"])
def test_sparse_verdicts_are_those_of_the_dense_values(layout, other):
    def convert(dense, kind):
        coo = dense.to_sparse()
        twice = coo.indices().repeat(1, 2).flip(1), coo.values().repeat(2).flip(0) / 2
        return {
            "dense": lambda: dense,
            "coo": lambda: coo,
            "hybrid": lambda: dense.to_sparse(1),
            "duplicated": lambda: torch.sparse_coo_tensor(*twice, dense.shape),
            "csr": dense.to_sparse_csr,
            "csc": dense.to_sparse_csc,
            "bsr": lambda: dense.to_sparse_bsr((2, 2)),
            "bsc": lambda: dense.to_sparse_bsc((2, 3)),
        }[kind]()

    generator = torch.Generator().manual_seed(0)
    for _ in range(10):
        expected = torch.randint(-6, 4, (4, 6), generator=generator).relu().float()
        actual = expected + (torch.rand(4, 6, generator=generator) < 0.04)
        found = count_wrong(convert(actual, layout), convert(expected, other))
        assert found == int((actual != expected).sum())


SPARSE_FORMS = {
    "coo": lambda dense: dense.to_sparse(2),
    "hybrid": lambda dense: dense.to_sparse(1),
    "csr": lambda dense: dense.to_sparse_csr(dense.dim() - 2),
    "csc": lambda dense: dense.to_sparse_csc(dense.dim() - 2),
    "bsr": lambda dense: dense.to_sparse_bsr((4, 2), dense.dim() - 2),
    "bsc": lambda dense: dense.to_sparse_bsc((2, 3), dense.dim() - 2),
}


@pytest.mark.parametrize("form", SPARSE_FORMS)
@pytest.mark.parametrize("shape", [(8, 6), (12, 18, 2), (260, 60)], ids=str)
@pytest.mark.parametrize("same_indices", [True, False])
def test_a_sparse_message_names_the_first_of_the_worst_elements(form, shape, same_indices):
    generator, convert = torch.Generator().manual_seed(0), SPARSE_FORMS[form]
    for share in (0, 0, 0.1, 0.1, 1):
        stored = torch.rand(shape, generator=generator) < 0.15
        stored[5, 4], stored[:4] = True, False
        expected = torch.randint(1, 4, shape, generator=generator).float() * stored
        spoilt = (torch.rand(shape, generator=generator) < share) & (stored | (not same_indices))
        spoilt[(5, 4, 1)[: len(shape)]] = True
        actual = expected + spoilt * torch.randint(1, 3, shape, generator=generator)
        difference = (actual - expected).numpy()
        with np.errstate(all="ignore"):
            ratio = np.where(spoilt, difference / expected.numpy(), 0)

        text = failure(convert(actual), convert(expected))

        assert f"Mismatched elements: {int(spoilt.sum())} / {spoilt.numel()} " in text
        for kind, scores in (("absolute", difference), ("relative", ratio)):
            at = tuple(map(int, np.unravel_index(scores.argmax(), shape)))
            assert f"Greatest {kind} difference: {scores.max():g} at index {at}" in text


@pytest.mark.parametrize("columns", [[1, 0], [1, 1]], ids=["unsorted", "repeated"])
def test_blocks_that_are_out_of_order_are_compared_by_their_meaning(columns):
    def sparse(values):
        return torch.sparse_bsr_tensor([0, 2], columns, values, (2, 4), check_invariants=False)

    expected = torch.ones(2, 2, 2)
    text = failure(sparse(expected + 1), sparse(expected))
    assert f"Mismatched elements: {4 * len(set(columns))} / 8 " in text
    assert f"at index (0, {2 * min(columns)})" in text


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64], ids=str)
@pytest.mark.parametrize("as_array", [False, True])
def test_equal_close_and_wrong_blocks_in_any_order(dtype, as_array):
    expected = torch.full((3, 2**18), 100, dtype=dtype)
    for equal, close, wrong in itertools.permutations(range(3)):
        actual = expected.clone()
        actual[close] += 1
        actual[wrong, -1] += 20
        assert torch.equal(actual[equal], expected[equal])
        if as_array:
            actual = actual.float().numpy()
        text = failure(actual, expected, atol=2, rtol=0, exact_dtype=False)
        assert "Mismatched elements: 1 / " in text
        assert f"absolute difference: 20 at index ({wrong}, {2**18 - 1})" in text


@pytest.mark.parametrize("wrong", [1, 6, 7, 50])
@pytest.mark.parametrize("excused", [0, 3, 50])
def test_rtol_still_excuses_elements_beside_a_wrong_one(wrong, excused):
    expected = torch.full((200,), 1000.0)
    actual = expected.clone()
    actual[:wrong] += 20
    actual[100 : 100 + excused] += 5
    assert count_wrong(actual, expected, atol=1, rtol=0.01) == wrong
