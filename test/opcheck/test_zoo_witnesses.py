"""The zoo's bugs are real and its correct kernels are correct, verified without check_op."""

import math

import numpy as np
import pytest
import torch
from torch._subclasses import FakeTensorMode
from zoo import CASES
from zoo.kit import randn, spread

TOLERANCE = {torch.float16: 2e-3, torch.bfloat16: 1e-2, torch.float32: 3e-5, torch.float64: 1e-11}
BUGS = [pytest.param(case, id=case.name) for case in CASES if case.is_bug]
CORRECT = [pytest.param(case, id=case.name) for case in CASES if not case.is_bug]


def on_floats(change, args):
    return [change(a) if torch.is_tensor(a) and a.is_floating_point() else a for a in args]


def close(actual, exact):
    tolerance = TOLERANCE[actual.dtype]
    scale = float(exact.detach().nan_to_num(0, 0, 0).abs().max()) if exact.numel() else 0
    exact = exact.to(actual.dtype).double()
    return actual.shape == exact.shape and torch.allclose(
        actual.double(), exact, rtol=0, atol=tolerance * max(scale, 1e-3), equal_nan=True
    )


def value(case, args):
    arrays = [a.numpy() if torch.is_tensor(a) else a for a in on_floats(torch.Tensor.double, args)]
    with np.errstate(all="ignore"):
        return close(case.op(*args), torch.as_tensor(case.ref(*arrays)))


def derivatives(op, args, dtype, second):
    args = on_floats(lambda t: t.detach().requires_grad_(), args)
    leaves = [a for a in args if torch.is_tensor(a) and a.requires_grad]
    out = op(*args)
    seed = spread(randn(*out.shape, dtype=dtype, seed=7).to(out.dtype))
    grads = torch.autograd.grad(out, leaves, seed, create_graph=second)
    if second:
        return torch.autograd.grad(sum(g.square().sum() for g in grads), leaves[0])
    return grads


def grad(case, args, second=False):
    wide, dtype = on_floats(torch.Tensor.double, args), args[0].dtype
    exact = derivatives(case.kernel.cases[0].op, wide, dtype, second)
    return all(map(close, derivatives(case.op, args, dtype, second), exact))


def gradgrad(case, args):
    return grad(case, args, second=True)


def mutation(case, args):
    copies = on_floats(lambda t: t.clone().requires_grad_(), args)
    out = case.op(*copies)
    seed = torch.ones_like(out)
    out.backward(seed)
    return bool((seed == 1).all()) and torch.equal(copies[0], args[0])


def fake(case, args):
    real = case.op(*args)
    with FakeTensorMode() as mode:
        faked = case.op(*(mode.from_tensor(a) if torch.is_tensor(a) else a for a in args))
    return (real.shape, real.stride()) == (faked.shape, faked.stride())


HOLDS = {check.__name__: check for check in (value, grad, gradgrad, mutation, fake)}


def awkward(args):
    yield args
    for scale in (0, 1e-6, 100):
        yield [args[0] * scale, *args[1:]]
    for special in (math.nan, math.inf, -math.inf):
        yield [args[0].masked_fill(args[0] > 1.5, special), *args[1:]]
    for length in (0, 1, 3):
        for size in set(args[0].shape):
            yield [
                a[tuple(slice(length if n == size else n) for n in a.shape)].contiguous()
                if torch.is_tensor(a)
                else a
                for a in args
            ]


@pytest.mark.parametrize("case", BUGS)
def test_a_bug_shows_on_its_witness(case):
    holds, unplanted = HOLDS[case.shows], case.kernel.cases[1]
    assert case.valid(*case.witness())
    assert holds(unplanted, case.witness())
    assert not holds(case, case.witness())


@pytest.mark.parametrize("case", BUGS)
def test_a_bug_is_hidden_from_the_samples(case):
    assert all(value(case, args) for args in case.samples("cpu", torch.float32))


@pytest.mark.parametrize("case", CORRECT)
def test_a_correct_kernel_matches_the_reference(case):
    inputs = [a for t in case.dtypes for args in case.samples("cpu", t) for a in awkward(args)]
    for bug in case.kernel.cases[3:]:
        inputs.append([a.contiguous() if torch.is_tensor(a) else a for a in bug.witness()])
    for args in inputs:
        assert not case.valid(*args) or value(case, args), args


@pytest.mark.parametrize("case", CORRECT)
def test_a_correct_kernel_has_the_right_gradient_or_none(case):
    for args in case.samples("cpu", torch.float64):
        try:
            assert grad(case, args)
        except RuntimeError as error:
            assert "no autograd formula" in str(error)


@pytest.mark.parametrize("case", CORRECT)
def test_a_correct_kernel_reads_strides_or_refuses_them(case):
    for args in case.samples("cpu", torch.float32):
        try:
            assert value(case, [spread(a) if torch.is_tensor(a) else a for a in args])
        except RuntimeError as error:
            assert "must be contiguous" in str(error)
