"""Convolutions, transposed ones and their lazy forms."""

from typing import Any

import torch
from torch import nn

from devtest.moduledb.shorthand import entry, init, no_cpu_kernel
from devtest.moduledb.windows import pad, windows
from devtest.nninfo.module_info import ModuleInfo

Tensor = torch.Tensor

_COMPLEX = (torch.complex64, torch.complex128, torch.complex32)


def _correlate(m: Any, padded: Tensor, weight: Tensor, stride: Any) -> Tensor:
    """``weight`` has the dims of groups, outputs, inputs and positions in the kernel."""
    dims = len(m.kernel_size)
    patches = windows(padded, dims, m.kernel_size, stride, 0, m.dilation)
    grouped = patches.flatten(-dims - 1, -2).unflatten(-3, (m.groups, -1))
    result = torch.einsum("...gipk,goik->...gop", grouped, weight).flatten(-3, -2)
    if m.bias is not None:
        result = result + m.bias[:, None]
    return result.unflatten(-1, patches.shape[-dims - 1 : -1])  # type: ignore[no-any-return]


def _reaches(m: Any) -> list[int]:
    return [(size - 1) * gap for size, gap in zip(m.kernel_size, m.dilation, strict=True)]


def _convolution(m: Any, x: Tensor) -> Tensor:
    if m.padding == "same":
        amounts = [(reach // 2, reach - reach // 2) for reach in _reaches(m)]
    else:
        amounts = [(amount, amount) for amount in m.padding]
    weight = m.weight.flatten(2).unflatten(0, (m.groups, -1))
    return _correlate(m, pad(x, amounts, m.padding_mode), weight, m.stride)


def _transposed_convolution(m: Any, x: Tensor) -> Tensor:
    """Put zeros between the elements, and convolve with the mirrored kernel."""
    amounts = []
    settings = zip(m.stride, _reaches(m), m.padding, m.output_padding, strict=True)
    for dim, (step, reach, cropped, added) in enumerate(settings, x.ndim - len(m.stride)):
        x = torch.stack([x, *[torch.zeros_like(x)] * (step - 1)], dim + 1).flatten(dim, dim + 1)
        amounts.append((reach - cropped, reach - cropped + added - (step - 1)))
    weight = m.weight.flatten(2).flip(2).unflatten(0, (m.groups, -1)).transpose(1, 2)
    return _correlate(m, pad(x, amounts, "zeros"), weight, 1)


def _entry(name: str, dims: int) -> ModuleInfo:
    is_lazy, is_transposed = name.startswith("Lazy"), name.endswith("Transpose")
    channels, sizes = (6,) if is_lazy else (4, 6), (5, 4, 3)[:dims]
    kernel = (3, 2, 2)[:dims]
    settings: list[dict[str, Any]] = [{"stride": 2, "padding": 1, "groups": 2, "bias": False}]
    if is_transposed:
        settings.append({"stride": 2, "output_padding": 1, "dilation": 2})
    else:
        modes = ["circular", "reflect", "replicate"]
        settings.append({"padding": "same", "dilation": 2, "padding_mode": modes[dims - 1]})

    def cases(make: Any) -> list[tuple[Any, ...]]:
        usual = init(*channels, kernel), make(2, 4, *sizes)
        if is_lazy:  # After its first call, it is the ordinary module.
            return [usual]
        others = [(init(*channels, kernel, **each), make(1, 4, *sizes)) for each in settings]
        return [usual, *others, (init(*channels, 1), make(4, *sizes))]

    has_complex = is_transposed and not is_lazy
    return entry(
        getattr(nn, f"{name}{dims}d"),
        _transposed_convolution if is_transposed else _convolution,
        cases,
        dtypes=(torch.float32, torch.float64, *(_COMPLEX if has_complex else ())),
        skips=[no_cpu_kernel(torch.complex32)],
        module_memformat_affects_out=True,
        gradcheck_nondet_tol=1e-12,
    )


MODULES = [
    _entry(name, dims)
    for name in ("Conv", "ConvTranspose", "LazyConv", "LazyConvTranspose")
    for dims in (1, 2, 3)
]
