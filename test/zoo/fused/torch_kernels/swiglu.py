"""silu(gate) * up, with the activation recomputed in the backward."""

import torch
import torch.nn.functional as F
from torch.autograd.function import once_differentiable

from ..common import Family, agree, close, normal, widen


def reference(gate, up):
    return F.silu(gate) * up


class SwiGLU(torch.autograd.Function):
    """Broadcasts, and promotes dtypes."""

    @staticmethod
    def forward(ctx, gate, up, bug):
        ctx.bug = bug
        if bug == "inputs_kept_on_ctx":
            ctx.inputs = gate, up
        else:
            ctx.save_for_backward(gate, up)
        dtype = gate.dtype if bug == "no_promotion" else torch.result_type(gate, up)
        return (F.silu(widen(gate)) * widen(up)).to(dtype)

    @staticmethod
    @once_differentiable
    def backward(ctx, dy):
        gate, up = ctx.inputs if ctx.bug == "inputs_kept_on_ctx" else ctx.saved_tensors
        x, dy = widen(gate), widen(dy)
        s = x.exp() / (1 + x.exp()) if ctx.bug == "sigmoid_overflows" else x.sigmoid()
        dup = (dy * (x * s)).sum_to_size(up.shape)
        dact = dy.mul_(up) if ctx.bug == "grad_output_overwritten" else dy * widen(up)
        dgate = dact.sum_to_size(gate.shape) * s * (1 + x * (1 - s))
        return dgate.to(gate.dtype), dup.to(up.dtype), None


def make(bug):
    def swiglu(gate, up):
        assert gate.is_floating_point() and up.is_floating_point(), "inputs must be floating"
        return SwiGLU.apply(gate, up, bug)

    return swiglu


@torch.library.custom_op("zoo_fused::swiglu", mutates_args=())
def swiglu_op(gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
    return gate.new_empty(gate.shape).copy_(F.silu(widen(gate)) * widen(up))


@swiglu_op.register_fake
def swiglu_fake(gate, up):
    return gate.new_empty(gate.shape)


def save_inputs(ctx, inputs, output):
    ctx.save_for_backward(*inputs)


def swiglu_backward(ctx, dy):
    gate, up = (widen(t) for t in ctx.saved_tensors)
    s = gate.sigmoid()
    dgate = widen(dy) * up * (s + gate * s * (-gate).sigmoid())
    return dgate.to(dy.dtype), (widen(dy) * F.silu(gate)).to(dy.dtype)


swiglu_op.register_autograd(swiglu_backward, setup_context=save_inputs)


def registered_swiglu(gate, up):
    assert gate.is_floating_point() and gate.dtype == up.dtype, "dtypes must match"
    assert gate.shape == up.shape, "shapes must match"
    return swiglu_op(gate, up)


def samples(device, dtype):
    draw = normal(device, dtype)
    return [(draw(5, 24), draw(5, 24)), (draw(2, 7, 33), draw(2, 7, 33))]


family = Family("swiglu", make, samples, torch_ref=reference, device="cpu")
family.right("function", "an autograd.Function that broadcasts", make(""))
family.right("custom_op", "a custom op for equal shapes", registered_swiglu)


@family.bug
def inputs_kept_on_ctx(op):
    """Inputs bypass save_for_backward, so a later in-place change corrupts the gradient."""
    draw = normal()
    gate, up = draw(4).requires_grad_(), draw(4)
    (expected,) = torch.autograd.grad(reference(gate, up).sum(), gate)
    out = op(gate, up)
    up.add_(1)
    try:
        (actual,) = torch.autograd.grad(out.sum(), gate)
    except RuntimeError as error:
        assert "inplace" in str(error)
    else:
        close(actual, expected)


@family.bug
def no_promotion(op):
    """With mixed dtypes, the output has the gate's dtype."""
    x = normal()(4)
    assert op(x.bfloat16(), x).dtype == torch.float32


@family.bug
def sigmoid_overflows(op):
    """The backward's sigmoid is exp(x) / (1 + exp(x)), which is NaN for large x."""
    agree(op, reference, torch.tensor([100.0]), torch.ones(1), wrt=[0, 1])


@family.bug
def grad_output_overwritten(op):
    """The backward multiplies into grad_output in place."""
    draw = normal()
    dy = torch.ones(4)
    op(draw(4).requires_grad_(), draw(4)).backward(dy)
    close(dy, torch.ones(4))
