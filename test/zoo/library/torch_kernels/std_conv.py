"""A weight-standardized convolution with "same" padding, as in timm."""

import copy

import torch
import torch.nn.functional as F
from torch import nn

from ..common import Draw, assert_agrees, assert_close, family, require, widen

KERNEL, STRIDE, EPS = 3, 2, 1e-6


def _same_padding(size):
    total = max((-(-size // STRIDE) - 1) * STRIDE + KERNEL - size, 0)
    return total // 2, total - total // 2


class Reference(nn.Module):
    def __init__(self):
        super().__init__()
        draw = Draw("cpu")
        self.weight = nn.Parameter(draw.normal(5, 3, KERNEL, KERNEL) * 0.3)
        self.bias = nn.Parameter(draw.normal(5))

    def forward(self, x):
        weight = F.layer_norm(widen(self.weight), self.weight.shape[1:], eps=EPS)
        padded = F.pad(widen(x), (*_same_padding(x.shape[-1]), *_same_padding(x.shape[-2])))
        return F.conv2d(padded, weight, widen(self.bias), STRIDE).to(x.dtype)


def _check(x, weight):
    require(x.is_floating_point(), "expected a floating image")
    require(x.dim() == 4 and x.shape[1] == weight.shape[1], "expected (batch, 3, height, width)")
    require(min(x.shape[2:]) > 0, "the image is empty")


class StdConv(Reference):
    def __init__(self, bug):
        super().__init__()
        self.bug = bug
        self.cached = None

    def standardized(self):
        weight = widen(self.weight)
        centered = weight - weight.mean((1, 2, 3), keepdim=True)
        variance = centered.square().mean((1, 2, 3), keepdim=True)
        if self.bug == "eps_outside_root":
            return centered / (variance.sqrt() + EPS)
        return centered * (variance + EPS).rsqrt()

    def forward(self, x):
        _check(x, self.weight)
        if self.bug == "stale_cache" and not self.training and not torch.is_grad_enabled():
            if self.cached is None:
                self.cached = self.standardized()
            weight = self.cached
        else:
            weight = self.standardized()
        rows, cols = _same_padding(x.shape[2]), _same_padding(x.shape[3])
        padding = (*rows, *cols) if self.bug == "swapped_padding" else (*cols, *rows)
        return F.conv2d(F.pad(widen(x), padding), weight, widen(self.bias), STRIDE).to(x.dtype)


class Unfolded(Reference):
    def forward(self, x):
        _check(x, self.weight)
        weight = widen(self.weight).flatten(1)
        variance, mean = torch.var_mean(weight, 1, correction=0, keepdim=True)
        weight = ((weight - mean) / (variance + EPS).sqrt()).view(self.weight.shape)
        padded = F.pad(widen(x), (*_same_padding(x.shape[3]), *_same_padding(x.shape[2])))
        patches = padded.unfold(2, KERNEL, STRIDE).unfold(3, KERNEL, STRIDE)
        out = torch.einsum("bchwij,ocij->bohw", patches, weight)
        return (out + widen(self.bias)[:, None, None]).to(x.dtype).contiguous()


def samples(device, dtype):
    draw = Draw(device, dtype)
    return [(draw.normal(2, 3, 8, 12),), (draw.normal(4, 3, 9, 7),)]


def _pair(op):
    """Return a float32 copy of the module, and a reference with the same parameters."""
    module, reference = copy.deepcopy(op).float(), Reference()
    module.load_state_dict(reference.state_dict())
    return module, reference


def _even_by_odd(op):
    assert_agrees(*_pair(op), (Draw("cpu").normal(1, 3, 6, 9),))


@torch.no_grad()
def _small_weights(op):
    modules = _pair(op)
    for module in modules:
        module.weight *= 1e-3
    assert_agrees(*modules, samples("cpu", torch.float32)[0])


@torch.no_grad()
def _evaluate_after_update(op):
    (x,) = samples("cpu", torch.float32)[0]
    module, reference = _pair(op)
    module.eval()(x)
    reference.weight.neg_()
    module.load_state_dict(reference.state_dict())
    assert_close(module(x), reference(x))


BUGS = {
    "swapped_padding": ("the paddings of height and width are swapped", _even_by_odd),
    "eps_outside_root": ("eps is added to the deviation, not to the variance", _small_weights),
    "stale_cache": ("the weight cached for inference is never refreshed", _evaluate_after_update),
}
OTHERS = {"unfolded": Unfolded()}
CASES = family("std_conv", StdConv, OTHERS, BUGS, samples, torch_ref=Reference(), device="cpu")
