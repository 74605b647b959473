import collections
import dataclasses
import enum
import math
import threading
import tracemalloc
from unittest import mock

import numpy as np
import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._pytree import tree_map_only

import devtest
from devtest.devices.registry import device_types

T = torch.tensor
nan, inf = math.nan, math.inf
case = devtest.TestCase()

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@dataclasses.dataclass
class Output:
    logits: object
    note: str = dataclasses.field(default="", compare=False)


@dataclasses.dataclass
class Folded:
    text: str

    def __eq__(self, other):
        return self.text.lower() == other.text.lower()


@dataclasses.dataclass(eq=False)
class Layer(torch.nn.Module):
    width: int

    def __post_init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.randn(self.width))


class Level(enum.IntEnum):
    HIGH = 2


def jagged(*sizes, layout=torch.jagged):
    values = torch.arange(float(sum(sizes) * 2)).view(-1, 2)
    return torch.nested.nested_tensor(list(values.split(sizes)), layout=layout)


def repeated(values):
    return torch.sparse_coo_tensor([[0, 0]], values, (2,))


def huge_sparse(value):
    return torch.sparse_coo_tensor([[5, 5], [7, 7], [9, 9]], [value, 1.0], (2**20,) * 3)


def quantized(values, scale=0.5):
    return torch.quantize_per_tensor(T(values), scale, 0, torch.qint8)


def bits(*values):
    return T(values, dtype=torch.uint8).view(torch.float4_e2m1fn_x2)


def cycle(first):
    items = [first]
    items += [items, items]
    return items


def tolerance(atol, rtol=0):
    return {"atol": atol, "rtol": rtol}


LOOSE_DTYPE = {"exact_dtype": False}
CANCELLING = torch.sparse_coo_tensor([[0, 0, 0]], [1e8, 1, -1e8], (1,), check_invariants=True)
f8 = torch.float8_e4m3fn

