"""One AdamW step, in place, computed in float32."""

import math

import torch

from ..common import Family, agree, normal, widen

CHUNK = 16384


@torch.no_grad()
def reference(param, grad, exp_avg, exp_avg_sq, step, lr, beta1, beta2, eps, weight_decay):
    g = widen(grad)
    m = beta1 * widen(exp_avg) + (1 - beta1) * g
    v = beta2 * widen(exp_avg_sq) + (1 - beta2) * g * g
    denominator = v.sqrt() / math.sqrt(1 - beta2**step) + eps
    param.copy_(widen(param) * (1 - lr * weight_decay) - lr / (1 - beta1**step) * m / denominator)
    exp_avg.copy_(m)
    exp_avg_sq.copy_(v)


def check(tensors, step, beta1, beta2):
    assert all(t.is_floating_point() for t in tensors), "tensors must be floating"
    assert len({t.shape for t in tensors}) == 1, "shapes must match"
    assert step >= 1 and 0 <= beta1 < 1 and 0 <= beta2 < 1, "bad step or betas"


def make(bug):
    @torch.no_grad()
    def adamw_step(param, grad, exp_avg, exp_avg_sq, step, lr, beta1, beta2, eps, weight_decay):
        """Works through flat float32 copies in chunks."""
        tensors = param, grad, exp_avg, exp_avg_sq
        check(tensors, step, beta1, beta2)
        flat = [widen(t).flatten().clone() for t in tensors]
        if bug == "grad_as_scratch":
            flat[1] = widen(grad).flatten()
        root = math.sqrt(1 - beta2**step)
        chunks = math.ceil(param.numel() / CHUNK)
        if bug == "last_chunk_dropped":
            chunks = max(1, param.numel() // CHUNK)
        for i in range(chunks):
            p, g, m, v = (t[i * CHUNK : (i + 1) * CHUNK] for t in flat)
            m.mul_(beta1).add_(g * (1 - beta1))
            v.mul_(beta2).add_(g * (1 - beta2) * g)
            denominator = g.copy_(v).sqrt_()
            if bug == "eps_before_correction":
                denominator.add_(eps).div_(root)
            else:
                denominator.div_(root).add_(eps)
            p.mul_(1 - lr * weight_decay).sub_(lr / (1 - beta1**step) * m / denominator)
        for target, new in ((param, flat[0]), (exp_avg, flat[2]), (exp_avg_sq, flat[3])):
            if bug == "update_through_reshape":
                target.reshape(-1).copy_(new)
            else:
                target.copy_(new.view(target.shape))

    return adamw_step


@torch.no_grad()
def whole_adamw_step(param, grad, exp_avg, exp_avg_sq, step, lr, beta1, beta2, eps, weight_decay):
    """Updates whole tensors with addcmul and addcdiv."""
    check((param, grad, exp_avg, exp_avg_sq), step, beta1, beta2)
    g = widen(grad)
    m = torch.add(widen(exp_avg) * beta1, g, alpha=1 - beta1)
    v = torch.addcmul(widen(exp_avg_sq) * beta2, g, g, value=1 - beta2)
    denominator = v.sqrt().div_(math.sqrt(1 - beta2**step)).add_(eps)
    decayed = widen(param) * (1 - lr * weight_decay)
    param.copy_(torch.addcdiv(decayed, m * (lr / (1 - beta1**step)), denominator, value=-1))
    exp_avg.copy_(m)
    exp_avg_sq.copy_(v)


def state(*shape, device="cpu", dtype=torch.float32):
    draw = normal(device, dtype)
    return draw(*shape), draw(*shape), draw(*shape) * 0.1, draw(*shape).square() * 0.1 + 0.01


def samples(device, dtype):
    return [
        (*state(6, 20, device=device, dtype=dtype), 3, 1e-2, 0.9, 0.999, 1e-8, 0.01),
        (*state(37, device=device, dtype=dtype), 100, 1e-3, 0.9, 0.95, 1e-8, 0.1),
    ]


SETTINGS = 1, 0.1, 0.9, 0.999, 1e-8, 0.01

family = Family(
    "adamw",
    make,
    samples,
    torch_ref=reference,
    device="cpu",
    mutates=["param", "exp_avg", "exp_avg_sq"],
    derivatives=0,
)
family.right("chunked", "flat chunks", make(""))
family.right("whole", "whole tensors", whole_adamw_step)


@family.bug
def grad_as_scratch(op):
    """A float32 gradient is overwritten with the denominator."""
    agree(op, reference, *state(5), *SETTINGS)


@family.bug
def last_chunk_dropped(op):
    """The number of chunks is rounded down, so the end of a large tensor is not updated."""
    agree(op, reference, *state(CHUNK + 9), *SETTINGS)


@family.bug
def eps_before_correction(op):
    """Epsilon is added before the bias correction."""
    param, grad, m, v = state(5)
    agree(op, reference, param, grad * 1e-7, m * 0, v * 0, *SETTINGS)


@family.bug
def update_through_reshape(op):
    """The update is written through reshape, which copies a transposed tensor."""
    agree(op, reference, *(t.t() for t in state(3, 5)), *SETTINGS)
