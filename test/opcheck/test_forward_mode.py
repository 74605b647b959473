"""OpSuite's check of forward-mode derivatives, on operators whose tangents are right or wrong."""

import math

import pytest
import torch
from opcheck.suites import outcome, samples_of

import devtest
from devtest import Defect, OpInfo, SampleInput, make_tensor
from devtest.opinfo.torch_adapter import TORCH_TESTS

DTYPES = [torch.float32, torch.float64, torch.complex64, torch.bfloat16, torch.float16]


def pairs(op, device, dtype, requires_grad, **kwargs):
    for shape in [(3, 4), (7,)]:
        x, y = (make_tensor(shape, device, dtype, requires_grad=requires_grad) for _ in range(2))
        yield SampleInput(x, y)


def right(x, y, dx, dy):
    return dx * y + x * dy


def product(jvp=right, backward=lambda x, y, g: (g * y.conj(), g * x.conj())):
    """Return ``x * y`` with the given derivatives."""

    class Product(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, y):
            ctx.save_for_backward(x, y)
            ctx.save_for_forward(x, y)
            return x * y

        @staticmethod
        def backward(ctx, grad):
            return backward(*ctx.saved_tensors, grad)

    if jvp:
        Product.jvp = staticmethod(lambda ctx, *tangents: jvp(*ctx.saved_tensors, *tangents))
    return lambda x, y: Product.apply(x, y)


def unary(forward, slope, forward_slope):
    """Return an elementwise function whose slope is given separately for each mode."""

    class Unary(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.x = x.detach().clone()
            return forward(x)

        backward = staticmethod(lambda ctx, grad: grad * slope(ctx.x))
        jvp = staticmethod(lambda ctx, tangent: tangent * forward_slope(ctx.x))

    return lambda x: Unary.apply(x)


def check(op, dtype=torch.float32, suite=None, **fields):
    usual = {"dtypes": [dtype], "sample_inputs_func": pairs, "supports_forward_ad": True}
    return outcome("forward_derivative", OpInfo("mine", op=op, **usual | fields), **suite or {})


def scaled(factor):
    return product(lambda *args: right(*args) * factor)


def without_last_element(*args):
    tangent = right(*args)
    tangent[(-1,) * tangent.ndim] = 0
    return tangent


def ignoring_strides(x, y, dx, dy):
    return right(x, y, dx.as_strided(dx.shape, dx.contiguous().stride()), dy)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_right_tangent_passes_and_a_wrong_factor_fails(dtype):
    assert check(product(), dtype, supports_fwgrad_bwgrad=True)[0] == "pass"
    kind, text = check(scaled(1.25 if dtype.itemsize == 2 else 1.001), dtype)
    assert kind == "fail" and "The tangent of output 0 is wrong" in text, text


BUGS = {
    "no formula": (product(None), "write supports_forward_ad=False"),
    "one element": (product(without_last_element), "at index (2, 3), as in reverse mode"),
    "NaN": (scaled(math.nan), "but got nan"),
    "dtype": (product(lambda *args: right(*args).double()), "has dtype torch.float64"),
    "shape": (product(lambda *args: right(*args).sum()), "it raises RuntimeError"),
    "one input": (
        product(lambda x, y, dx, dy: right(x, y, dx, dy) * dy.any()),
        "with a tangent only for x",
    ),
    "strides": (product(ignoring_strides), "with a non-contiguous tangent"),
    "second output": (lambda x, y: (x * 1e6, scaled(2)(x, y)), "tangent of output 1 is wrong"),
    "tiny values": (lambda x, y: scaled(2)(x, y) * 1e-12, "tangent of output 0 is wrong"),
    "no tangent": (
        lambda x, y: torch.autograd.forward_ad.unpack_dual(x * y).primal,
        "output 0 gets none",
    ),
}


@pytest.mark.parametrize(("op", "words"), BUGS.values(), ids=BUGS)
def test_each_bug_fails(op, words):
    kind, text = check(op)
    assert kind == "fail" and words in text and "Sample 0" in text, text


def test_a_conjugated_tangent_fails():
    op = product(lambda x, y, dx, dy: right(x, y, dx.conj(), dy))
    assert check(op, torch.complex64)[0] == "fail"


@pytest.mark.parametrize("jvp", [None, lambda *args: 2 * right(*args)], ids=["missing", "wrong"])
def test_the_backward_is_checked_only_if_it_is_declared(jvp):
    op = product(backward=lambda x, y, g: (product(jvp)(g, y), g * x))
    assert check(op)[0] == "pass"
    kind, text = check(op, supports_fwgrad_bwgrad=True)
    assert kind == "fail" and "the backward of mine" in text, text
    known = Defect("known", match="mine", derivative=2)
    assert check(op, supports_fwgrad_bwgrad=True, defects=[known])[0] == "xfail"
    assert check(product(jvp), supports_fwgrad_bwgrad=True, defects=[known])[0] == "fail"


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_the_modes_may_differ_at_a_kink(dtype):
    relu = unary(torch.relu, lambda x: x > 0, lambda x: x >= 0)
    at_zero = samples_of(torch.tensor([0.0, 0, 1, -1]))
    assert check(relu, dtype, sample_inputs_func=at_zero)[0] == "pass"


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_the_modes_may_break_a_tie_differently(dtype):
    def largest(x):
        is_dual = torch.autograd.forward_ad.unpack_dual(x).tangent is not None
        return x.amax(1) if is_dual else x.max(1).values

    tied = samples_of(torch.ones(5, 3), torch.ones(20, 500))
    assert check(largest, dtype, sample_inputs_func=tied)[0] == "pass"


def test_outputs_that_are_not_finite_do_not_hide_the_others():
    inputs = samples_of(torch.tensor([-1.0, 2, 3]))
    assert check(torch.log, sample_inputs_func=inputs)[0] == "pass"
    wrong = unary(torch.log, torch.reciprocal, torch.ones_like)
    assert check(wrong, sample_inputs_func=inputs)[0] == "fail"


@pytest.mark.parametrize("values", [[], [math.nan]], ids=str)
def test_it_is_a_skip_if_nothing_was_compared(values):
    kind, text = check(torch.sin, sample_inputs_func=samples_of(torch.tensor(values)))
    assert kind == "skip" and "no forward derivative could be compared" in text


def test_without_a_backward_it_must_still_run():
    kind, text = check(product(), supports_autograd=False)
    assert kind == "skip" and "it has no backward" in text
    assert check(product(None), supports_autograd=False)[0] == "fail"


def test_on_an_unverified_device_only_a_missing_derivative_is_a_skip():
    for name in ("no formula", "no tangent"):
        kind, text = check(BUGS[name][0], dtypes_verified_on=[])
        assert kind == "skip" and text.startswith("Unsupported: "), text
    assert check(scaled(2), dtypes_verified_on=[])[0] == "fail"


def test_slack_and_overrides_allow_an_approximation():
    override = devtest.toleranceOverride({torch.float32: devtest.tol(1e-2, 1e-2)})
    assert check(scaled(1.001), suite={"slack": 1000})[0] == "pass"
    assert check(scaled(1.001), decorators=[override])[0] == "pass"
    assert check(scaled(2), decorators=[override])[0] == "fail"


def test_every_test_has_its_counterparts_in_torch():
    assert set(TORCH_TESTS) == {name for name in vars(devtest.OpSuite) if name.startswith("test_")}
