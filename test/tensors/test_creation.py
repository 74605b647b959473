import contextlib
import functools
import math

import numpy as np
import pytest
import torch
from hypothesis import example, given, settings, strategies as st

import devtest
from devtest import make_tensor

UNSIGNED = (torch.uint16, torch.uint32, torch.uint64)
INTEGERS = (*devtest.integral_types(), *UNSIGNED)
NARROW = (*devtest.float8_types(), torch.float16, torch.bfloat16, torch.complex32)
FLOATS = (*NARROW, *devtest.floating_and_complex_types())
EVERY = (torch.bool, *INTEGERS, *FLOATS)

pytestmark = pytest.mark.filterwarnings("ignore:ComplexHalf")
on_cpu = functools.partial(make_tensor, device="cpu")

BOUNDS = st.one_of(
    st.integers(-12, 12),
    st.floats(-300, 300),
    st.floats(-1e-4, 1e-4),
    st.floats(allow_nan=False),
    st.integers(-(2**65), 2**65),
    st.sampled_from([0, 2**63 - 1, 2**63, 2**64, 65504, -65504, math.inf, -math.inf]),
)
WIDTHS = st.sampled_from([1e-40, 1e-7, 1e-3, 0.3, 1, 2, 70])
RANGES = st.one_of(
    st.tuples(BOUNDS, BOUNDS).map(sorted),
    st.builds(lambda low, width: (low, low + width), BOUNDS, WIDTHS),
).filter(lambda bounds: bounds[0] < bounds[1])


def elements(tensor):
    """Each element as a tuple of its parts. Python compares such numbers exactly."""
    values = tensor.flatten().tolist()
    return [(v.real, v.imag) if isinstance(v, complex) else (v,) for v in values]


@functools.cache
def every_value(dtype):
    dtype = dtype.to_real()
    patterns = torch.arange(256**dtype.itemsize).to([torch.int8, torch.int16][dtype.itemsize - 1])
    values = patterns.view(dtype).double().numpy()
    return np.unique(values[np.isfinite(values)]).tolist()


def has_a_value(dtype, low, high, exclude_zero):
    """Search the values that lie nearest to zero and to the bounds."""
    if dtype in INTEGERS:
        info = torch.iinfo(dtype)
        near = [math.ceil(low)] if math.isfinite(low) else []
        greatest = info.max - (dtype is torch.int64)
        values = [v for v in (info.min, -1, 1, *near) if info.min <= v <= greatest]
    elif low >= torch.finfo(dtype).max:
        return False
    elif dtype in NARROW:
        values = every_value(dtype)
    else:
        info = torch.finfo(dtype)
        start = torch.tensor([float(max(low, info.min)), 0], dtype=dtype.to_real())
        values = [*start.tolist(), *start.nextafter(start.new_tensor(math.inf)).tolist()]
    return any(low <= v < high and (v or not exclude_zero) for v in values)


@pytest.mark.parametrize("dtype", INTEGERS + FLOATS, ids=str)
@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(bounds=RANGES, exclude_zero=st.booleans())
@example(bounds=(-0.999, 0.999), exclude_zero=False)
@example(bounds=(257, 258), exclude_zero=False)
@example(bounds=(-2, 1), exclude_zero=True)
@example(bounds=(1e-10, 1e-4), exclude_zero=True)
@example(bounds=(-4e-8, 2e-7), exclude_zero=True)
@example(bounds=(-2e-7, 1e-10), exclude_zero=True)
@example(bounds=(-math.inf, math.inf), exclude_zero=True)
@example(bounds=(2**53 + 1, 2**53 + 5), exclude_zero=False)
@example(bounds=(2**64 - 3, 2**64), exclude_zero=False)
def test_values_are_in_range_and_are_torchs_wherever_those_are(dtype, bounds, exclude_zero):
    low, high = bounds
    options = {"dtype": dtype, "low": low, "high": high, "exclude_zero": exclude_zero}

    def valid(parts):
        return all(low <= part < high for part in parts) and (any(parts) or not exclude_zero)

    if not has_a_value(dtype, low, high, exclude_zero):
        with pytest.raises(ValueError, match=r"has no value|only supports"):
            on_cpu(200, **options)
        return
    torch.default_generator.manual_seed(0)
    ours, state = elements(on_cpu(200, **options)), torch.get_rng_state()
    assert all(map(valid, ours))

    torch.default_generator.manual_seed(0)
    with contextlib.suppress(RuntimeError, ValueError, OverflowError):  # torch refuses some.
        theirs = elements(torch.testing.make_tensor(200, device="cpu", **options))
        assert torch.equal(torch.get_rng_state(), state)
        assert all(a == b for a, b in zip(ours, theirs, strict=True) if valid(b))


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.half, torch.cfloat], ids=str)
@pytest.mark.parametrize(
    "options", [{}, {"noncontiguous": True}, {"exclude_zero": True}, {"low": 0, "high": 1}], ids=str
)
def test_defaults_and_layouts_are_torchs(dtype, options):
    for shape in [(), (0,), (1, 1), (2, 0), (3, 5)]:
        made = []
        for make in (make_tensor, torch.testing.make_tensor):
            torch.default_generator.manual_seed(1)
            t = make(shape, dtype=dtype, device="cpu", **options)
            made.append((t.tolist(), t.dtype, t.stride(), t.storage_offset()))
        assert made[0] == made[1]


