"""Comparing the tensors that stand in for real ones while torch traces a program."""

import numpy as np
import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch._subclasses.functional_tensor import FunctionalTensor, FunctionalTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing._internal.two_tensor import TwoTensor

import devtest

case = devtest.TestCase()

FRONTS = [
    case.assertEqual,
    case.assertNotEqual,
    case._compareTensors,
    devtest.assert_close,
    devtest.assert_accurate,
]


def under_fake_mode(function):
    with FakeTensorMode():
        function(torch.ones(3))


def after_fake_mode(function):
    function(FakeTensorMode().from_tensor(torch.ones(3)))


def under_export(function):
    class Module(torch.nn.Module):
        def forward(self, x):
            function(x)
            return x

    torch.export.export(Module(), (torch.ones(3),))


def under_make_fx(function):
    make_fx(function, tracing_mode="symbolic")(torch.ones(3))


def inside_a_subclass(function):
    after_fake_mode(lambda x: function(TwoTensor(x, x.clone())))


@pytest.mark.parametrize("check", FRONTS)
@pytest.mark.parametrize(
    "trace", [under_fake_mode, after_fake_mode, under_export, under_make_fx, inside_a_subclass]
)
def test_fake_tensors_raise_an_error(trace, check):
    with pytest.raises((RuntimeError, devtest.UsageError), match=r"no values|cannot be read"):
        trace(lambda x: check(x, x * 0))


@pytest.mark.parametrize("check", [case.assertEqual, case.assertNotEqual])
@pytest.mark.parametrize("other", [torch.ones(1), np.ones(1, "f"), [1.0], 1.0], ids=type)
def test_a_fake_tensor_against_data_raises_an_error(check, other):
    fake = FakeTensorMode().from_tensor(torch.ones(1))
    for pair in ((fake, other), ({"a": [other]}, {"a": [fake]})):
        with pytest.raises(RuntimeError, match="fake tensor has no values"):
            check(*pair)


def test_what_is_known_of_fake_tensors_is_compared():
    with FakeTensorMode():
        case.assertNotEqual(torch.ones(3), torch.ones(4))
        case.assertEqual(torch.ones(0, 2), torch.zeros(0, 2))
        case.assertEqual(torch.ones(3), torch.zeros(3, device="meta"))
        two = torch.tensor([1.0]) + 1  # torch keeps the value of a small constant.
        case.assertEqual([two, two, two], [torch.tensor([2.0]), [2], 2])
        case.assertNotEqual(two, torch.tensor([3.0]))


def test_real_tensors_are_judged_for_accuracy_under_a_mode():
    right, wrong, exact = torch.ones(9), torch.zeros(9), torch.ones(9).double()
    with FakeTensorMode():
        devtest.assert_accurate(right, exact)
        with pytest.raises(AssertionError, match="not as accurate"):
            devtest.assert_accurate(wrong, exact)


def test_functional_tensors_are_compared_with_their_pending_writes():
    ones = torch.ones(3)
    with FunctionalTensorMode():
        x = FunctionalTensor.to_functional(ones)
        before, view = x.clone(), x.view(3)
        x.add_(1)
        case.assertEqual(view, [2, 2, 2])
        case.assertNotEqual(view, before)
