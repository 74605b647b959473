"""The algorithms of Triton's tutorials, against the same computations in float64 on the CPU."""

import pytest
import torch
from torch.nn import functional

pytest.importorskip("triton")

from sim.triton import tutorial_kernels

pytestmark = pytest.mark.parametrize(
    "dtype", [torch.float32, torch.float16, torch.bfloat16], ids=["float32", "float16", "bfloat16"]
)


def random_tensors(dtype, *shapes):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator).to(dtype) for shape in shapes]


def assert_rounded(actual, expected, noise):
    """Allow half an ulp, so that truncation fails, and `noise` for the float32 steps before."""
    info = torch.finfo(actual.dtype)
    ulp = info.eps * expected.abs().clamp(min=info.tiny).log2().floor().exp2()
    assert actual.shape == expected.shape
    assert ((actual.cpu().double() - expected).abs() - ulp / 2 - noise).max() <= 0


def output_and_gradients(function, inputs, grad, target):
    inputs = [x.to(target).detach().requires_grad_() for x in inputs]
    output = function(*inputs)
    return output.detach(), *torch.autograd.grad(output, inputs, grad.to(target))


def test_add(device, dtype):
    left, right = random_tensors(dtype, 2500, 2500)
    actual = tutorial_kernels.add(left.to(device), right.to(device))
    assert_rounded(actual, left.double() + right.double(), 0)


@pytest.mark.parametrize("max_programs", [None, 3])
def test_softmax(device, dtype, max_programs):
    assert tutorial_kernels.has_driver()
    (x,) = random_tensors(dtype, (11, 200))
    actual = tutorial_kernels.softmax(x.to(device)[:, :181], max_programs)
    expected = x[:, :181].double().softmax(1)
    assert_rounded(actual, expected, 1e-6 * expected)


@pytest.mark.parametrize("activation", ["", "leaky_relu"])
def test_matmul(device, dtype, activation):
    a, b = random_tensors(dtype, (75, 41), (67, 41))
    actual = tutorial_kernels.matmul(a.to(device), b.to(device).T, activation)
    expected = a.double() @ b.double().T
    assert_rounded(actual, functional.leaky_relu(expected) if activation else expected, 2e-5)
    assert tutorial_kernels.matmul_kernel.best_config in tutorial_kernels.matmul_kernel.configs


def test_dropout(device, dtype):
    (x,) = random_tensors(dtype, 1500)
    actual = tutorial_kernels.dropout(x.to(device), 0.3, seed=7).cpu()
    kept = actual != 0
    assert kept.double().mean().item() == pytest.approx(0.7, abs=0.04)
    assert_rounded(actual, kept * x.double() / 0.7, 3e-7 * x.double().abs())
    # The mask depends on the seed and the index, and not on the block size.
    assert torch.equal(tutorial_kernels.dropout(x.to(device), 0.3, 7, block=2048).cpu(), actual)
    kept_again = tutorial_kernels.dropout(x.to(device), 0.3, seed=8).cpu() != 0
    assert (kept & kept_again).double().mean().item() == pytest.approx(0.49, abs=0.04)


def test_layer_norm(device, dtype):
    def reference(x, weight, bias):
        return functional.layer_norm(x, weight.shape, weight, bias)

    *inputs, grad = random_tensors(dtype, (12, 150), 150, 150, (12, 150))
    actual = output_and_gradients(tutorial_kernels.layer_norm, inputs, grad, device)
    expected = output_and_gradients(reference, inputs, grad, torch.float64)
    for result, exact in zip(actual, expected, strict=True):
        assert_rounded(result, exact, 4e-6)


@pytest.mark.parametrize(("causal", "host_descriptors"), [(False, True), (True, False)])
def test_attention(device, dtype, causal, host_descriptors):
    def flash(q, k, v):
        return tutorial_kernels.attention(q, k, v, causal, host_descriptors)

    def reference(q, k, v):
        return functional.scaled_dot_product_attention(q, k, v, is_causal=causal)

    *inputs, grad = random_tensors(dtype, *[(2, 71, 16)] * 4)
    actual = output_and_gradients(flash, inputs, grad, device)
    expected = output_and_gradients(reference, inputs, grad, torch.float64)
    eps = max(torch.finfo(dtype).eps, 2e-6)
    for result, exact in zip(actual, expected, strict=True):
        assert_rounded(result, exact, eps * exact.abs().max())
        # The weights are rounded too, which hides truncation in any one element. It still
        # shrinks the whole result, by about eps / 3 each time.
        shrinkage = 1 - (result.cpu().double() * exact).sum() / exact.square().sum()
        assert abs(shrinkage) < eps / 8
