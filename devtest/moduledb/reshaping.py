"""Modules that move elements: padding, reshaping, shuffling, folding and upsampling."""

import functools
import math
from typing import Any

import torch
from torch import nn

from devtest.moduledb.shorthand import entry, init, per_dim
from devtest.moduledb.windows import pad, windows
from devtest.nninfo.module_info import ModuleInfo
from devtest.opdb.shorthand import defect
from devtest.opinfo.skips import Defect

Tensor = torch.Tensor

_PADDING_MODES = {
    "Circular": "circular",
    "Constant": "constant",
    "Reflection": "reflect",
    "Replication": "replicate",
    "Zero": "constant",
}


def _pad(m: Any, x: Tensor, mode: str) -> Tensor:
    amounts = [*zip(m.padding[::2], m.padding[1::2], strict=True)][::-1]
    return pad(x, amounts, mode, getattr(m, "value", 0))


def _padding(name: str, dims: int) -> ModuleInfo:
    sizes, fill = (6, 4, 5)[:dims], (1.5,) if name == "Constant" else ()
    amounts = (1, 3, 2, 0, 0, 1)[: 2 * dims]

    def errors(make: Any) -> list[tuple[Any, ...]]:
        return [(init(1), make(3), ValueError, r"expected .*D input \(got 1D input\)")]

    return entry(
        getattr(nn, f"{name}Pad{dims}d"),
        functools.partial(_pad, mode=_PADDING_MODES[name]),
        lambda make: [
            (init(amounts, *fill), make(2, 3, *sizes)),
            (init(1, *fill), make(3, *sizes)),
        ],
        errors if name == "Circular" else None,
        gradcheck_nondet_tol=1e-12 if name.startswith("Re") and dims > 1 else 0.0,
    )


def _flatten(m: Any, x: Tensor) -> Tensor:
    start, end = m.start_dim % x.ndim, m.end_dim % x.ndim + 1
    return x.reshape(*x.shape[:start], math.prod(x.shape[start:end]), *x.shape[end:])


def _pixel_shuffle(m: Any, x: Tensor) -> Tensor:
    blocks = x.unflatten(-3, (-1, m.upscale_factor, m.upscale_factor))
    return torch.einsum("...cijhw->...chiwj", blocks).flatten(-2).flatten(-3, -2)


def _pixel_unshuffle(m: Any, x: Tensor) -> Tensor:
    blocks = x.unflatten(-2, (-1, m.downscale_factor)).unflatten(-1, (-1, m.downscale_factor))
    return torch.einsum("...chiwj->...cijhw", blocks).flatten(-5, -3)


def _patches(m: Any, x: Tensor, fill: int = 0) -> Tensor:
    """Return the dims of channels, positions in the kernel, and windows."""
    found = windows(x, 2, m.kernel_size, m.stride, m.padding, m.dilation, fills=(fill, fill))
    return found.flatten(-3, -2).mT


def _fold(m: Any, x: Tensor) -> Tensor:
    count = math.prod(m.output_size)
    targets = _patches(m, torch.arange(count).view(m.output_size), fill=count)
    x = x.unflatten(-2, (-1, len(targets))).flatten(-2)
    sums = x.new_zeros(*x.shape[:-1], count + 1).index_add(-1, targets.flatten(), x)
    return sums[..., :count].unflatten(-1, m.output_size)  # type: ignore[no-any-return]


def _cubic_weight(distance: Tensor) -> Tensor:
    near = (1.25 * distance - 2.25) * distance**2 + 1
    return torch.where(distance < 1, near, -0.75 * (distance - 1) * (distance - 2) ** 2)


