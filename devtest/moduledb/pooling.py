"""Pooling and unpooling."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from devtest.core.marks import Function
from devtest.moduledb.shorthand import HALVES, entry, init, no_cpu_kernel, per_dim
from devtest.moduledb.windows import windows
from devtest.nninfo.module_info import ModuleInfo
from devtest.opdb.shorthand import defect

Tensor = torch.Tensor

_SIZES = {1: (11,), 2: (7, 6), 3: (5, 4, 6)}


def _average(m: Any, x: Tensor, dims: int) -> Tensor:
    slide = functools.partial(windows, dims=dims, kernel=m.kernel_size, ceil_mode=m.ceil_mode)
    slide = functools.partial(slide, stride=m.stride, padding=m.padding)
    counts = slide(torch.ones_like(x), fills=(m.count_include_pad, 0)).sum(-1)
    return slide(x).sum(-1) / (getattr(m, "divisor_override", None) or counts)


def _power_sum(m: Any, x: Tensor, dims: int) -> Tensor:
    patches = windows(x, dims, m.kernel_size, m.stride or m.kernel_size)
    return patches.pow(m.norm_type).sum(-1).pow(1 / m.norm_type)


def _maximum(m: Any, x: Tensor, dims: int) -> Any:
    settings = dims, m.kernel_size, m.stride, m.padding, m.dilation, m.ceil_mode
    values, chosen = windows(x, *settings, fills=(-math.inf, -math.inf)).max(-1)
    if not m.return_indices:
        return values
    shape = x.shape[-dims:]
    positions = windows(torch.arange(shape.numel()).view(shape).expand(x.shape), *settings)
    return values, positions.gather(-1, chosen[..., None])[..., 0]


def _adaptive(reduce: Callable[[Tensor, int], Tensor], m: Any, x: Tensor, dims: int) -> Tensor:
    # Starting with the last dim, the first of equal maxima is the one that gets the gradient.
    for dim, count in reversed([*enumerate(per_dim(m.output_size, dims), -dims)]):
        size = x.shape[dim]
        ranges = [(i * size // count, -(-(i + 1) * size // count)) for i in range(count or 0)]
        parts = [reduce(x.narrow(dim, start, end - start), dim) for start, end in ranges]
        x = torch.stack(parts, dim) if count else x
    return x


def _fractional_maximum(m: Any, x: Tensor, dims: int) -> Tensor:
    (samples,) = m.buffers()
    samples = samples.detach().flip(-1) if dims == 2 else samples.detach()
    sizes = x.shape[-dims:]
    x = windows(x, dims, m.kernel_size).max(-1).values
    for axis, count in enumerate(m.output_size):
        last, offset = sizes[axis] - m.kernel_size[axis], samples[: len(x), :, axis, None]
        step = last / (count - 1)
        starts = ((torch.arange(count) + offset) * step).long() - (offset * step).long()
        starts[..., -1] = last
        shape = [count if each == axis else 1 for each in range(dims)]
        x = x.take_along_dim(starts.view(*starts.shape[:2], *shape), 2 + axis)
    return x


def _unpool(m: Any, x: Tensor, indices: Tensor, dims: int) -> Tensor:
    settings = zip(x.shape[-dims:], m.stride, m.padding, m.kernel_size, strict=True)
    shape = [(size - 1) * step - 2 * amount + kernel for size, step, amount, kernel in settings]
    indices = indices.flatten(-dims)
    if (indices.sort().values.diff() == 0).any():
        raise ValueError("With a repeated index, either value may be written.")
    result = x.new_zeros(*x.shape[:-dims], math.prod(shape)).scatter(-1, indices, x.flatten(-dims))
    return result.unflatten(-1, shape)  # type: ignore[no-any-return]


def _family(
    name: str,
    formula: Function,
    settings: Callable[[int], list[Any]],
    low: float = -2,
    **options_by_dims: dict[str, Any],
) -> list[ModuleInfo]:
    """Describe a pooling module in 1, 2 and 3 dims. The last of its settings gets no batch."""

    def cases(dims: int, make: Any) -> list[tuple[Any, ...]]:
        *batched, last = settings(dims)
        found = [(each, make(2, 3, *_SIZES[dims], low=low)) for each in batched]
        return [*found, (last, make(3, *_SIZES[dims], low=low))]

    return [
        entry(
            getattr(nn, f"{name}{dims}d"),
            functools.partial(formula, dims=dims),
            functools.partial(cases, dims),
            gradcheck_nondet_tol=1e-12 if dims > 1 else 0.0,
            **options_by_dims.get(f"in_{dims}d", {}),
        )
        for dims in (1, 2, 3)
    ]


def _average_settings(dims: int) -> list[Any]:
    divisor = {"divisor_override": 5} if dims > 1 else {}
    return [
        init(2),
        init(3, 2, 1, ceil_mode=True, count_include_pad=False),
        init(4, 3, 1, ceil_mode=True),
        init((3, 2, 1)[:dims], 1, **divisor),
    ]


def _maximum_settings(dims: int) -> list[Any]:
    return [init(2), init(3, 2, 1, return_indices=True, ceil_mode=True), init(2, 1, dilation=2)]


def _adaptive_settings(dims: int) -> list[Any]:
    return [init(3), init(1), init((4, None, 5)[:dims])]


def _fractional(module_cls: type[nn.Module], dims: int) -> ModuleInfo:
    def cases(make: Any) -> list[tuple[Any, ...]]:
        # With multiples of 1/8, the positions of the windows are exact in every dtype.
        samples = make.constant.of(torch.randint(8, (2, 3, dims), device="cpu") / 8)
        made = init(2, output_size=3, _random_samples=samples)
        return [(made, make(2, 3, *(7, 5, 6)[:dims]))]

    formula = functools.partial(_fractional_maximum, dims=dims)
    return entry(module_cls, formula, cases, gradcheck_nondet_tol=1e-12)


def _unpooling(module_cls: type[nn.Module], dims: int) -> ModuleInfo:
    def cases(make: Any) -> list[tuple[Any, ...]]:
        shape = (5, 2, 3)[:dims]
        indices = make.index(math.prod(shape) * 2**dims, 2, 4, math.prod(shape), unique=True)
        return [(init(2), make(2, 4, *shape), indices.unflatten(-1, shape))]

    return entry(module_cls, functools.partial(_unpool, dims=dims), cases)


_NO_HALVES: dict[str, Any] = {"skips": [no_cpu_kernel(*HALVES)]}
_ADDS_IN_16_BITS = defect(
    "it adds 16-bit floats in their own dtype, so that most of a long window is lost",
    dtypes=HALVES,
    when=lambda m, x: max(x.shape[-3:]) > 32,
)

MODULES = [
    *_family("AvgPool", _average, _average_settings, in_3d=_NO_HALVES),
    *_family(
        "MaxPool",
        _maximum,
        _maximum_settings,
        in_2d={"errors": lambda make: [(init(2), make(5, 5), RuntimeError, "3D or 4D")]},
    ),
    *_family("LPPool", _power_sum, lambda _: [init(2, 2), init(1.5, 3, 1)], 0.1, in_3d=_NO_HALVES),
    *_family(
        "AdaptiveAvgPool",
        functools.partial(_adaptive, torch.mean),
        _adaptive_settings,
        in_3d={"defects": [_ADDS_IN_16_BITS]},
    ),
    *_family(
        "AdaptiveMaxPool",
        functools.partial(_adaptive, lambda x, dim: x.max(dim).values),
        _adaptive_settings,
    ),
    _fractional(nn.FractionalMaxPool2d, 2),
    _fractional(nn.FractionalMaxPool3d, 3),
    _unpooling(nn.MaxUnpool1d, 1),
    _unpooling(nn.MaxUnpool2d, 2),
    _unpooling(nn.MaxUnpool3d, 3),
]
