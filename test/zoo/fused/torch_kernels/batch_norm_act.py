"""Batch norm fused with SiLU, as a module with parameters and running statistics."""

import copy

import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd.function import once_differentiable

from ..common import Family, agree, close, normal, widen

CHANNELS = 6
AXES = (0, 2, 3)


class Reference(nn.BatchNorm2d):
    def __init__(self):
        super().__init__(CHANNELS)

    def forward(self, x):
        return F.silu(super().forward(x))


def per_channel(t):
    return widen(t)[:, None, None]


class NormAct(torch.autograd.Function):
    """Recomputes the activation's input in the backward."""

    @staticmethod
    def forward(ctx, x, weight, bias, mean, rstd, from_batch, bug):
        ctx.save_for_backward(x, weight, bias, mean, rstd)
        ctx.from_batch, ctx.bug = from_batch, bug
        xhat = (widen(x) - per_channel(mean)) * per_channel(rstd)
        return F.silu(xhat * per_channel(weight) + per_channel(bias)).to(x.dtype)

    @staticmethod
    @once_differentiable
    def backward(ctx, dy):
        x, weight, bias, mean, rstd = ctx.saved_tensors
        xhat = (widen(x) - per_channel(mean)) * per_channel(rstd)
        z = xhat * per_channel(weight)
        if ctx.bug != "recompute_without_bias":
            z = z + per_channel(bias)
        gate = z.sigmoid()
        dz = widen(dy) * gate * (1 + z * (1 - gate))
        dx = dz
        if ctx.from_batch or ctx.bug == "training_backward_in_eval":
            dx = dz - dz.mean(AXES, True) - xhat * (dz * xhat).mean(AXES, True)
        dx = dx * per_channel(rstd) * per_channel(weight)
        dw, db = (dz * xhat).sum(AXES), dz.sum(AXES)
        return dx.to(x.dtype), dw.to(weight.dtype), db.to(bias.dtype), None, None, None, None


class FusedNormAct(nn.BatchNorm2d):
    def __init__(self, bug=""):
        super().__init__(CHANNELS)
        self.bug = bug

    def statistics(self, x):
        """Return the mean, the variance and whether they come from the batch. Update buffers."""
        assert x.is_floating_point() and x.ndim == 4 and x.shape[1] == CHANNELS, "bad input"
        count = x.numel() // CHANNELS
        if self.training:
            assert count != 1, "training needs more than one value per channel"
            self.num_batches_tracked += 1
        if not self.training or count == 0:
            return widen(self.running_mean).clone(), widen(self.running_var).clone(), False
        # In float64, as in torch's CPU kernel, so that squares do not overflow.
        mean, var = x.double().mean(AXES), x.double().var(AXES, correction=0)
        if self.bug == "one_pass_variance":
            var = (widen(x).square().mean(AXES) - widen(x).mean(AXES).square()).clamp(min=0)
        with torch.no_grad():
            unbiased = var if self.bug == "biased_running_var" else var * (count / (count - 1))
            for buffer, new in ((self.running_mean, mean), (self.running_var, unbiased)):
                buffer.copy_((1 - self.momentum) * widen(buffer) + self.momentum * new)
        return mean, var, True

    def forward(self, x):
        mean, var, from_batch = self.statistics(x.detach())
        rstd = (var + self.eps).rsqrt()
        return NormAct.apply(x, self.weight, self.bias, mean, rstd, from_batch, self.bug)


class ComposedNormAct(FusedNormAct):
    """Leaves the backward to autograd."""

    def forward(self, x):
        wide = widen(x)
        mean, var, _ = self.statistics(wide)
        xhat = (wide - per_channel(mean)) / per_channel(var + self.eps).sqrt()
        z = torch.addcmul(per_channel(self.bias), xhat, per_channel(self.weight))
        return F.silu(z).to(x.dtype)


def samples(device, dtype):
    draw = normal(device, dtype)
    return [(draw(4, CHANNELS, 5, 7),), (draw(3, CHANNELS, 9, 8),)]


def pair(op, training=True):
    """A copy of the module in its initial state, and a reference."""
    op, reference = copy.deepcopy(op).float(), Reference()
    op.load_state_dict(reference.state_dict())
    return op.train(training), reference.train(training)


family = Family("batch_norm_act", FusedNormAct, samples, torch_ref=Reference(), device="cpu")
family.right("fused", "a backward written by hand", FusedNormAct())
family.right("composed", "a backward from autograd", ComposedNormAct())


@family.bug
def recompute_without_bias(op):
    """The backward recomputes the activation's input without the bias."""
    modules = pair(op)
    for module in modules:
        nn.init.ones_(module.bias)
    agree(*modules, normal()(2, CHANNELS, 3, 4), wrt=[0])


@family.bug
def training_backward_in_eval(op):
    """The backward in eval mode treats the running statistics as the batch's."""
    agree(*pair(op, training=False), normal()(2, CHANNELS, 3, 4), wrt=[0])


@family.bug
def one_pass_variance(op):
    """The variance is E[x^2] - E[x]^2, which cancels when the mean is large."""
    agree(*pair(op), normal()(2, CHANNELS, 3, 4) + 2000, tol=5e-3)


@family.bug
def biased_running_var(op):
    """The running variance is updated with the biased estimate."""
    op, reference = pair(op)
    agree(op, reference, normal()(2, CHANNELS, 1, 2))
    close(op.running_var, reference.running_var)
