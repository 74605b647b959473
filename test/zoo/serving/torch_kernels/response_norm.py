"""Global response normalisation of channels-last images."""

import torch
from torch.autograd.function import once_differentiable

from ...library.common import Draw, bounded, domain, family, require, widen, witness

SPACE = (1, 2)


def check(x, weight, bias, eps=1e-6):
    require(x.dim() == 4 and x.is_floating_point(), "expected (batch, height, width, channels)")
    require(all(x.shape[1:]), "an image must not be empty")
    require(weight.shape == bias.shape == x.shape[3:], "expected a weight and bias per channel")
    require(weight.dtype == bias.dtype == x.dtype, "the dtypes differ")
    require(1e-8 <= eps <= 1, "eps is out of range")


def reference(x, weight, bias, eps=1e-6):
    check(x, weight, bias, eps)
    wide = widen(x)
    norm = torch.linalg.vector_norm(wide, dim=SPACE, keepdim=True)
    share = norm / (norm.mean(-1, keepdim=True) + eps)
    return (wide + widen(bias) + widen(weight) * wide * share).to(x.dtype)


def make(bug):
    class ResponseNorm(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, weight, bias, eps):
            wide = widen(x)
            squares = x.square() if bug == "squares_in_half" else x.double().square()
            norm = squares.sum(SPACE, keepdim=True).sqrt().to(wide.dtype)
            ctx.save_for_backward(x, weight, norm)
            ctx.eps = eps
            gain = widen(weight) * (norm / (norm.mean(-1, keepdim=True) + eps))
            return (wide + bias + wide * gain).to(x.dtype)

        @staticmethod
        @once_differentiable
        def backward(ctx, grad):
            dtype = grad.dtype
            x, weight, norm, grad = (t.double() for t in (*ctx.saved_tensors, grad))
            mean = norm.mean(-1, keepdim=True) + (1e-6 if bug == "backward_eps" else ctx.eps)
            share, inner = norm / mean, (grad * x).sum(SPACE, keepdim=True)
            d_share = inner * weight
            d_norm = (d_share - (d_share * share).mean(-1, keepdim=True)) / mean
            unit = x / (norm if bug == "dead_channel" else norm.where(norm > 0, 1))
            d_x = (grad * (1 + weight * share) + d_norm * unit).to(dtype)
            d_weight = d_bias = None
            if ctx.needs_input_grad[1]:
                d_weight = (inner * share).sum((0, 1, 2)).to(dtype)
            if ctx.needs_input_grad[1 if bug == "frozen_weight" else 2]:
                d_bias = grad.sum((0, 1, 2)).to(dtype)
            return d_x, d_weight, d_bias, None

    def response_norm(x, weight, bias, eps=1e-6):
        check(x, weight, bias, eps)
        return ResponseNorm.apply(x, weight, bias, eps)

    return response_norm


def folded(x, weight, bias, eps=1e-6):
    """Fold the residual into one gain per channel."""
    check(x, weight, bias, eps)
    wide = x.double()
    norm = wide.flatten(1, 2).norm(dim=1)
    gain = 1 + weight.double() * norm / (norm.mean(1, keepdim=True) + eps)
    return torch.addcmul(bias.double(), wide, gain[:, None, None]).to(x.dtype)


def images(d, *shape, scale=1, eps=1e-6):
    return d.normal(*shape) * scale, d.normal(shape[-1]), d.normal(shape[-1]), eps


def samples(device, dtype):
    d = Draw(device, dtype)
    return [images(d, 2, 4, 5, 8), images(d, 1, 7, 3, 12, eps=1e-5)]


def dead_channel(d):
    x, *rest = images(d, 2, 3, 4, 5)
    x[..., 2] = 0
    return x, *rest


def sweep(d, n):
    return [images(d, 2, 3, 2, n, eps=0.1), images(d, 1, n, 2, 3, scale=300), dead_channel(d)]


BUGS = {
    "squares_in_half": (
        "dtype",
        witness(reference, lambda d: images(d, 1, 30, 30, 3, scale=12), dtype=torch.float16),
    ),
    "dead_channel": ("backward", witness(reference, dead_channel, (0,))),
    "backward_eps": ("option", witness(reference, lambda d: images(d, 1, 2, 2, 3, eps=0.1), (0,))),
    "frozen_weight": ("backward", witness(reference, lambda d: images(d, 1, 2, 2, 3), (0, 2))),
}
WRT = (0, 1, 2)
CASES = family(
    "response_norm",
    make,
    {"folded": folded},
    BUGS,
    samples,
    torch_ref=reference,
    valid=domain(check, lambda x, weight, bias, eps=1e-6: bounded(x, weight, bias, limit=1e9)),
    derivatives=1,
)