MATCHES = {
    "integers past float32": lambda: (T([2**24 + 1]), T([2**24 + 2]), tolerance(1)),
    "difference past float32": lambda: (T([3e38]), T([-3e38]), tolerance(0, 2.5)),
    "difference past float64": lambda: (1.5e308, -1.5e308, tolerance(0, 2.5)),
    "float8": lambda: (T([1, 2, 4.0]).to(f8), T([1, 2, 4.5]).to(f8), tolerance(1)),
    "infinite atol": lambda: (torch.zeros(99), torch.full((99,), 1e38), tolerance(inf, inf)),
    "tensor tolerance": lambda: (1.0, 1.5, tolerance(T(0.5), np.array(0.0))),
    "NaN": lambda: ([nan, T([nan]), np.array(nan)], [nan, T([nan]), np.array(nan)], {}),
    "signed zero": lambda: (torch.zeros(99).half(), -torch.zeros(99).half(), tolerance(0)),
    "number rounded to half": lambda: (T(0.1).half(), 0.1, tolerance(0)),
    "number rounded to bfloat16": lambda: (0.1, T([0.1]).bfloat16(), tolerance(0)),
    "list rounded": lambda: (T([[0.1, 0.2]]).half(), [[0.1, 0.2]], tolerance(0)),
    "list of whole floats": lambda: ((1.0, 2.0), T([1, 2]), {}),
    "list of large integers": lambda: (T([2**63 + 1], dtype=torch.uint64), [2**63 + 1], {}),
    "list of rows": lambda: (torch.eye(2), list(torch.eye(2)), {}),
    "list of bools": lambda: (T([True, False]), [1, False], {}),
    "empty list": lambda: (torch.empty(0), [], {}),
    "array and list": lambda: (np.arange(3), [0, 1, 2], {}),
    "bool and number": lambda: ((True, 0, T(True)), (1, False, 1), {}),
    "enum": lambda: (Level.HIGH, 2, {}),
    "size": lambda: (torch.Size([2, 3]), (2, 3), {}),
    "dataclass": lambda: (Output(T([1.0, 2.0]), "a"), Output(T([1.0, 2.0]), "b"), {}),
    "own equality": lambda: (Folded("A"), Folded("a"), {}),
    "wildcard": lambda: ([T([1, 2]), 3], [mock.ANY, pytest.approx(3.0)], {}),
    "mappings in any order": lambda: ({1: 2, 3: 4}, collections.OrderedDict({3: 4, 1: 2}), {}),
    "cycle": lambda: (cycle(1), cycle(1), {}),
    "jagged": lambda: (jagged(1, 2), jagged(1, 2), {}),
    "nested layouts": lambda: (jagged(1, 2, layout=torch.strided), jagged(1, 2), {}),
    "nested and list": lambda: (jagged(1, 2), list(jagged(1, 2).unbind()), {}),
    "reversed array": lambda: (np.arange(99.0)[::-1], T(range(98, -1, -1)).double(), {}),
    "big-endian": lambda: (np.arange(99, dtype=">f4"), torch.arange(99.0), {}),
    "read-only": lambda: (np.broadcast_to(np.float16(1), (99,)), torch.ones(99).half(), {}),
    "matrix": lambda: (np.eye(9).view(np.matrix), np.eye(9), {}),
    "text array": lambda: (np.array(["a", "bc"]), np.array(["a", "bc"], dtype="U5"), {}),
    "dates": lambda: (np.array([1], "m8[us]"), np.array([1000], "m8[ns]"), {}),
    "hidden by a mask": lambda: (
        np.ma.array([1, 2], mask=[0, 1]),
        np.ma.array([1, 9], mask=[0, 1]),
        {},
    ),
    "conjugate view": lambda: (torch.full((99,), 1j).conj(), torch.full((99,), -1j), {}),
    "negative view": lambda: (torch.full((9999,), 1j).conj().imag, -torch.ones(9999), {}),
    "parameter": lambda: (torch.nn.Parameter(torch.ones(9999)), torch.ones(9999) + 1e-6, {}),
    "zero tensor": lambda: (torch._efficientzerotensor(9999), torch.zeros(9999), {}),
    "functional": lambda: (torch._to_functional_tensor(torch.ones(9999)), torch.ones(9999), {}),
    "both meta": lambda: (torch.empty(2, device="meta"), torch.empty(2, device="meta"), {}),
    "mkldnn": lambda: (torch.ones(2).to_mkldnn(), torch.ones(2), {}),
    "sparse sums": lambda: (repeated([1.0, 2.0]), T([3.0, 0.0]).to_sparse(), {}),
    "huge sparse": lambda: (huge_sparse(1.0), huge_sparse(1.0).coalesce(), {}),
    "quantized": lambda: (quantized([1.0] * 99), quantized([1.0] * 99, 0.25), {}),
    "sums as torch makes them": lambda: (CANCELLING, CANCELLING.coalesce(), {}),
    "unsigned sparse": lambda: (
        repeated([1, 2]).to(torch.uint16),
        repeated([3, 0]).to(torch.uint16),
        {},
    ),
    "durations": lambda: (np.timedelta64(1, "s"), np.timedelta64(10**9, "ns"), {}),
    "matrix and list": lambda: (np.eye(2).view(np.matrix), [[1, 0], [0, 1]], {}),
    "sparse and number": lambda: (torch.ones(1, 1).to_sparse_csr(), 1, {}),
    "subclass and list": lambda: (Wrapper(torch.ones(3)), [1, 1, 1], {}),
    "NumPy's integer as atol": lambda: (2**60, 2**61 + 1, tolerance(np.int64(2**60 + 1))),
    "packed bits": lambda: (bits(1, 2), bits(1, 2), {}),
    "storage": lambda: (T([1.0]).storage(), T([1.0]).storage(), {}),
    "modules": lambda: (torch.nn.ParameterList([T([1.0])]), [T([1.0])], {}),
    "text and sets": lambda: (
        ("a", b"b", {1}, None, int),
        ("a", b"b", frozenset({1}), None, int),
        {},
    ),
}

