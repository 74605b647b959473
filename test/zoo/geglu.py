"""geglu(gate, up) = gelu(gate) * up, with the tanh approximation."""

import math

import numpy as np
import torch
import torch.nn.functional as F

from .kit import Kernel, custom_op, load, randn, require, strict

SCALE, CUBIC = math.sqrt(8 / math.pi), 0.044715
SATURATED = 100


def ref(gate, up):
    require(gate.shape == up.shape, "shapes differ")
    return gate / (1 + np.exp(-SCALE * (gate + CUBIC * gate**3))) * up


def _args(*shape, dtype=torch.float32):
    return randn(*shape, dtype=dtype), randn(*shape, dtype=dtype, seed=1)


def samples(device, dtype):
    return [_args(4, 64, dtype=dtype), _args(2, 8, 32, dtype=dtype)]


def valid(gate, up):
    return gate.shape == up.shape


def _logit(gate, scale=SCALE):
    gate = gate.double().clamp(-SATURATED, SATURATED)
    return scale * gate * (1 + CUBIC * gate * gate)


def forward(bug, gate, up):
    if bug == "shared_strides":
        up = load(up, gate.stride())
    logit = _logit(gate, float(np.float32(SCALE)) if bug == "float_constant" else SCALE)
    share = logit.sigmoid()
    if bug == "tanh_overflow":
        e = logit.exp() if gate.dtype == torch.float64 else logit.float().exp().double()
        share = e / (e + 1)
    return (gate.double() * share * up.double()).to(gate.dtype)


def backward(bug, grad, gate, up):
    g, x, u = (t.double().clone() for t in (grad, gate, up))
    logit, near = _logit(x), x.clamp(-SATURATED, SATURATED)
    share = logit.sigmoid()
    slope = share + near * share * (-logit).sigmoid() * SCALE * (1 + 3 * CUBIC * near * near)
    dgate, dup = g * u * slope, g * x * share
    if bug == "overwrites_grad" and grad.is_contiguous():
        grad.data.copy_(dup.detach())
    return dgate, dup


def composite(gate, up):
    return (gate.double() * F.logsigmoid(_logit(gate)).exp() * up.double()).to(gate.dtype)


def by_division(gate, up):
    out = gate.double() / (1 + (-_logit(gate)).exp()) * up.double()
    return out.to(gate.dtype).contiguous()


def _fake(gate, up):
    return gate.new_empty(gate.shape)


SCHEMA = "(Tensor gate, Tensor up) -> Tensor"
KERNEL = k = Kernel("geglu", ref, samples, valid, forward, backward)
k.correct("composite", composite)
k.correct("fused")
k.correct("division", custom_op("geglu_division", SCHEMA, strict(by_division), _fake))
k.bug("shared_strides", "reads up with the strides of gate", lambda: (randn(4, 8), randn(8, 4).T))
k.bug("tanh_overflow", "tanh by exp gives inf / inf", lambda: (randn(4, 8) + 15, randn(4, 8)))
k.bug(
    "float_constant",
    "a float32 literal in the float64 kernel",
    lambda: _args(4, 8, dtype=torch.float64),
)
k.bug(
    "overwrites_grad",
    "the backward reuses grad_output as a buffer",
    lambda: _args(4, 8),
    "mutation",
)
