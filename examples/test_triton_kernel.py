"""A fused Triton kernel with its backward, tested without a GPU, and four bugs that tests miss.

The operator adds a residual and applies RMS normalization. Its constexpr ``BUG`` plants a mistake.
The sanitizer names the line of each, even where the values happen to come out right.
"""

import torch
import triton
import triton.language as tl

import devtest
from devtest import SanitizerError, TestCase, instantiate_parametrized_tests, parametrize

EPS = 1e-6


@triton.jit
def forward_kernel(
    x_ptr,
    residual_ptr,
    weight_ptr,
    out_ptr,
    sum_ptr,
    width,
    eps,
    BLOCK: tl.constexpr,
    BUG: tl.constexpr,
):
    columns = tl.arange(0, BLOCK)
    inside = columns < width
    offsets = tl.program_id(0).to(tl.int64) * width + columns
    total = tl.load(x_ptr + offsets, inside).to(tl.float32) + tl.load(
        residual_ptr + offsets, inside
    )
    weight = tl.load(weight_ptr + columns, None if BUG == "unmasked load" else inside)
    scale = tl.rsqrt(tl.sum(total * total) / width + eps)
    tl.store(sum_ptr + offsets, total, inside)
    stored = columns <= width if BUG == "off by one" else inside
    tl.store(out_ptr + offsets, total * scale * weight, stored)


@triton.jit
def backward_kernel(
    grad_ptr,
    sum_ptr,
    weight_ptr,
    x_grad_ptr,
    weight_grad_ptr,
    width,
    eps,
    BLOCK: tl.constexpr,
    BUG: tl.constexpr,
):
    columns = tl.arange(0, BLOCK)
    inside = columns < width
    offsets = tl.program_id(0).to(tl.int64) * width + columns
    grad, total = tl.load(grad_ptr + offsets, inside), tl.load(sum_ptr + offsets, inside)
    scale = tl.rsqrt(tl.sum(total * total) / width + eps)
    normalized, weighted = (
        total * scale,
        grad.to(tl.float32) * tl.load(weight_ptr + columns, inside),
    )
    projection = tl.sum(weighted * normalized) / width
    tl.store(x_grad_ptr + offsets, (weighted - normalized * projection) * scale, inside)
    share, targets = grad * normalized, weight_grad_ptr + columns
    if BUG == "no atomic":
        tl.store(targets, tl.load(targets, inside) + share, inside)
    else:
        tl.atomic_add(targets, share, inside)


class AddRmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, residual, weight, bug):
        rows, width = x.shape
        out, total = x.new_empty(rows, width), x.new_empty(rows, width, dtype=torch.float32)
        ctx.options = {"BLOCK": triton.next_power_of_2(width), "BUG": bug}
        inputs = x.contiguous(), residual.contiguous(), weight.contiguous()
        forward_kernel[(rows,)](*inputs, out, total, width, EPS, **ctx.options)
        ctx.save_for_backward(total, inputs[2])
        return out

    @staticmethod
    def backward(ctx, grad):
        total, weight = ctx.saved_tensors
        rows, width = total.shape
        if ctx.options["BUG"] != "not contiguous":
            grad = grad.contiguous()  # The gradient of sum() is one element, expanded.
        x_grad, weight_grad = grad.new_empty(rows, width), total.new_zeros(width)
        backward_kernel[(rows,)](
            grad, total, weight, x_grad, weight_grad, width, EPS, **ctx.options
        )
        return x_grad, x_grad, weight_grad.to(weight.dtype), None


def reference(x, residual, weight):
    return torch.nn.functional.rms_norm(x + residual, weight.shape, weight, EPS)


def make_inputs(dtype):
    shapes = (5, 30), (5, 30), (30,)
    return [torch.randn(shape, dtype=dtype, device="cuda", requires_grad=True) for shape in shapes]


@instantiate_parametrized_tests
class TestAddRmsNorm(TestCase):
    @parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
    def test_values_and_gradients(self, dtype):
        inputs, grad = make_inputs(dtype), torch.randn(5, 30, dtype=dtype, device="cuda")
        out = AddRmsNorm.apply(*inputs, None)
        exact = reference(*(each.double() for each in inputs))
        self.assertEqual(out, exact.to(dtype))
        expected = torch.autograd.grad(exact, inputs, grad.double())
        self.assertEqual(torch.autograd.grad(out, inputs, grad), expected)

    @parametrize(
        "bug, finding",
        [
            ("unmasked load", r"loads from weight_ptr \+ 30"),
            ("off by one", r"stores 0.0 to out_ptr \+ 30"),
            ("not contiguous", r"loads from grad_ptr \+ 1"),
            ("no atomic", r"stores \S+ to weight_grad_ptr \+ 0"),
        ],
        name_fn=lambda bug, finding: bug.replace(" ", "_"),
    )
    def test_the_sanitizer_finds(self, bug, finding):
        if "simulated" not in torch.cuda.get_device_name():
            self.skipTest("A compiled kernel has no sanitizer.")
        with self.assertRaisesRegex(SanitizerError, finding) as caught:
            AddRmsNorm.apply(*make_inputs(torch.float32), bug).sum().backward()
        print(caught.exception, end="\n\n")


if not torch.cuda.is_available():
    devtest.enable_sim("cuda")

if __name__ == "__main__":
    devtest.run_tests()