def _resample(m: Any, x: Tensor, count: int, step: float) -> Tensor:
    """Resample the last dim to ``count`` elements that are ``step`` apart."""
    size, outputs = x.shape[-1], torch.arange(count, dtype=torch.float64)
    if m.mode == "nearest":
        return x[..., (outputs * step).long()]
    if m.align_corners:
        positions = outputs * (size - 1) / max(count - 1, 1)
    else:
        positions = (outputs + 0.5) * step - 0.5
    offsets = torch.arange(-1, 3) if m.mode == "bicubic" else torch.arange(2)
    sources = positions.floor()[:, None] + offsets
    distances = (positions[:, None] - sources).abs()
    weights = _cubic_weight(distances) if m.mode == "bicubic" else 1 - distances
    return (x[..., sources.long().clamp(0, size - 1)] * weights.to(x.dtype)).sum(-1)


def _upsample(m: Any, x: Tensor) -> Tensor:
    dims = x.ndim - 2
    settings = zip(per_dim(m.size, dims), per_dim(m.scale_factor, dims), strict=True)
    for dim, (count, factor) in enumerate(settings, 2):
        size = x.shape[dim]
        count, step = (int(size * factor), 1 / factor) if factor else (count, size / count)
        x = _resample(m, x.movedim(dim, -1), count, step).movedim(-1, dim)
    return x


def _image_upsampling(module_cls: type[nn.Module]) -> ModuleInfo:
    return entry(
        module_cls,
        _upsample,
        lambda make: [(init(scale_factor=2), make(2, 3, 4, 5)), (init((7, 3)), make(1, 2, 4, 5))],
        gradcheck_nondet_tol=1e-12,
    )


def _keeps_empty_shape(derivative: int) -> Defect:
    reason = "pixel_unshuffle returns an empty input with its shape unchanged"
    return defect(reason, when=lambda m, x: x.numel() == 0, derivative=derivative)


MODULES = [
    *(_padding(name, dims) for name in _PADDING_MODES for dims in (1, 2, 3)),
    entry(
        nn.Flatten, _flatten, lambda make: [(init(), make(2, 3, 5)), (init(0, 1), make(2, 3, 5))]
    ),
    entry(
        nn.Unflatten,
        lambda m, x: x.reshape(*x.shape[: m.dim], *m.unflattened_size, *x.shape[m.dim + 1 :]),
        lambda make: [(init(1, (2, 3)), make(4, 6, 5))],
    ),
    entry(
        nn.ChannelShuffle,
        lambda m, x: x.unflatten(1, (m.groups, -1)).transpose(1, 2).flatten(1, 2),
        lambda make: [(init(2), make(3, 6, 4, 5))],
    ),
    entry(
        nn.PixelShuffle,
        _pixel_shuffle,
        lambda make: [(init(2), make(2, 8, 3, 5))],
        defects=[_keeps_empty_shape(derivative=1)],
    ),
    entry(
        nn.PixelUnshuffle,
        _pixel_unshuffle,
        lambda make: [(init(2), make(2, 3, 4, 6))],
        defects=[_keeps_empty_shape(derivative=0)],
    ),
    entry(
        nn.Unfold,
        lambda m, x: _patches(m, x).flatten(-3, -2),
        lambda make: [(init((2, 3)), make(2, 3, 4, 5)), (init(2, 2, 1, 2), make(3, 4, 5))],
    ),
    entry(
        nn.Fold,
        _fold,
        lambda make: [
            (init((4, 5), (2, 3)), make(2, 12, 9)),
            (init((4, 5), 2, 2, 1, 2), make(8, 6)),
        ],
    ),
    entry(
        nn.Upsample,
        _upsample,
        lambda make: [
            (init(scale_factor=2), make(2, 3, 4, 5)),
            (init(scale_factor=1.5, mode="linear"), make(2, 3, 5)),
            (init((7, 3), mode="bilinear"), make(1, 2, 4, 5)),
            (init((7, 6), mode="bicubic", align_corners=True), make(1, 2, 4, 5)),
            (init(4, mode="trilinear"), make(1, 2, 3, 2, 5)),
        ],
        gradcheck_nondet_tol=1e-12,
    ),
    _image_upsampling(nn.UpsamplingBilinear2d),
    _image_upsampling(nn.UpsamplingNearest2d),
]
