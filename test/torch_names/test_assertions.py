import gc
from unittest import mock

import pytest
import torch
from harness import run

import devtest


class WrongSecondDerivative(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(ctx, gradient):
        (x,) = ctx.saved_tensors
        return gradient * 3 * x * x.detach()


@pytest.fixture
def x():
    return torch.tensor([0.5, 2.0], dtype=torch.float64, requires_grad=True)


def test_both_derivatives_are_checked(x):
    devtest._assertGradAndGradgradChecks(devtest.TestCase(), torch.sin, (x,))
    with pytest.raises(AssertionError, match="gradgradcheck failed"):
        devtest._assertGradAndGradgradChecks(
            devtest.TestCase(), WrongSecondDerivative.apply, (x,), raise_exception=False
        )


def test_outputs_and_gradients_are_compared(x):
    result, gradients = devtest.outs_and_grads(lambda x, n: {"a": x * n, "b": [x, n]}, (x, 2), [x])
    assert (result["a"].tolist(), gradients[0].tolist(), x.grad) == ([1, 4], [3, 3], None)
    test = devtest.TestCase()
    devtest.compare_equal_outs_and_grads(test, torch.square, lambda x: x * x, [x])
    for wrong, part in ((torch.neg, "outputs"), (lambda x: x * x.detach(), "gradients")):
        with pytest.raises(AssertionError, match=f"The {part} differ"):
            devtest.compare_equal_outs_and_grads(test, torch.square, wrong, [x])


OPERATORS = """
def samples(op, device, dtype, requires_grad, **kwargs):
    make = lambda *shape: torch.rand(shape, dtype=dtype).add(1).requires_grad_(requires_grad)
    yield devtest.SampleInput(make(2), kwargs={"other": make(2)})
    yield devtest.SampleInput(make(1), args=(make(3),), broadcasts_input=True)

def entry(name, op, **options):
    types = devtest.custom_types(torch.float64)
    return devtest.OpInfo(
        name, op=op, dtypes=types, sample_inputs_func=samples, check_batched_grad=False, **options
    )

OPS = [
    entry("mul", torch.mul),
    entry("first", lambda x, other: x * other.detach() + 0 * other),
    entry("second", lambda x, other: cube(x) * other),
    entry("flat", torch.mul, supports_autograd=False),
]

class T(devtest.TestGradients):
    @devtest.ops(OPS)
    def test_grad(self, device, dtype, op):
        self._skip_helper(op, device, dtype)
        self._grad_test_helper(device, dtype, op, op.get_op())
    @devtest.ops(OPS[:3:2])
    def test_gradgrad(self, device, dtype, op):
        self._check_helper(device, dtype, op, op.get_op(), "bwgrad_bwgrad")
    @devtest.ops(OPS[:1])
    def test_inplace(self, device, dtype, op):
        self._grad_test_helper(device, dtype, op, self._get_safe_inplace(op.get_inplace()))
    @devtest.ops(OPS[:1])
    def test_misspelt(self, device, dtype, op):
        self._check_helper(device, dtype, op, op.get_op(), "gradgrad")
devtest.instantiate_device_type_tests(T, globals())
"""


def test_the_gradients_of_an_operators_samples_are_checked():
    kinds = run(OPERATORS, cube=WrongSecondDerivative.apply).kinds
    assert {name[len("TCPU.test_") : -len("_cpu_float64")]: kinds[name] for name in kinds} == {
        **dict.fromkeys(["grad_mul", "grad_second", "gradgrad_mul", "inplace_mul"], "pass"),
        **dict.fromkeys(["grad_first", "gradgrad_second", "misspelt_mul"], "error"),
        "grad_flat": "skip",
    }


@pytest.mark.parametrize("layout", [torch.strided, torch.sparse_coo])
@pytest.mark.parametrize("check", ["do_test_dtypes", "do_test_empty_full"])
def test_torchs_factories_pass(check, layout):
    dtypes = devtest.get_all_math_dtypes("cpu")
    getattr(devtest, check)(devtest.TestCase(), dtypes, layout, torch.device("cpu"))


@pytest.mark.parametrize(
    ("check", "name", "wrong"),
    [
        ("do_test_dtypes", "zeros", lambda *args, **kwargs: torch.ones(2, 3)),
        ("do_test_empty_full", "empty_like", lambda x, **kwargs: x.new_empty(x.shape)),
        ("do_test_empty_full", "full_like", lambda x, value, **kw: torch.ones_like(x, **kw)),
    ],
)
def test_a_factory_that_ignores_an_argument_fails(check, name, wrong):
    with mock.patch.object(torch, name, wrong), pytest.raises(AssertionError):
        getattr(devtest, check)(
            devtest.TestCase(), [torch.float64], torch.strided, torch.device("cpu")
        )


@pytest.mark.parametrize(
    ("rows", "columns", "coalesced"),
    [([0, 1], [1, 0], True), ([1, 0], [0, 1], False), ([1, 1], [0, 0], False)],
)
def test_indices_are_coalesced_if_sorted_and_distinct(rows, columns, coalesced):
    tensor = torch.sparse_coo_tensor([rows, columns], [1, 2], check_invariants=True)
    assert devtest.is_coalesced_indices(tensor) is coalesced


def test_a_tensor_in_a_cycle_is_found_once():
    with (
        pytest.warns(UserWarning, match="1 tensors were found(?s:.*)referred to by: list"),
        devtest.check_leaked_tensors() as leaked,
    ):
        cycle = [torch.full((1,), 7)]
        cycle.append(cycle)
        del cycle
    assert [each.item() for each in leaked] == [7]
    with devtest.check_leaked_tensors() as leaked:
        torch.ones(1)
    assert (leaked, gc.get_debug()) == ([], 0)
