"""Activations, elementwise and over a dim."""

import math
from typing import Any

import torch
from torch import nn

from devtest.core.marks import Function
from devtest.moduledb.shorthand import entry, init
from devtest.nninfo.module_info import FunctionInput, ModuleInfo
from devtest.opdb.shorthand import FLOATS, defect

Tensor = torch.Tensor

SELU_SCALE, SELU_ALPHA = 1.0507009873554805, 1.6732632423543772


def sigmoid(x: Tensor) -> Tensor:
    return (1 + (-x).exp()).reciprocal()


def tanh(x: Tensor) -> Tensor:
    return -(-2 * x).expm1() * sigmoid(2 * x)


def relu(x: Tensor) -> Tensor:
    return torch.where(x > 0, x, 0)


def gelu(x: Tensor, approximate: str = "none") -> Tensor:
    if approximate == "tanh":
        return x * sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x**3))
    return x * torch.erfc(-x / math.sqrt(2)) / 2


def softplus(x: Tensor) -> Tensor:
    return x.exp().log1p()


def log_softmax(x: Tensor, dim: int) -> Tensor:
    return x - x.logsumexp(dim, keepdim=True)


def _clamp(x: Tensor, low: float, high: float) -> Tensor:
    return torch.where(x <= low, low, torch.where(x >= high, high, x))


def _elu(x: Tensor, alpha: float, width: float = 1) -> Tensor:
    return torch.where(x > 0, x, alpha * (x / width).expm1())


def _softplus(m: Any, x: Tensor) -> Tensor:
    return torch.where(x * m.beta > m.threshold, x, softplus(x * m.beta) / m.beta)


def _prelu(m: Any, x: Tensor) -> Tensor:
    slope = m.weight.view(-1, *[1] * (x.ndim - 2)) if x.ndim > 1 else m.weight[0]
    return torch.where(x > 0, x, slope * x)


def _rrelu(m: Any, x: Tensor) -> Tensor:
    position = torch.rand(x.shape, dtype=x.dtype, device=x.device) if m.training else 0.5
    return torch.where(x > 0, x, (m.lower + position * (m.upper - m.lower)) * x)


def _glu(m: Any, x: Tensor) -> Tensor:
    values, gates = x.chunk(2, m.dim)
    return values * sigmoid(gates)


def _elementwise(
    module_cls: type[nn.Module], formula: Function, *settings: FunctionInput, **options: Any
) -> ModuleInfo:
    """Describe an activation, with its defaults unless ``settings`` are given."""

    def cases(make: Any) -> list[tuple[Any, ...]]:
        made = [init(*x.args, **x.kwargs) for x in settings or [init()]]
        wide = [(each, make(3, 4, 11, low=-8, high=8)) for each in made]
        return [*wide, (made[0], make())]

    return entry(module_cls, formula, cases, **options)


def _over_dim(module_cls: type[nn.Module], formula: Function) -> ModuleInfo:
    return entry(
        module_cls, formula, lambda make: [(init(-1), make(3, 10)), (init(1), make(2, 6, 3, 5))]
    )


_SIXTH_IN_FLOAT32 = defect(
    "the backward of Hardsigmoid rounds its factor of 1/6 to float32",
    dtypes=[torch.float64],
    derivative=1,
    match=r"[Rr]elative difference: 2\.98\d*e-08",
)

MODULES = [
    _elementwise(nn.CELU, lambda m, x: _elu(x, m.alpha, m.alpha), init(), init(alpha=2.5)),
    _elementwise(nn.ELU, lambda m, x: _elu(x, m.alpha), init(), init(alpha=2.5)),
    _elementwise(nn.GELU, lambda m, x: gelu(x, m.approximate), init(), init("tanh")),
    _elementwise(nn.Hardshrink, lambda m, x: x * (x.abs() > m.lambd), init(), init(lambd=2.0)),
    _elementwise(
        nn.Hardsigmoid,
        lambda m, x: _clamp(x / 6 + 0.5, 0, 1),
        supports_gradgrad=False,
        defects=[_SIXTH_IN_FLOAT32],
    ),
    _elementwise(nn.Hardswish, lambda m, x: x * _clamp(x / 6 + 0.5, 0, 1), supports_gradgrad=False),
    _elementwise(nn.Hardtanh, lambda m, x: _clamp(x, m.min_val, m.max_val), init(), init(-2, 5)),
    _elementwise(
        nn.LeakyReLU,
        lambda m, x: torch.where(x > 0, x, m.negative_slope * x),
        *(init(), init(negative_slope=0.4)),
    ),
    _elementwise(nn.LogSigmoid, lambda m, x: -softplus(-x)),
    _elementwise(nn.Mish, lambda m, x: x * tanh(softplus(x))),
    _elementwise(nn.PReLU, _prelu, init(), init(4)),
    _elementwise(nn.ReLU, lambda m, x: relu(x)),
    _elementwise(nn.ReLU6, lambda m, x: _clamp(x, 0, 6)),
    _elementwise(
        nn.RReLU,
        _rrelu,
        init(),
        init(lower=0.25, upper=0.75),
        is_random=True,
        check_dtypes=[x for x in FLOATS if x is not torch.float16],
    ),
    _elementwise(nn.SELU, lambda m, x: SELU_SCALE * _elu(x, SELU_ALPHA)),
    _elementwise(nn.Sigmoid, lambda m, x: sigmoid(x)),
    _elementwise(nn.SiLU, lambda m, x: x * sigmoid(x)),
    _elementwise(nn.Softplus, _softplus, init(), init(beta=0.5, threshold=2.0)),
    _elementwise(
        nn.Softshrink, lambda m, x: x - x.clamp(-m.lambd, m.lambd), init(), init(lambd=2.0)
    ),
    _elementwise(nn.Softsign, lambda m, x: x / (1 + x.abs())),
    _elementwise(nn.Tanh, lambda m, x: tanh(x)),
    _elementwise(nn.Tanhshrink, lambda m, x: x - tanh(x)),
    _elementwise(nn.Threshold, lambda m, x: torch.where(x > m.threshold, x, m.value), init(2, -1)),
    _over_dim(nn.GLU, _glu),
    _over_dim(nn.LogSoftmax, lambda m, x: log_softmax(x, m.dim)),
    _over_dim(nn.Softmax, lambda m, x: log_softmax(x, m.dim).exp()),
    _over_dim(nn.Softmin, lambda m, x: log_softmax(-x, m.dim).exp()),
    entry(
        nn.Softmax2d,
        lambda m, x: log_softmax(x, -3).exp(),
        lambda make: [(init(), make(2, 5, 3, 4)), (init(), make(5, 3, 4))],
    ),
]
