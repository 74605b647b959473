"""Operators that copy a tensor, possibly to another dtype."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from devtest._compat.torch_tensors import negative_view
from devtest.opdb.dim_helpers import require
from devtest.opdb.shorthand import FORWARD_AD, NUMBERS_AND_BOOL, Make, defect, errors, samples
from devtest.opdb.ufunc_helpers import NO_GRADIENT, truncated
from devtest.opinfo.families import UnaryUfuncInfo
from devtest.opinfo.info import Function, OpInfo
from devtest.opinfo.sample_input import SampleInput
from devtest.tensors.dtype_sets import complex_types

_COPIES: dict[str, Any] = {"dtypes": NUMBERS_AND_BOOL, "supports_out": False, **FORWARD_AD}

_COMPLEX_ITEM_IS_NOT_TRACED = defect(
    "the fake kernel of item refuses complex numbers",
    tests=["test_compile", "test_export"],
    dtypes=complex_types(),
    match="NYI for|Unsupported",
    all_devices=True,
)


def _converted(x: Any, dtype: Any) -> Any:
    """Convert to a NumPy dtype. A real dtype other than bool drops the imaginary part."""
    return (x if np.dtype(dtype).kind in "bc" else x.real).astype(dtype)


def _method(name: str) -> dict[str, Any]:
    """Return the ``OpInfo`` options for a method that has no function form."""
    return {"op": getattr(torch.Tensor, name), "dtypes": NUMBERS_AND_BOOL, "supports_out": False}


def _cast(name: str, target: Any, **options: Any) -> UnaryUfuncInfo:
    return UnaryUfuncInfo(name, lambda x: _converted(x, target), **_method(name), **options)


def _cast_to_integers(name: str, target: Any) -> UnaryUfuncInfo:
    """Describe a cast to integers. Out of range, an integer wraps and a float is undefined."""

    def ref(x: Any) -> Any:
        return x.astype(target) if x.dtype.kind in "biu" else truncated(x.real, target)

    domain = (0, None) if target is np.uint8 else (None, None)
    return UnaryUfuncInfo(name, ref, domain=domain, **_method(name), **NO_GRADIENT)


@samples
def _to_samples(make: Make) -> Iterator[Any]:
    wide = torch.complex128 if make.dtype.is_complex else torch.float64
    yield SampleInput(make(3, 5), dtype=wide)
    yield SampleInput(make(2, 3, 4, 5), memory_format=torch.channels_last)
    yield SampleInput(make(7), **make.factory_kwargs, copy=True)
    yield SampleInput(make(3, 5), device="cpu")


def _to(x: Any, *, dtype: Any = None, **others: Any) -> Any:
    return _converted(_identity(x, **others), dtype or x.dtype)


def _identity(x: Any, *, memory_format: Any = None, **others: Any) -> Any:
    require(memory_format is not torch.channels_last or x.ndim == 4, "four dims for channels_last")
    return x


@samples
def _any_samples(make: Make) -> Iterator[Any]:
    yield from (make(3, 5), make(7), make(), make(2, 0))


@samples
def _format_samples(make: Make) -> Iterator[Any]:
    yield SampleInput(make(2, 3, 4, 5), memory_format=torch.channels_last)
    yield from (make(3, 5), make(4, 7, noncontiguous=True), make(), make(2, 0))


@errors
def _format_errors(make: Make) -> Iterator[Any]:
    yield SampleInput(make(2, 3), memory_format=torch.channels_last), "required rank 4 tensor"


def _resolve_entry(name: str, lazy_view: Function) -> OpInfo:
    def write(make: Make) -> Iterator[Any]:
        yield from (make(3, 5), make(), make(0))
        if make.dtype is not torch.bool:
            x = make(7)
            yield lazy_view(x.detach()).requires_grad_(x.requires_grad)

    return OpInfo(name, _identity, sample_inputs_func=samples(write), **_COPIES)


@samples
def _copy_samples(make: Make) -> Iterator[Any]:
    yield make(3, 5), make(3, 5)
    yield make(2, 4, 7), make(4, 1)
    yield make(7), make.mask(7)
    yield make(), make()


@samples
def _resize_samples(make: Make) -> Iterator[Any]:
    yield make.constant(4, 6), (3, 8)
    yield make.constant(3, 5), (2, 2)
    yield make.constant(7), ()


def _resized(x: Any, size: Any) -> Any:
    return x.ravel()[: np.prod(size, dtype=int)].reshape(np.empty(size, bool).shape)


def _run_on_copy(name: str) -> dict[str, Any]:
    """Return the ``OpInfo`` options that run an in-place method on a copy of the sample."""
    method = getattr(torch.Tensor, name)
    return {
        "op": lambda x, *args: method(x.clone(memory_format=torch.contiguous_format), *args),
        "method_variant": None,
        "inplace_variant": method,
        "dtypes": NUMBERS_AND_BOOL,
        "supports_out": False,
    }


OPS = [
    _cast("bfloat16", np.float64, **FORWARD_AD),
    _cast("half", np.float64, **FORWARD_AD),
    _cast("float", np.float64, **FORWARD_AD),
    _cast("double", np.float64, **FORWARD_AD),
    _cast(
        "chalf",
        np.complex128,
        gradcheck_wrapper=lambda op, x: torch.view_as_real(op(x)),
        **FORWARD_AD,
    ),
    _cast("cfloat", np.complex128, **FORWARD_AD),
    _cast("cdouble", np.complex128, **FORWARD_AD),
    _cast("bool", np.bool_, **NO_GRADIENT),
    _cast_to_integers("byte", np.uint8),
    _cast_to_integers("char", np.int8),
    _cast_to_integers("short", np.int16),
    _cast_to_integers("int", np.int32),
    _cast_to_integers("long", np.int64),
    OpInfo("to", _to, sample_inputs_func=_to_samples, **_method("to"), **FORWARD_AD),
    OpInfo(
        "item",
        lambda x: x.item(),
        sample_inputs_func=samples(lambda make: [make(), make(1), make(1, 1, 1)]),
        error_inputs_func=errors(lambda make: [(make(2), "cannot be converted to Scalar")]),
        defects=[_COMPLEX_ITEM_IS_NOT_TRACED],
        **_method("item"),
        **NO_GRADIENT,
    ),
    OpInfo(
        "clone",
        _identity,
        sample_inputs_func=_format_samples,
        error_inputs_func=_format_errors,
        check_batched_forward_grad=False,
        **_COPIES,
    ),
    OpInfo(
        "contiguous",
        _identity,
        sample_inputs_func=_format_samples,
        error_inputs_func=_format_errors,
        check_batched_forward_grad=False,
        **_method("contiguous"),
        **FORWARD_AD,
    ),
    _resolve_entry("resolve_conj", torch.conj),
    _resolve_entry("resolve_neg", negative_view),
    OpInfo(
        "copy",
        lambda x, src: np.broadcast_to(src, x.shape).astype(x.dtype),
        op=lambda x, src: torch.ops.aten.copy(x, src),
        sample_inputs_func=_copy_samples,
        error_inputs_func=errors(lambda make: [((make(2, 3), make(2)), "must match")]),
        dtypes=NUMBERS_AND_BOOL,
        supports_out=False,
        **NO_GRADIENT,
    ),
    OpInfo(
        "zero_",
        np.zeros_like,
        sample_inputs_func=_any_samples,
        **_run_on_copy("zero_"),
        **FORWARD_AD,
    ),
    OpInfo(
        "resize_",
        _resized,
        sample_inputs_func=_resize_samples,
        supports_tracing=False,
        **_run_on_copy("resize_"),
        **NO_GRADIENT,
    ),
    OpInfo(
        "resize_as_",
        lambda x, other: _resized(x, other.shape),
        sample_inputs_func=samples(
            lambda make: [(make.constant(4, 6), make.constant(*size)) for size in ((3, 8), (5,))]
        ),
        supports_tracing=False,
        **_run_on_copy("resize_as_"),
        **NO_GRADIENT,
    ),
]
