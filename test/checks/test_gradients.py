import pytest
import torch
from torch.autograd.gradcheck import GradcheckError

from devtest import gradcheck, gradgradcheck, make_tensor


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def variable(*shape, dtype=torch.float64):
    return make_tensor(shape, "cpu", dtype, low=-1, high=1, requires_grad=True)


def identity_with(backward):
    class Identity(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.clone()

        @staticmethod
        def backward(ctx, grad):
            return None if grad is None else backward(grad)

    return Identity.apply


reversing = identity_with(lambda grad: grad.flip(0))


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128], ids=str)
def test_a_reversed_gradient_fails_though_torchs_fast_mode_passes_it(dtype):
    x = variable(10_000, dtype=dtype)
    before = x.detach().clone()
    assert torch.autograd.gradcheck(reversing, x, fast_mode=True)
    with pytest.raises(GradcheckError, match=r"output 0 at index \(\d+,\).* input 0 at index"):
        gradcheck(reversing, x)
    assert gradcheck(reversing, x, raise_exception=False) is False
    assert torch.equal(x, before) and x.grad is None


def test_the_one_wrong_entry_is_named():
    scale = torch.ones(100, 100, dtype=torch.float64)
    scale[17, 42] = 1.5
    wrong = identity_with(lambda grad: grad * scale)
    with pytest.raises(GradcheckError) as caught:
        gradcheck(lambda a, n, b: (a * n, wrong(b)), (variable(3), 2, variable(100, 100)))
    assert str(caught.value) == (
        "Jacobian mismatch for output 1 at index (17, 42) with respect to input 2 at index "
        "(17, 42): autograd gives 1.5, but finite differences give 1."
    )


def test_a_reversed_second_derivative_fails():
    fn, x = identity_with(reversing), variable(10_000)
    assert gradcheck(fn, x)
    assert gradgradcheck(fn, x, raise_exception=False) is False


def test_an_input_reached_through_a_closure_is_checked():
    x = variable(10_000)
    assert gradcheck(lambda _: x.sin(), x)
    assert not gradcheck(lambda _: reversing(x), x, raise_exception=False)


@pytest.mark.parametrize(
    "fn",
    [
        torch.relu,
        torch.abs,
        lambda x: x.sort().values,
        lambda x: x[x > 0],
        lambda x: x + 1e-11 * torch.rand_like(x),
        lambda x: x + 1e5,
    ],
    ids=["relu", "abs", "ties", "changing shape", "noise", "cancellation"],
)
def test_kinks_and_noise_raise_no_alarm(fn, monkeypatch):
    monkeypatch.setattr(torch.autograd, "gradcheck", lambda *args, **kwargs: True)
    x = variable(1000)
    x.data[:3] = 0
    assert gradcheck(fn, x)


def test_the_generator_ends_as_after_torchs_check():
    def noisy(x):
        return x.sin() + 0 * torch.rand(())

    x, states = variable(5), []
    for check in (torch.autograd.gradgradcheck, gradgradcheck):
        torch.manual_seed(1)
        assert check(noisy, x, fast_mode=True, check_batched_grad=False)
        states.append(torch.get_rng_state())
    assert torch.equal(*states)


def test_inputs_and_outputs_that_the_further_check_leaves_to_torch():
    sparse = variable(2, 2).detach().to_sparse().requires_grad_()
    assert gradcheck(torch.Tensor.to_dense, sparse, masked=True, check_batched_grad=False)
    assert gradcheck(torch.argsort, variable(4))
    assert gradgradcheck(lambda x, unused: x.sum(), (variable(4), variable(0)))


def test_defaults(monkeypatch):
    seen = []
    monkeypatch.setattr(torch.autograd, "gradcheck", lambda fn, inputs, **k: seen.append(k))
    gradcheck(abs, (), fast_mode=None)
    monkeypatch.setenv("PYTORCH_TEST_WITH_SLOW_GRADCHECK", "1")
    gradcheck(abs, (), check_batched_grad=False)
    assert seen == [
        {"fast_mode": True, "check_batched_grad": True},
        {"fast_mode": False, "check_batched_grad": False},
    ]


def test_a_complex_input_may_follow_an_odd_number_of_real_values():
    for size in (1, 4, 64):
        inputs = variable(1), variable(size, dtype=torch.complex128)
        assert gradcheck(torch.mul, inputs) and gradgradcheck(torch.mul, inputs)
