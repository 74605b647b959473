"""The operators of ``torch.masked``, which ignore the elements at which a mask is False.

Most of them are undefined for a row that is entirely masked out, so ``valid`` rejects such input.
"""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from devtest.opdb.dim_helpers import (
    as_rows,
    axes_of,
    from_rows,
    require,
    to_accumulation_dtype,
    with_keepdim,
)
from devtest.opdb.nn.float16_defects import epsilon_underflows, overflows
from devtest.opdb.nn.softmax import log_softmax, softmax
from devtest.opdb.order_statistics import READS_PAST_AN_EXPANDED_DIM
from devtest.opdb.reduction_helpers import Values, near_one, products_stay_in_range
from devtest.opdb.shorthand import (
    FLOATS,
    FORWARD_AD,
    INEXACT,
    NUMBERS,
    NUMBERS_AND_BOOL,
    REAL,
    Make,
    defect,
    errors,
    samples,
    scipy_special,
)
from devtest.opinfo.families import ReductionOpInfo
from devtest.opinfo.info import Function, OpInfo, SampleGenerator
from devtest.opinfo.sample_input import SampleInput
from devtest.opinfo.skips import Defect

# References


def _kept(x: Any, mask: Any) -> Any:
    """Return which elements of ``x`` count."""
    return np.broadcast_to(True if mask is None else mask.astype(bool), x.shape)


def _filled(x: Any, mask: Any, value: float) -> Any:
    return np.where(_kept(x, mask), x, x.dtype.type(value))


def _reduction_ref(function: Function) -> Function:
    """Wrap a NumPy reduction that takes ``where``. Other keywords pass through."""

    def ref(
        x: Any, dim: Any = None, *, keepdim: bool = False, mask: Any = None, **more: Any
    ) -> Any:
        options = {"axis": axes_of(x, dim), "keepdims": keepdim, "where": _kept(x, mask)}
        return function(to_accumulation_dtype(x), **options, **more)

    return ref


def _amax(x: Any, **options: Any) -> Any:
    return np.max(x, initial=np.fmin.reduce(x, None), **options)


def _amin(x: Any, **options: Any) -> Any:
    return np.min(x, initial=np.fmax.reduce(x, None), **options)


def _var(x: Any, *, correction: float = 1, **options: Any) -> Any:
    return np.var(x, ddof=correction, **options)


def _std(x: Any, **options: Any) -> Any:
    return np.sqrt(_var(x, **options))


def _logsumexp(x: Any, *, where: Any, **options: Any) -> Any:
    result = scipy_special.logsumexp(np.where(where, x, -np.inf), **options)
    return result if x.dtype.kind in "fc" else np.trunc(result)


def _position(extreme: Function) -> Function:
    def ref(x: Any, dim: int | None = None, *, keepdim: bool = False, mask: Any = None) -> Any:
        rows, kept = as_rows(x, dim), as_rows(_kept(x, mask), dim)
        best = extreme(rows, axis=-1, keepdims=True, where=kept)
        first = (kept & ((rows == best) | (rows != rows))).argmax(-1)
        return with_keepdim(first, x, dim, keepdim)

    return ref