MISMATCHES = {
    "large integers": lambda: (T([2**40]), T([2**40 + 1000]), tolerance(1), "difference: 1000 "),
    "integer extremes": lambda: (T([2**63 - 1]), T([-(2**63)]), {}, f"difference: {2**64 - 1} "),
    "huge Python integers": lambda: (10**5000, 10**5000 + 2, tolerance(1), "difference: 2 "),
    "integer and float": lambda: (2**53 + 1, float(2**53), tolerance(0.5), "difference: 1 "),
    "fractions in a list": lambda: (T([1, 2]), [1.9, 2.9], {}, "difference: 0.9 "),
    "list that would wrap": lambda: (T([1], dtype=torch.uint8), [257], {}, "1 vs 257"),
    "list that would overflow": lambda: (T([inf]).half(), [1e5], {}, "inf vs 100000"),
    "list that would saturate": lambda: (T([448.0]).to(f8), [1000], {}, "448 vs 1000"),
    "complex list": lambda: (T([1.0]), [1 + 1j], {}, "difference: 1 "),
    "list and bools": lambda: (T([True]), [2], {}, "True vs 2"),
    "list shape": lambda: (torch.ones(2, 1), [1, 1], {}, "'shape'"),
    "number that would overflow": lambda: (T(inf).half(), 1e5, {}, "Expected 100000.0 but got inf"),
    "number that would saturate": lambda: (T(448.0).to(f8), 1000, {}, "difference: 552"),
    "bool and NaN": lambda: (True, nan, {}, "Expected nan but got True"),
    "bool and two": lambda: (True, 2, {}, "not equal"),
    "bools": lambda: (True, False, tolerance(1), "Booleans mismatch"),
    "half": lambda: (T([1.9404296875]).half(), T([1.9423828125]).half(), {}, "0.00195312"),
    "bfloat16": lambda: (T([256.0]).bfloat16(), T([-1.0]).bfloat16(), tolerance(256), ": 257 "),
    "infinity by casting": lambda: (T([100000]), T([inf]).half(), LOOSE_DTYPE, "100000 vs inf"),
    "infinity": lambda: (T([1.0]), T([inf]), tolerance(inf, inf), "Infinity mismatches: 1"),
    "NaN": lambda: (*[torch.full((9999,), nan).half()] * 2, {"equal_nan": False}, "NaN mismatches"),
    "the same NaN": lambda: ([nan], [nan], {"equal_nan": False}, "At index 0"),
    "meta": lambda: (torch.empty(2, device="meta"), torch.ones(2), {}, "Nothing was compared"),
    "meta and number": lambda: (torch.empty((), device="meta"), 1, {}, "Nothing was compared"),
    "meta and list": lambda: ([1], torch.empty(1, device="meta"), {}, "Nothing was compared"),
    "meta and array": lambda: (np.ones(1, "f"), torch.empty(1, device="meta"), {}, "Nothing was"),
    "sparse sums": lambda: (repeated([1e7, -1e7]), repeated([1e7 + 10, -1e7]), {}, "0 vs 10"),
    "huge sparse": lambda: (huge_sparse(1.0), huge_sparse(2.0), {}, "at index (5, 7, 9)"),
    "jagged rows": lambda: (jagged(1, 2), jagged(2, 1), {}, "'shape'"),
    "jagged values": lambda: (jagged(1, 2), jagged(1, 2) + 1, {}, "At index 1"),
    "quantized": lambda: (quantized([1.0] * 99), quantized([2.0] * 99), {}, "Quantized"),
    "packed bits": lambda: (bits(1, 2), bits(1, 3), tolerance(5), "bits of tensor-likes"),
    "mask": lambda: (np.ma.array([1, 2], mask=[0, 1]), np.array([1, 2]), {}, "masks do not match"),
    "masked number": lambda: (np.ma.masked, 0, {}, "masked"),
    "shape": lambda: (torch.ones(2), torch.ones(1, 2), {}, "'shape'"),
    "empty shape": lambda: (np.ones((0, 2)), np.ones((0, 3)), {}, "'shape'"),
    "dtype": lambda: (torch.ones(2), np.ones(2), {}, "torch.float32 != torch.float64"),
    "stride": lambda: (torch.eye(2), torch.eye(2).T, {"exact_stride": True}, "'stride()'"),
    "layout": lambda: (T([1]), T([1]).to_sparse(), {"exact_layout": True}, "'layout'"),
    "coalesced": lambda: (
        repeated([1, 1]),
        repeated([1, 1]).coalesce(),
        {"exact_is_coalesced": True},
        "is_coalesced",
    ),
    "dataclass": lambda: ([Output(T(1))], [Output(T(2))], {}, "At index 0, field 'logits'."),
    "dataclass with more state": lambda: (Layer(2), Layer(2), {}, "Object comparison failed"),
    "array and None": lambda: (np.ones(3), None, {}, "!= None"),
    "jagged meta": lambda: (jagged(1, 2).to("meta"), jagged(2, 2).to("meta"), {}, "shape"),
    "a sign that a cast drops": lambda: (
        T([1.0]).to(torch.float8_e8m0fnu),
        -1.0,
        {},
        "difference: 2",
    ),
    "arrays in a list": lambda: (T([[1.0]]).half(), [np.array([1.0004])], tolerance(0), "1.0004"),
    "mask in a list": lambda: (T([[1, 2]]), [np.ma.array([1, 2], mask=[0, 1])], {}, "masks"),
    "date and number": lambda: (np.array([5], "M8[ns]"), np.array([5]), {}, "'dtype'"),
    "greatest past float32": lambda: (
        T([3e38] * 9 + [3.4e38]),
        -T([3e38] * 9 + [3.4e38]),
        {},
        "6.8e+38",
    ),
    "length": lambda: ([1], [1, 2], {}, "1 != 2"),
    "keys": lambda: ({"a": 1}, {2: 1}, {}, "Missing keys in the actual mapping: [2]"),
    "cycle": lambda: (cycle(1), cycle(2), {}, "At index 0."),
    "text": lambda: ("ab", "ac", {}, "'ab' != 'ac'"),
    "long text": lambda: ("line\n" * 99 + "one", "line\n" * 99 + "two", {}, "-two\n+one"),
    "text and letters": lambda: ("ab", ["a", "b"], {}, "<class 'str'> and <class 'list'>"),
    "bytes": lambda: (b"a", b"b", tolerance(5), "b'a' != b'b'"),
    "set": lambda: ({1, 2}, {2, 3}, {}, "Only in the expected set: {3}"),
    "None": lambda: (T([1, 2]), None, {}, "!= None"),
}