@pytest.mark.parametrize("dtype", EVERY, ids=str)
def test_every_dtype_takes_every_option(dtype):
    for device in ("cpu", "meta"):
        t = make_tensor(
            (2, 3), device, dtype, requires_grad=True, noncontiguous=True, exclude_zero=True
        )
        assert (t.shape, t.dtype, t.device.type) == ((2, 3), dtype, device)
        assert t.is_leaf and not t.is_contiguous()
        assert t.requires_grad == (dtype in FLOATS)


def test_call_forms():
    made = [
        make_tensor((2, 3), "cpu", torch.int8),
        make_tensor([2, 3], torch.device("cpu"), dtype=torch.int8),
        make_tensor(2, 3, dtype=torch.int8, device=None),
        make_tensor(range(2, 4), dtype=torch.int8, device="cpu"),
    ]
    assert {(t.shape, t.dtype) for t in made} == {((2, 3), torch.int8)}
    assert make_tensor(4, "cpu", torch.int8).shape == (4,)
    with pytest.raises(TypeError, match="missing its device"):
        make_tensor(2, 3, dtype=torch.int8)
    with pytest.raises(TypeError, match="missing its dtype"):
        make_tensor((2, 3), "cpu")


def test_memory_format():
    t = on_cpu(2, 3, 4, 5, dtype=torch.float32, memory_format=torch.channels_last)
    assert t.is_contiguous(memory_format=torch.channels_last)


def test_bounds_may_be_tensors_or_numpy_scalars():
    high = torch.tensor(2)
    assert on_cpu(9, dtype=torch.int64, low=np.int8(1), high=high).tolist() == [1] * 9
    assert on_cpu(99, dtype=torch.int64, low=np.int8(1), high=high.add_(1)).max() == 2


@pytest.mark.parametrize(
    ("low", "high", "values"),
    [(2, 4, {True}), (-5, 0, {True}), (1, math.inf, {True}), (-1, 1, {False}), (-9, 9, {0, 1})],
)
def test_bool_ranges(low, high, values):
    assert set(on_cpu(99, dtype=torch.bool, low=low, high=high).tolist()) == values


def test_a_bool_range_must_hold_an_integer():
    with pytest.raises(ValueError, match="has no value"):
        on_cpu(1, dtype=torch.bool, low=0.2, high=0.8)


def test_the_upper_half_of_uint64_is_drawn():
    values = on_cpu(99, dtype=torch.uint64, low=0, high=math.inf).tolist()
    assert min(values) < 2**63 < max(values)


@pytest.mark.parametrize(
    "options",
    [
        {"dtype": torch.float32, "low": math.nan},
        {"dtype": torch.float32, "low": 3, "high": 2},
        {"dtype": torch.int32, "low": 3, "high": 3},
        {"dtype": torch.float8_e5m2, "low": 3, "high": 3},
        {"dtype": torch.uint8, "low": 256, "high": 300},
        {"dtype": torch.float16, "low": -1e6, "high": -1e5},
        {"dtype": torch.int8, "noncontiguous": True, "memory_format": torch.channels_last},
    ],
    ids=str,
)
def test_errors_are_torchs(options):
    with pytest.raises(ValueError) as theirs:
        torch.testing.make_tensor(2, device="cpu", **options)
    with pytest.raises(ValueError) as ours:
        on_cpu(2, **options)
    assert str(ours.value) == str(theirs.value)


def test_an_unsupported_dtype_is_a_type_error():
    with pytest.raises(TypeError, match=r"'torch.qint8' is not supported"):
        on_cpu(2, dtype=torch.qint8)


def test_equal_bounds_fill_and_warn_every_time():
    for _ in range(2):
        with pytest.warns(FutureWarning, match="low==high") as caught:
            assert on_cpu(2, dtype=torch.cfloat, low=3, high=3).tolist() == [3 + 3j] * 2
        assert caught[0].filename == __file__
