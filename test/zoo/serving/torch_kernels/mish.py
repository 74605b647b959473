"""The Mish activation, with a backward that saves only the input."""

import torch
import torch.nn.functional as F

from ...library.common import Draw, assert_close, bounded, domain, family, require, widen, witness


def check(x):
    require(x.is_floating_point(), "expected floats")


def reference(x):
    check(x)
    return (widen(x) * F.softplus(widen(x)).tanh()).to(x.dtype)


def make(bug):
    class Mish(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            gate = F.softplus(widen(x)).tanh()
            if bug == "constant_gate":
                ctx.gate = gate
            return (widen(x) * gate).to(x.dtype)

        @staticmethod
        def backward(ctx, grad):
            x = widen(ctx.saved_tensors[0])
            gate = ctx.gate if bug == "constant_gate" else F.softplus(x).tanh()
            sigmoid = x.exp() / (1 + x.exp()) if bug == "sigmoid_overflows" else x.sigmoid()
            slope = gate + x * sigmoid * (1 - gate * gate)
            if bug == "scales_grad_in_place" and grad.is_contiguous() and not slope.requires_grad:
                return grad.mul_(slope)
            return (grad * slope).to(grad.dtype)

    def mish(x):
        check(x)
        return Mish.apply(x)

    return mish


def one_exponential(x):
    """Write the gate as a ratio of polynomials in exp(x)."""
    check(x)
    e = x.double().clamp(max=30).exp()
    n = e * (e + 2)
    return (x.double() * (n / (n + 2))).to(x.dtype)


def samples(device, dtype):
    d = Draw(device, dtype)
    return [(d.normal(4, 9),), (d.normal(2, 3, 5, 6) * 3,)]


def sweep(d, n):
    return [(d.normal(n, 3) * scale,) for scale in (0, 1, 30, 1e4)] + [(d.normal(0, n),)]


def second_derivative(op, device):
    results = []
    for function in (op, reference):
        x = Draw(device).normal(7).requires_grad_()
        (slope,) = torch.autograd.grad(function(x).sum(), x, create_graph=True)
        results += torch.autograd.grad(slope.sum(), x)
    assert_close(*results)


def grad_survives(op, device):
    x, grad = Draw(device).normal(7).requires_grad_(), torch.ones(7, device=device)
    op(x).backward(grad)
    assert_close(grad, torch.ones(7))


BUGS = {
    "sigmoid_overflows": ("numerics", witness(reference, lambda d: (d.normal(30) * 200,), (0,))),
    "constant_gate": ("backward", second_derivative),
    "scales_grad_in_place": ("mutation", grad_survives),
}
WRT = (0,)
CASES = family(
    "mish",
    make,
    {"one_exponential": one_exponential},
    BUGS,
    samples,
    torch_ref=reference,
    valid=domain(check, bounded),
    derivatives=2,
)
