"""Operators and dtypes that only CUDA has, against the same computation in float64 on the CPU."""

import unittest

import pytest
import torch
from torch.nn import functional

from devtest import assert_close

pytestmark = pytest.mark.forked_with_sim("cuda:capability=9.0")


def test_half_precision_with_float32_results():
    x = torch.randn(4, 4).half()
    functions = [
        lambda x, dtype: x.softmax(1, dtype=dtype),
        lambda x, dtype: x.log_softmax(0, dtype=dtype),
        lambda x, dtype: x.sum(0, dtype=dtype),
        lambda x, dtype: torch.linalg.vector_norm(x, dim=0, dtype=dtype),
    ]
    for function in functions:
        results = []
        for given, dtype in ((x.cuda(), torch.float32), (x.double(), torch.float64)):
            y = function(given.requires_grad_(), dtype)
            results.append((y, *torch.autograd.grad(y.sin().sum(), given)))
        assert (results[0][0].dtype, results[0][1].dtype) == (torch.float32, torch.float16)
        assert_close(*results, check_device=False, check_dtype=False, rtol=2e-3, atol=1e-3)
    assert_close(torch.mm(x.cuda(), x.cuda(), torch.float32).cpu(), x.float() @ x.float())
    added = torch.addmm(x.cuda(), x.cuda(), x.cuda(), torch.float32, beta=2)
    assert_close(added.cpu(), 2 * x.float() + x.float() @ x.float())


def weight_gradient(function, weight, cotangent):
    weight = weight.clone().requires_grad_()
    return torch.autograd.grad(function(weight), weight, cotangent)[0]


def test_bfloat16_is_accumulated_in_float32_and_rounded_once():
    x, target = torch.randn(200, 1000).bfloat16(), torch.randint(1000, (200,))
    functions = [
        lambda x: x.log_softmax(1),
        lambda x: functional.nll_loss(x + 10, target.to(x.device), reduction="sum"),
        lambda x: x @ x.T,
        lambda x: weight_gradient(functional.silu, x, x),
        lambda x: weight_gradient(lambda w: functional.layer_norm(x, w.shape, w), x[0], x),
        lambda x: weight_gradient(lambda w: functional.embedding(x[:, 0].long() * 0, w), x[:1], x),
    ]
    x = x.add(10).sub(10)  # So that adding 10 is exact.
    for function in functions:
        assert torch.equal(function(x.cuda()).cpu(), function(x.float()).bfloat16())


def test_the_gradient_of_a_long_log_softmax_is_accurate():
    def gradient(x):
        target = torch.arange(4, device=x.device)
        loss = functional.cross_entropy(x.requires_grad_(), target, label_smoothing=0.2)
        return torch.autograd.grad(loss, x)[0]

    x = torch.randn(4, 32000)
    assert_close(gradient(x.cuda()).cpu().double(), gradient(x.double()), rtol=3e-6, atol=1e-11)


def test_dtypes_that_the_cpu_lacks():
    x = torch.randn(1, 1, 4, 4, 4).half()
    cases = [
        (lambda x: functional.avg_pool3d(x, 2), torch.float16),
        (lambda x: torch.fft.rfft(x), torch.complex32),
        (lambda x: torch.fft.irfft(torch.fft.rfft(x)), torch.float16),
        (lambda x: torch.complex(x, x).sin_(), torch.complex32),
    ]
    for function, dtype in cases:
        actual = function(x.cuda())
        assert actual.dtype is dtype
        expected = function(x.double())
        assert_close(actual.cpu().to(expected.dtype), expected, rtol=5e-3, atol=5e-3)
    assert torch.histc(torch.tensor([0, 1, 1]).cuda(), 2, 0, 1).tolist() == [1, 2]
    assert torch.eye(3, dtype=torch.bool).cuda().trace().item() == 3
    with pytest.raises(RuntimeError, match="powers of two"):
        torch.fft.rfft(x[..., :3].cuda())


def test_attention_with_masks_and_grouped_queries():
    query, key, mask = torch.randn(1, 4, 5, 8), torch.randn(1, 2, 5, 8), torch.rand(5, 5) < 0.7
    kinds = torch.nn.attention.SDPBackend
    for options in ({"is_causal": True}, {"attn_mask": mask, "scale": 0.1}):
        attend = functional.scaled_dot_product_attention
        expected = attend(query, key, key, enable_gqa=True, **options)
        options = {k: v.cuda() if torch.is_tensor(v) else v for k, v in options.items()}
        with torch.nn.attention.sdpa_kernel([kinds.FLASH_ATTENTION, kinds.MATH]):
            actual = attend(query.cuda(), key.cuda(), key.cuda(), enable_gqa=True, **options)
        assert_close(actual.cpu(), expected)


def test_float8_products():
    left, right = (torch.randn(n, 16).to(torch.float8_e4m3fn) for n in (3, 32))
    for scales in ((torch.tensor(2.0), torch.tensor(3.0)), (torch.rand(3, 1), torch.rand(1, 32))):
        operands = (each.cuda() for each in (left, right.T, *scales))
        actual = torch._scaled_mm(*operands, out_dtype=torch.float32)
        assert_close(actual.cpu(), (left.float() * scales[0]) @ (right.float().T * scales[1]))
    blocks = torch.ones(128, device="cuda")
    with pytest.raises(unittest.SkipTest, match="a scale for each block"):
        torch._scaled_mm(left.cuda(), right.T.cuda(), blocks, blocks)


def test_int4_products_and_slices_of_the_packed_weight():
    levels, x = torch.randint(16, (16, 256), dtype=torch.uint8), torch.randn(2, 256).bfloat16()
    scales_and_zeros = torch.rand(8, 16, 2).bfloat16()
    scales, zeros = scales_and_zeros.float().repeat_interleave(32, 0).unbind(2)
    weight = ((levels.T.float() - 8) * scales + zeros).bfloat16().float()
    packed = torch._convert_weight_to_int4pack((levels[:, ::2] << 4 | levels[:, 1::2]).cuda(), 8)
    assert packed.shape == (2, 2, 32, 4) and packed.dtype is torch.int32
    whole = torch._weight_int4pack_mm(x.cuda(), packed, 32, scales_and_zeros.cuda())
    assert_close(whole.cpu(), (x.float() @ weight).bfloat16())
    tile = (x[:, 128:].cuda(), packed[1:, 1:], 32, scales_and_zeros[4:, 8:].cuda())
    expected = x[:, 128:].float() @ weight[128:, 8:]
    assert_close(torch._weight_int4pack_mm(*tile).cpu(), expected.bfloat16())