WRAPPERS = [lambda x: x, lambda x: {"a": [(x,)]}]


@pytest.mark.parametrize("wrap", WRAPPERS, ids=["bare", "nested"])
@pytest.mark.parametrize("name", MATCHES)
def test_match(name, wrap):
    actual, expected, options = MATCHES[name]()
    case.assertEqual(wrap(actual), wrap(expected), **options)
    with pytest.raises(AssertionError, match="expected to differ"):
        case.assertNotEqual(wrap(actual), wrap(expected), **options)


@pytest.mark.parametrize("name", MISMATCHES)
def test_mismatch(name):
    actual, expected, options, text = MISMATCHES[name]()
    assert text in message(actual, expected, **options)
    case.assertNotEqual({"a": [actual]}, {"a": [expected]}, **options)


def message(*args, **options):
    with pytest.raises(AssertionError) as caught:
        case.assertEqual(*args, **options)
    return str(caught.value)


def test_a_failure_gives_the_place_the_pattern_and_the_tolerance():
    expected = torch.full((2, 11), 2.0)
    actual = expected.clone()
    actual[:, 8:] = 2.5
    actual[1, 10] = -0.401872
    case.assertExpectedInline(
        message({"logits": [actual]}, {"logits": [expected]}, "my note"),
        """\
Tensor-likes are not close!  At key 'logits', index 0.
Mismatched elements: 6 / 22 (27.3%), all in the last 3 positions of dim 1
Greatest absolute difference: 2.40187 at index (1, 10) (up to 1e-05 allowed): -0.401872 vs 2
Greatest relative difference: 1.20094 at index (1, 10) (up to 1.3e-06 allowed)
Tolerance: the float32 default.
my note""",
    )