def _median(x: Any, dim: int = -1, *, keepdim: bool = False, mask: Any = None) -> Any:
    rows, kept = as_rows(x, dim), as_rows(_kept(x, mask), dim)
    ordered = np.sort(np.where(kept, rows, np.inf))
    middle = np.take_along_axis(ordered, (kept.sum(-1, keepdims=True) - 1) // 2, -1)[..., 0]
    is_number = kept.any(-1) & ~np.isnan(ordered[..., -1])
    return with_keepdim(np.where(is_number, middle, np.nan), x, dim, keepdim)


def _norm(
    x: Any, ord: float = 2.0, dim: Any = None, *, keepdim: bool = False, mask: Any = None
) -> Any:
    require(x.size or 0 <= ord < math.inf, "elements for this order")
    rest = _filled(x, mask, np.inf if ord < 0 else 0)
    return np.linalg.vector_norm(rest, axis=axes_of(x, dim), keepdims=keepdim, ord=ord)


def _normalize(x: Any, ord: float, dim: int, *, eps: float = 1e-12, mask: Any = None) -> Any:
    return _filled(x, mask, 0) / np.maximum(_norm(x, ord, dim, keepdim=True, mask=mask), eps)


def _running(function: np.ufunc) -> Function:
    def ref(x: Any, dim: int, *, mask: Any = None) -> Any:
        rows = as_rows(_filled(x, mask, function.identity), dim)
        return from_rows(function.accumulate(rows, -1, x.dtype), x, dim)

    return ref


def _softmax_ref(function: Function, sign: int = 1) -> Function:
    return lambda x, dim, *, mask=None: function(_filled(sign * x, mask, -np.inf), dim)


def _logaddexp(x: Any, y: Any, *, input_mask: Any = None, other_mask: Any = None) -> Any:
    return np.logaddexp(_filled(x, input_mask, -np.inf), _filled(y, other_mask, -np.inf))


# Domains


def _kept_tensor(x: torch.Tensor, mask: torch.Tensor | None) -> torch.Tensor:
    return torch.ones_like(x, dtype=torch.bool) if mask is None else mask.bool().expand_as(x)


def _keeps_part_of_each_row(
    x: torch.Tensor, dim: Any = None, *, mask: Any = None, **options: Any
) -> bool:
    return bool(_kept_tensor(x, mask).any(axes_of(x, dim)).all())


def _has_a_norm(x: torch.Tensor, ord: float = 2.0, dim: Any = None, **options: Any) -> bool:
    return ord >= 0 or _keeps_part_of_each_row(x, dim, **options)


def _has_a_variance(
    x: torch.Tensor, dim: Any = None, *, correction: float = 1, mask: Any = None, **options: Any
) -> bool:
    return bool((_kept_tensor(x, mask).sum(axes_of(x, dim)) > max(correction, 0)).all())


def _is_not_constant(x: torch.Tensor, dim: Any = None, *, mask: Any = None, **options: Any) -> bool:
    """Reject constant rows: at a variance of 0, the square root magnifies errors without bound."""
    values, kept = x.to(torch.complex128).numpy(force=True), _kept_tensor(x, mask).numpy()
    if not _has_a_variance(x, dim, mask=mask, **options):
        return False
    largest, smallest = (f(values, axis=axes_of(x, dim), where=kept) for f in (_amax, _amin))
    return bool((largest != smallest).all())


def _products_stay_in_range(
    x: torch.Tensor, dim: Any = None, *, mask: Any = None, **options: Any
) -> bool:
    return products_stay_in_range(x.where(_kept_tensor(x, mask), 1), dim)


def _keeps_one_operand(
    x: torch.Tensor, y: torch.Tensor, *, input_mask: Any = None, other_mask: Any = None
) -> bool:
    return bool((_kept_tensor(x, input_mask) | _kept_tensor(y, other_mask)).all())


def _on_kept_elements(op: Function, x: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
    """A ``gradcheck_wrapper`` for a result that is infinite where it is masked out."""
    result: torch.Tensor = op(x, *args, **kwargs)
    return result.where(_kept_tensor(x, kwargs.get("mask")), 0)


# Samples


def _mask(make: Make, *shape: int) -> torch.Tensor:
    """Return a random mask that keeps at least every second element along each dim."""
    is_kept = (np.indices(shape).sum(0) % 2 == 0) | (torch.rand(shape, device="cpu") < 0.3).numpy()
    return torch.tensor(is_kept, device=make.device)


def _reduction_samples(
    *more: dict[str, Any], values: Values = Make.__call__, several_dims: bool = True
) -> SampleGenerator:
    """Make samples with a full mask, a broadcast one and none, and one for each of ``more``."""

    def write(make: Make) -> Iterator[Any]:
        yield SampleInput(values(make, 3, 5, 4), dim=1, keepdim=True, mask=_mask(make, 3, 5, 4))
        yield SampleInput(values(make, 4, 7), dim=-1, keepdim=False, mask=_mask(make, 7))
        yield SampleInput(values(make, 2, 6), mask=_mask(make, 2, 6))
        if several_dims:
            yield SampleInput(values(make, 3, 2, 4), dim=(0, -1), mask=_mask(make, 3, 2, 4))
        yield SampleInput(values(make, 5, 3), dim=0)
        for keywords in more:
            yield SampleInput(values(make, 3, 6), dim=1, mask=_mask(make, 3, 6), **keywords)

    return samples(write)


def _row_samples(*orders: float, values: Values = Make.__call__) -> SampleGenerator:
    """Make samples for an operator that takes one dim, after one of ``orders`` if there are any."""

    def write(make: Make) -> Iterator[Any]:
        calls = [((2, 5, 4), 1, _mask(make, 2, 5, 4)), ((4, 7), -1, _mask(make, 7))]
        for number, (shape, dim, mask) in enumerate([*calls, ((5, 3), 0, None)]):
            yield SampleInput(values(make, *shape), *orders[number : number + 1], dim, mask=mask)

    return samples(write)


@samples
def _median_samples(make: Make) -> Iterator[Any]:
    yield from _row_samples()(make.op, make.device, make.dtype, make.requires_grad)
    if not make.requires_grad:  # The result is NaN, which is why only floats are supported.
        yield SampleInput(make(2, 3), 0, mask=_mask(make, 3) & False)


@samples
def _logaddexp_samples(make: Make) -> Iterator[Any]:
    mask = _mask(make, 3, 7)
    yield SampleInput(make(3, 7), make(3, 7), input_mask=mask, other_mask=~mask | make.mask(3, 7))
    yield SampleInput(make(4, 5), make(5), input_mask=_mask(make, 5))
    yield make(6), make(6)


def _errors(*orders: float) -> SampleGenerator:
    def write(make: Make) -> Iterator[Any]:
        x, mask = make(2, 3), make.mask(4, 2, 3)
        yield SampleInput(x, *orders, 2), "out of range", IndexError
        yield SampleInput(x, *orders, 0, mask=mask), "expected broadcastable mask", IndexError

    return errors(write)


# Defects


def _prefers_a_masked_element(x: torch.Tensor, dim: Any = None, **options: Any) -> bool:
    """Return whether a kept element equals the value that stands in for the masked ones."""
    kept = _kept_tensor(x, options.get("mask"))
    if x.is_floating_point():
        return bool(x[kept].isinf().any() and not kept.all())
    limits = torch.iinfo(x.dtype)
    return bool(((x[kept] == limits.min) | (x[kept] == limits.max)).any() and not kept.all())


def _has_inexact_positions(x: torch.Tensor, dim: Any = None, **options: Any) -> bool:
    count = math.prod(x.shape[axis] for axis in axes_of(x, dim))
    positions = torch.arange(count)
    return not torch.equal(positions.to(x.dtype).long(), positions)


def _has_a_row_of_zeros(x: torch.Tensor, ord: float, dim: int, *, mask: Any = None) -> bool:
    return not ((x != 0) & _kept_tensor(x, mask)).any(dim).all()


def _sum_overflows(power: int) -> Defect:
    def when(x: torch.Tensor, dim: Any = None, **options: Any) -> bool:
        return bool(((2 * x.double().abs()) ** power).nansum(axes_of(x, dim)).max() > 65504)

    return overflows("the sum", when, match="(?i)nan|inf", all_devices=True)


_POSITION_DEFECTS = [
    defect(
        "the index is converted to the dtype of the input, which may not hold it",
        when=_has_inexact_positions,
        all_devices=True,
    ),
    defect(
        "a masked-out element is chosen if the others are at the end of the dtype's range",
        when=_prefers_a_masked_element,
        all_devices=True,
    ),
]
_NEGATIVE_ORDER = defect(
    "for a finite negative order, a masked-out element counts as 0 and makes the norm 0",
    when=lambda x, ord=2, *args, mask=None, **options: -math.inf < ord < 0 and mask is not None,
    all_devices=True,
)
_NORMALIZE_DEFECTS = [
    _NEGATIVE_ORDER,
    epsilon_underflows(_has_a_row_of_zeros, all_devices=True),
    overflows(
        "the norm",
        lambda x, ord, dim, mask=None: (x.double().norm(ord, dim) > 65504).any(),
        all_devices=True,
    ),
]
_DROPS_NAN = defect(
    "a NaN is ignored though the mask keeps it",
    when=lambda x, *args, **options: x.isnan().any(),
    match="NaN mismatches|Expected nan",
    all_devices=True,
)
_NAN_BESIDE_INFINITY = defect(
    "the second derivative of logaddexp is NaN if an operand is -inf, as a masked-out one is",
    when=lambda x, y, **masks: not all(mask.all() for mask in masks.values()),
    match="(?i)nan",
    derivative=2,
    all_devices=True,
)

# Entries


def _entry(kind: type[OpInfo], name: str, ref: Function, dtypes: Any, **options: Any) -> OpInfo:
    usual: dict[str, Any] = {
        "valid": _keeps_part_of_each_row,
        "error_inputs_func": _errors(),
        "supports_out": False,
        **(FORWARD_AD if options.get("supports_autograd", True) else {}),
    }
    return kind(f"masked.{name}", ref, dtypes=dtypes, **usual | options)


def _reduction(name: str, ref: Function, dtypes: Any, **options: Any) -> OpInfo:
    usual = {"sample_inputs_func": _reduction_samples(), "nan_policy": "propagate"}
    return _entry(ReductionOpInfo, name, ref, dtypes, **usual | options)


def _along_dim(name: str, ref: Function, dtypes: Any, **options: Any) -> OpInfo:
    return _entry(OpInfo, name, ref, dtypes, **{"sample_inputs_func": _row_samples()} | options)


_POSITION: dict[str, Any] = {
    "sample_inputs_func": _reduction_samples(several_dims=False),
    "defects": _POSITION_DEFECTS,
    "nan_policy": None,
    "supports_multiple_dims": False,
    "supports_autograd": False,
}
_VARIANCE: dict[str, Any] = {
    "sample_inputs_func": _reduction_samples({"correction": 0}, {"correction": 1.5}),
    "defects": [_sum_overflows(2)],
    "promotes_int_to_float": True,
    "check_batched_forward_grad": False,
}

OPS = [
    _reduction(
        "sum",
        _reduction_ref(np.sum),
        NUMBERS_AND_BOOL,
        valid=None,
        identity=0,
        promotes_int_to_int64=True,
    ),
    _reduction(
        "prod",
        _reduction_ref(np.prod),
        NUMBERS_AND_BOOL,
        sample_inputs_func=_reduction_samples(values=near_one),
        valid=_products_stay_in_range,
        identity=1,
        promotes_int_to_int64=True,
    ),
    _reduction("amax", _reduction_ref(_amax), REAL),
    _reduction("amin", _reduction_ref(_amin), REAL),
    _reduction("argmax", _position(_amax), REAL, **_POSITION),
    _reduction("argmin", _position(_amin), REAL, **_POSITION),
    _reduction(
        "mean",
        _reduction_ref(np.mean),
        INEXACT,
        promotes_int_to_float=True,
        defects=[_sum_overflows(1)],
    ),
    _reduction("var", _reduction_ref(_var), NUMBERS, valid=_has_a_variance, **_VARIANCE),
    _reduction("std", _reduction_ref(_std), NUMBERS, valid=_is_not_constant, **_VARIANCE),
    _reduction("logsumexp", _reduction_ref(_logsumexp), NUMBERS),
    _reduction(
        "norm",
        _norm,
        FLOATS,
        sample_inputs_func=_reduction_samples(
            *({"ord": p} for p in (0, 1, 3.0, math.inf, -math.inf))
        ),
        error_inputs_func=_errors(2),
        valid=_has_a_norm,
        defects=[_NEGATIVE_ORDER],
        identity=0,
        promotes_int_to_float=True,
    ),
    _along_dim(
        "median",
        _median,
        FLOATS,
        sample_inputs_func=_median_samples,
        valid=None,
        defects=[_DROPS_NAN, READS_PAST_AN_EXPANDED_DIM],
    ),
    _along_dim("cumsum", _running(np.add), NUMBERS, valid=None),
    _along_dim(
        "cumprod",
        _running(np.multiply),
        NUMBERS,
        sample_inputs_func=_row_samples(values=near_one),
        valid=_products_stay_in_range,
    ),
    _along_dim("softmax", _softmax_ref(softmax), FLOATS),
    _along_dim("softmin", _softmax_ref(softmax, -1), FLOATS),
    _along_dim(
        "log_softmax", _softmax_ref(log_softmax), FLOATS, gradcheck_wrapper=_on_kept_elements
    ),
    _along_dim(
        "normalize",
        _normalize,
        INEXACT,
        sample_inputs_func=_row_samples(2.0, 1.0, math.inf),
        error_inputs_func=_errors(2),
        valid=_has_a_norm,
        defects=_NORMALIZE_DEFECTS,
    ),
    _entry(
        OpInfo,
        "logaddexp",
        _logaddexp,
        FLOATS,
        sample_inputs_func=_logaddexp_samples,
        error_inputs_func=None,
        valid=_keeps_one_operand,
        defects=[_NAN_BESIDE_INFINITY],
        check_batched_forward_grad=False,
    ),
]
