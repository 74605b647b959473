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
        {"fast_mode": True, "check_batched_grad": True, "raise_exception": True},
        {"fast_mode": False, "check_batched_grad": False},
    ]


def test_a_complex_input_may_follow_an_odd_number_of_real_values():
    for size in (1, 4, 64):
        inputs = variable(1), variable(size, dtype=torch.complex128)
        assert gradcheck(torch.mul, inputs) and gradgradcheck(torch.mul, inputs)


def linear(true, claimed):
    """Return ``true @ x``, with the backward of ``claimed @ x``."""
    return lambda x: true @ x.detach() + claimed @ (x - x.detach())


def nudged(true, position, share):
    claimed = true.clone()
    claimed.view(-1)[position] += share * (1e-5 + 1e-3 * true.flatten()[position].abs())
    return claimed


MUTANTS = {
    "none": lambda j: j,
    "largest within": lambda j: nudged(j, j.abs().argmax(), 0.9),
    "largest beyond": lambda j: nudged(j, j.abs().argmax(), 1.1),
    "smallest within": lambda j: nudged(j, j.abs().argmin(), 0.9),
    "smallest beyond": lambda j: nudged(j, j.abs().argmin(), -1.1),
    "NaN": lambda j: nudged(j, 17, torch.nan),
    "permuted": lambda j: j.roll(1, 1),
    "conjugated": lambda j: j.conj(),
    "negated": lambda j: -j,
    "scaled within": lambda j: j * 1.0009,
    "beyond, among errors within": lambda j: nudged(j, j.abs().argmin(), 0.7) + 5e-4 * j + 5e-6,
    "scaled beyond": lambda j: j * 1.002,
}


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128], ids=str)
@pytest.mark.parametrize("mutant", MUTANTS)
def test_the_result_matches_the_exhaustive_mode(mutant, dtype):
    inputs = variable(3, dtype=dtype), variable(12, dtype=dtype)
    dense = torch.randn(12, 12, dtype=dtype)
    for true in (dense, dense * 1e-3, (dense[0] * torch.logspace(-3, 3, 12)).diag()):
        faulty = linear(true, MUTANTS[mutant](true))

        def fn(x, y, faulty=faulty):
            return x.exp(), faulty(y) + x.sum()

        expected = torch.autograd.gradcheck(fn, inputs, raise_exception=False)
        assert gradcheck(fn, inputs, raise_exception=False) is expected


@pytest.mark.parametrize("backward", [torch.clone, torch.neg, lambda grad: grad * torch.nan])
def test_the_jacobian_is_never_built(backward):
    calls = []

    def fn(x):
        calls.append(None)
        return identity_with(backward)(x)

    assert gradcheck(fn, variable(1000), raise_exception=False) is (backward is torch.clone)
    assert len(calls) < 50


def test_a_false_alarm_of_torchs_fast_mode_is_dropped():
    def fn(x):  # Each step along one axis is harmless, and one along all three is not.
        return 1e13 * x[0] * x[1] * x[2]

    x = torch.zeros(3, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(fn, x)
    assert not torch.autograd.gradcheck(fn, x, fast_mode=True, raise_exception=False)
    assert gradcheck(fn, x)


def test_curvature_is_not_taken_for_a_kink():
    x = torch.zeros(1000, dtype=torch.float64, requires_grad=True)
    with pytest.raises(GradcheckError, match="autograd gives 2e-05"):
        gradcheck(lambda x: 100 * x * x + 2e-5 * (x - x.detach()), x)


def test_a_kink_does_not_hide_a_fault_elsewhere():
    x, scale = variable(1000), torch.ones(1000, dtype=torch.float64)
    x.data[0], x.data[700], scale[700] = 0, 0.5, 1.01
    with pytest.raises(GradcheckError, match=r"index \(700,\)"):
        gradcheck(lambda x: identity_with(lambda grad: grad * scale)(x).relu(), x)


def test_torch_explains_why_an_expanded_input_is_rejected():
    with pytest.raises(RuntimeError, match="stride 0"):
        gradcheck(torch.sin, variable(1).expand(3))


def test_given_cotangents_are_the_ones_checked():
    fn, x = identity_with(reversing), variable(1000)
    assert not gradgradcheck(fn, x, variable(1000), raise_exception=False)
    assert gradgradcheck(torch.sin, x, (variable(1000),))