@pytest.mark.parametrize("rows", [1, 50, 40_000])
def test_a_nan_is_counted_apart(rows):
    text = message(T([nan, 100, inf]).repeat(rows, 1), torch.ones(rows, 3))
    assert "difference: 99 at index (0, 1) (up to 1e-05 allowed): 100 vs 1\n" in text
    assert f"NaN mismatches: {rows}, one at index (0, 0): nan vs 1" in text
    assert f"Infinity mismatches: {rows}, one at index (0, 2): inf vs 1" in text


@pytest.mark.parametrize(
    ("where", "pattern"),
    [
        (np.s_[:, 7], "all at position 7 of dim 1"),
        (np.s_[:3], "all in the first 3 positions of dim 0"),
        (
            np.s_[250:260, -2:],
            "in positions 250 to 259 of dim 0 and in the last 2 positions of dim 1",
        ),
    ],
)
def test_the_pattern_holds_across_blocks(where, pattern):
    actual = torch.zeros(400, 600).T
    actual[where] = 1
    assert pattern in message(actual, torch.zeros(600, 400))


def test_values_that_look_alike_are_shown_in_full():
    assert "1.0 vs 1.000000001" in message(np.ones(1), np.ones(1) + 1e-9, **tolerance(0))


def test_wrong_leaves_are_reported_in_order_and_the_rest_counted():
    text = message({"z": 1, "a": 2}, {"a": 0, "z": 0})
    assert 0 < text.index("key 'z'") < text.index("key 'a'")
    assert message([1] * 25, [2] * 25).endswith("and 15 more, of 25 mismatches in all.")


def test_forms_of_msg():
    assert message(1, 2, lambda diagnosis: diagnosis[:7] + "!") == "Scalars!"
    terse = devtest.TestCase()
    terse.longMessage = False
    with pytest.raises(AssertionError, match=r"^mine$"):
        terse.assertEqual(1, 2, "mine")


@pytest.mark.parametrize("options", [tolerance(-1), tolerance(0, nan), {"atol": 1}, {"rtol": 1}])
@pytest.mark.parametrize("check", [case.assertEqual, case.assertNotEqual, devtest.assert_close])
def test_a_bad_tolerance_is_refused_before_comparing(check, options):
    with pytest.raises(ValueError, match="tol"):
        check(1, 1, **options)


@pytest.mark.parametrize("check", [case.assertEqual, case.assertNotEqual])
def test_a_number_against_many_elements_is_refused(check):
    with pytest.raises(ValueError, match="single element"):
        check(torch.zeros(3), 0)


def test_excessive_nesting_is_refused():
    deep = []
    for _ in range(5000):
        deep = [deep]
    with pytest.raises(ValueError, match="nested more than"):
        case.assertEqual(deep, [deep[0]])


def test_any_thread_may_compare():
    texts = []
    thread = threading.Thread(target=lambda: texts.append(message(T([1.0]), T([2.0]))))
    thread.start()
    thread.join()
    assert "not close" in texts[0]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_comparing_leaves_the_inputs_as_they_were(dtype):
    actual, expected = torch.zeros(5000, dtype=dtype), torch.ones(5000, dtype=dtype)
    message(actual, expected)
    assert actual._version == 0
    assert actual.resize_(10_000).numel() == expected.resize_(10_000).numel()


