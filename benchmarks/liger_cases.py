"""Twelve of Liger's kernels, with the references and samples that an author would write.

Import this under simulated CUDA, or on a GPU.
"""

import torch
import torch.nn.functional as F
from liger_kernel.ops.cross_entropy import LigerCrossEntropyFunction
from liger_kernel.ops.dyt import LigerDyTFunction
from liger_kernel.ops.geglu import LigerGELUMulFunction
from liger_kernel.ops.group_norm import LigerGroupNormFunction
from liger_kernel.ops.kl_div import LigerKLDivLossFunction
from liger_kernel.ops.layer_norm import LigerLayerNormFunction
from liger_kernel.ops.relu_squared import LigerReLUSquaredFunction
from liger_kernel.ops.rms_norm import LigerRMSNormFunction
from liger_kernel.ops.rope import LigerRopeFunction
from liger_kernel.ops.softmax import LigerSoftmaxFunction
from liger_kernel.ops.swiglu import LigerSiLUMulFunction
from liger_kernel.ops.tvd import LigerTVDLossFunction

CASES = {}
SHAPES = (4, 32), (6, 64)


def case(op, reference, make, scratch=()):
    """``make`` gets a function that draws a differentiable tensor, the rows and the columns."""

    def samples(device, dtype):
        def draw(*shape):
            return torch.randn(shape, device=device).to(dtype).requires_grad_()

        return [make(draw, *shape) for shape in SHAPES]

    name = op.__name__.removeprefix("Liger").removesuffix("Function")
    CASES[name] = op, samples, {"torch_ref": reference, "scratch": scratch, "device": "cuda"}


def rms_norm(x, weight, eps):
    return weight * (x.float() * (x.float().square().mean(-1, True) + eps).rsqrt()).to(x.dtype)


def rope(q, k, cos, sin):
    def rotate(x):
        first, second = x.chunk(2, -1)
        c, s = (table[:, None, :, : first.shape[-1]] for table in (cos, sin))
        return torch.cat([first * c - second * s, second * c + first * s], -1)

    assert q.shape[-1] % 2 == 0 and q.shape[-1] == cos.shape[-1] and cos.shape == sin.shape
    return rotate(q), rotate(k)


def rope_sample(draw, length, width):
    angles = draw(1, length + 1, width // 8).detach().repeat(1, 1, 2)
    q, k = (draw(2, heads, length + 1, width // 4) for heads in (6, 3))
    return q, k, angles.cos(), angles.sin()


def cross_entropy(x, target, weight, ignore_index=-100, label_smoothing=0.0, reduction="mean"):
    options = {"ignore_index": ignore_index, "label_smoothing": label_smoothing}
    return F.cross_entropy(x, target, weight, reduction=reduction, **options)


def distributions(draw, rows, columns):
    return [draw(rows, columns).detach().softmax(-1) for _ in range(2)]


def kl_div_sample(draw, rows, columns):
    p, q = distributions(draw, rows, columns)
    return p.log().requires_grad_(), q


def tvd_sample(draw, rows, columns):
    p, q = distributions(draw, rows, columns)
    return p.requires_grad_(), q


def group_norm(x, weight, bias, channels, groups, eps):
    assert x.shape[1] == channels
    return F.group_norm(x, groups, weight, bias, eps)


case(LigerRMSNormFunction, rms_norm, lambda t, m, n: (t(m, n), t(n), 1e-6), ["grad_output"])
case(
    LigerLayerNormFunction,
    lambda x, weight, bias, eps: F.layer_norm(x, x.shape[-1:], weight, bias, eps),
    lambda t, m, n: (t(m, n), t(n), t(n), 1e-6),
)
case(
    LigerGroupNormFunction,
    group_norm,
    lambda t, m, n: (t(3, m, n), t(m), t(m), m, 2, 1e-6),
)
case(
    LigerSiLUMulFunction, lambda a, b: F.silu(a) * b, lambda t, m, n: (t(m, n), t(m, n)), ["a", "b"]
)
case(
    LigerGELUMulFunction,
    lambda a, b: F.gelu(a, approximate="tanh") * b,
    lambda t, m, n: (t(m, n), t(m, n)),
    ["a", "b"],
)
case(LigerSoftmaxFunction, lambda x: x.softmax(-1), lambda t, m, n: (t(m, n),))
case(LigerReLUSquaredFunction, lambda x: x.relu().square(), lambda t, m, n: (t(m, n),))
case(
    LigerDyTFunction,
    lambda x, alpha, gamma, beta: gamma * (alpha.view(1) * x).tanh() + beta,
    lambda t, m, n: (t(m, n), t(1), t(n), t(n)),
)
case(LigerRopeFunction, rope, rope_sample, ["q", "k", "grad_output"])
case(
    LigerCrossEntropyFunction,
    cross_entropy,
    lambda t, m, n: (t(m, n), torch.randint(n, (m,), device="cuda"), None),
    ["_input"],
)
case(
    LigerKLDivLossFunction,
    lambda x, target, reduction="batchmean": F.kl_div(x, target, reduction=reduction),
    kl_div_sample,
)
case(LigerTVDLossFunction, lambda p, q: (p - q).abs().sum() / 2 / len(p), tvd_sample)
