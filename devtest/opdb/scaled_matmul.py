"""Products of float8 matrices, each with one scale, or with one for each row or column."""

import functools
import unittest
from collections.abc import Iterator
from typing import Any

import torch

from devtest.opdb.dim_helpers import require
from devtest.opdb.shorthand import Make, errors, samples
from devtest.opinfo.info import OpInfo
from devtest.opinfo.sample_input import SampleInput
from devtest.opinfo.skips import DecorateInfo
from devtest.tensors.dtype_sets import float8_types


def _scaled_mm(
    a: Any, b: Any, scale_a: Any, scale_b: Any, bias: Any = None, *, out_dtype: Any
) -> Any:
    require(a.ndim == b.ndim == 2 and (bias is None or bias.shape == b.shape[1:]), "matrices")
    by_row = (scale_a.shape, scale_b.shape) == ((len(a), 1), (1, b.shape[1]))
    require(by_row or scale_a.size == scale_b.size == 1, "scales of one kind")
    return (a * scale_a) @ (b * scale_b) + (0 if bias is None else bias)


def _suits_a_gpu(a: torch.Tensor, b: torch.Tensor, *others: torch.Tensor, out_dtype: Any) -> bool:
    """Require the sizes and layouts of cuBLAS, which are stricter than those of the CPU."""
    is_packed = all(x.is_contiguous() and not x.storage_offset() for x in (a, b.mT, *others))
    return is_packed and b.shape[0] % 16 == b.shape[1] % 16 == 0


def _operands(make: Make, by_row: bool) -> tuple[torch.Tensor, ...]:
    """Return the matrices and their scales, in the sizes and layouts that CUDA requires."""
    scale = functools.partial(make.constant, dtype=torch.float32, low=0.25, high=2)
    scales = (scale(5, 1), scale(1, 32)) if by_row else (scale(), scale())
    return make.constant(5, 16), make.constant(32, 16).T, *scales


@samples
def _samples(make: Make) -> Iterator[Any]:
    bias = make.constant(32, dtype=torch.bfloat16)
    yield SampleInput(*_operands(make, by_row=False), out_dtype=torch.float32)
    yield SampleInput(*_operands(make, by_row=False), bias, out_dtype=torch.bfloat16)
    yield SampleInput(*_operands(make, by_row=True), out_dtype=torch.bfloat16)


@errors
def _errors(make: Make) -> Iterator[Any]:
    a, b, *scales = _operands(Make(make.op, make.device, torch.float8_e4m3fn), by_row=False)
    yield (a, b.T, *scales), "cannot be multiplied"


_SKIP = unittest.skip("float8 products need compute capability 8.9")
_OLDER_GPUS = [
    DecorateInfo(_SKIP, device_type="sim"),
    DecorateInfo(
        _SKIP, device_type="cuda", active_if=lambda _: torch.cuda.get_device_capability() < (8, 9)
    ),
]

OPS = [
    OpInfo(
        "torch._scaled_mm",
        _scaled_mm,
        valid=_suits_a_gpu,
        dtypes=float8_types(),
        sample_inputs_func=_samples,
        error_inputs_func=_errors,
        skips=_OLDER_GPUS,
        supports_autograd=False,
    )
]