@pytest.mark.parametrize("dtype", ["f2", "f4", "c16", "i8", ">f4"])
def test_memory_is_bounded(dtype):
    actual, expected = np.zeros((2000, 2000), dtype).T, np.ones((2000, 2000), dtype)[::-1]
    tracemalloc.start()
    try:
        message(actual, expected)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 8 * 2**20


@pytest.mark.parametrize("size", [3, 5000])
def test_modes_and_transforms_do_not_disturb_a_verdict(size):
    ones, twos = torch.ones(size).half(), torch.full((size,), 2).half()

    def check(x):
        case.assertEqual([x, x, x], [ones, np.ones(size, "f2"), [1] * size])
        assert f"{size} / {size}" in message(x, twos)
        return x.sum()

    for scope in (
        FakeTensorMode(),
        torch.device("meta"),
        torch.autocast("cpu"),
        torch.inference_mode(),
    ):
        with scope:
            case.assertEqual(ones, ones)
            assert f"{size} / {size}" in message(ones, twos)
    torch.func.grad(check)(ones)


class Wrapper(torch.Tensor):
    """A subclass with no storage of its own."""

    def __new__(cls, inner):
        return cls._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype)

    def __init__(self, inner):
        self.inner = inner

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        args, kwargs = tree_map_only(cls, lambda x: x.inner, (args, kwargs or {}))
        return tree_map_only(torch.Tensor, cls, func(*args, **kwargs))


class Packed(Wrapper):
    """Like a quantized weight, it supports no arithmetic."""

    def __tensor_flatten__(self):
        return ["inner"], None

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        raise NotImplementedError(func)


class Passive(torch.Tensor):
    pass


@pytest.mark.parametrize("make", [Wrapper, Packed, lambda x: x.as_subclass(Passive)])
@pytest.mark.parametrize("size", [3, 5000])
def test_subclasses(make, size):
    values = torch.arange(float(size))
    case.assertEqual(make(values), make(values + 1e-6))
    assert f"{size} / {size}" in message(make(values), make(values + 1))


def test_a_device_is_read_once_for_a_whole_container():
    device_types()["lazy"].set_up()
    expected = {
        "long": torch.linspace(0, 1, 1_500_000),
        "special": T([nan, inf, 1]).half(),
        "whole": torch.arange(5),
    }
    actual = {name: (value * (1 + 2e-7)).to(value.dtype) for name, value in expected.items()}
    actual, expected = ({k: v.to("lazy") for k, v in side.items()} for side in (actual, expected))
    reads, item = [], torch.Tensor.item
    with mock.patch.object(torch.Tensor, "item", lambda self: reads.append(self) or item(self)):
        case.assertEqual(actual, expected)
    assert len(reads) == 1
    wrong = actual | {"whole": T([0, 1, 2, 3, 9]).to("lazy")}
    assert "At key 'whole'.\nMismatched elements: 1 / 5" in message(wrong, expected)
    assert "'device'" in message(actual["whole"], torch.arange(5), exact_device=True)
    case.assertEqual(actual["whole"], torch.arange(5))


def test_a_compiled_function_may_compare():
    @torch.compile(backend="eager")
    def check(x):
        case.assertEqual(x, x + 1e-6)
        devtest.assert_close(x, x + 1e-6)
        case.assertNotEqual(x, x + 1)
        return x + 1

    assert check(torch.ones(5000)).sum() == 10_000


def test_an_error_in_comparing_is_not_a_mismatch():
    class Touchy:
        def __eq__(self, other):
            raise AssertionError("not here")

    freed = torch.ones(3)
    freed.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="not here"):
        case.assertNotEqual(Touchy(), 1)
    with pytest.raises(ValueError, match="freed"):
        case.assertNotEqual(freed, torch.ones(3))
