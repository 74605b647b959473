"""The subclasses of ``OpInfo`` for unary, binary and reduction operators.

Each has default samples, so an entry for such an operator needs little more than a name and dtypes.
"""

import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from devtest.compare.tolerance import is_inexact
from devtest.errors import UsageError
from devtest.opinfo.info import Dtypes, Function, OpInfo, SampleGenerator, accepts_extra_keywords
from devtest.opinfo.sample_input import ErrorInput, SampleInput
from devtest.tensors.creation import Device, make_tensor
from devtest.tensors.dtype_sets import floating_types
from devtest.tensors.edge_cases import elementwise_layouts, special_values

_DOMAIN_MARGIN = 1e-5  # The ends of a domain are often poles.
_BROADCAST_SHAPES = (
    ((), ()),
    ((5,), ()),
    ((), (3,)),
    ((4, 7), (4, 7)),
    ((3, 4, 5), (4, 5)),
    ((5, 1), (7,)),
    ((4, 1, 3), (1, 5, 3)),
    ((0, 1, 3), (0, 4, 3)),
)
_REDUCTION_SHAPES = ((), (3,), (4, 5), (2, 3, 1, 4))
_CONFLICTING_FLAGS = (
    ("result_dtype", "promotes_int_to_float", "promotes_int_to_int64"),
    ("result_dtype", "complex_to_real"),
)


class NumericsFilter(NamedTuple):
    """Replaces an element of a reference input by ``safe_val`` where ``condition(tensor)``."""

    condition: Function
    safe_val: complex


def _no_kwargs(device: Device, dtype: torch.dtype, input: Any) -> tuple[dict[str, Any], ...]:
    return {}, {}


def _make_sample(
    op: Any, device: Device, dtype: torch.dtype, grad: bool, *operands: Any
) -> SampleInput:
    """Return a sample of these operands, as autograd leaves, with the operator's keywords."""
    grad = grad and is_inexact(dtype)
    first, *rest = (x.detach().requires_grad_(grad) if torch.is_tensor(x) else x for x in operands)
    return SampleInput(first, args=tuple(rest), kwargs=op.sample_kwargs(device, dtype, first)[0])


def _bounds(op: OpInfo, dtype: torch.dtype) -> dict[str, Any]:
    """Return the ``low`` and ``high`` that keep values inside the operator's domain."""
    margin = _DOMAIN_MARGIN if is_inexact(dtype) else 0
    low, high = op.domain
    return {
        "low": None if low is None else low + margin,
        "high": None if high is None else high - margin,
    }


# Unary operators


def sample_inputs_elementwise_unary(
    op: OpInfo,
    device: Device,
    dtype: torch.dtype,
    requires_grad: bool,
    op_kwargs: dict[str, Any] | None = None,
    **kwargs: Any,
) -> Iterator[SampleInput]:
    """Yield a vector, an empty tensor and a scalar, or one matrix for compressed layouts."""
    size = 5 if kwargs.get("small_inputs_only") else 20
    compressed = (torch.sparse_csr, torch.sparse_csc, torch.sparse_bsr, torch.sparse_bsc)
    needs_matrix = any(map(op.supports_sparse_layout, compressed))
    for shape in [(size, size)] if needs_matrix else [(size,), (1, 0, 3), ()]:
        x = make_tensor(shape, device, dtype, requires_grad=requires_grad, **_bounds(op, dtype))
        yield SampleInput(x, kwargs=dict(op_kwargs or {}))


def reference_inputs_elementwise_unary(
    op: "UnaryUfuncInfo", device: Device, dtype: torch.dtype, requires_grad: bool, **kwargs: Any
) -> Iterator[SampleInput]:
    """Yield the samples, then special values, then unusual layouts."""

    def filtered(x: torch.Tensor) -> torch.Tensor:
        if op.reference_numerics_filter is not None and dtype is not torch.bool:
            condition, safe_value = op.reference_numerics_filter
            x.masked_fill_(condition(x), safe_value)
        return x

    yield from op.sample_generator("sample_inputs_func")(op, device, dtype, requires_grad, **kwargs)
    sample = functools.partial(_make_sample, op, device, dtype, requires_grad)
    bounds = _bounds(op, dtype)
    non_finite = op.handles_complex_extremal_values or not dtype.is_complex
    groups = special_values(dtype, **bounds, large=op.handles_large_floats, non_finite=non_finite)
    for name, values in groups.items():
        x = filtered(torch.tensor(values, dtype=dtype, device=device))
        yield sample(x).with_metadata(name=f"{name} values")
    for name, x in elementwise_layouts(lambda s: filtered(make_tensor(s, device, dtype, **bounds))):
        yield sample(x).with_metadata(name=name)


@accepts_extra_keywords
@dataclass(eq=False, repr=False, kw_only=True)
class UnaryUfuncInfo(OpInfo):
    """An ``OpInfo`` for an elementwise function of one tensor.

    The default samples stay inside ``domain``, and ``dtypes`` defaults to ``floating_types()``. It
    takes the arguments of ``OpInfo``, and the following.

    Args:
        sample_kwargs: Called with ``(device, dtype, input)``. Returns two dicts: the keyword
            arguments of the operator, and those of ``ref``.
        reference_numerics_filter: A pair ``(condition, safe_val)``. The reference inputs hold
            ``safe_val`` wherever ``condition(tensor)`` is true.
        handles_large_floats: Whether the reference inputs include values up to 1e20.
        handles_complex_extremal_values: Whether complex reference inputs include NaN and infinity.
        supports_complex_to_float: Whether a complex input may give a real result.
    """

    dtypes: Dtypes = field(default_factory=floating_types)
    sample_inputs_func: SampleGenerator | None = sample_inputs_elementwise_unary
    reference_inputs_func: SampleGenerator | None = reference_inputs_elementwise_unary
    sample_kwargs: Function = _no_kwargs
    reference_numerics_filter: NumericsFilter | None = None
    handles_large_floats: bool = True
    handles_complex_extremal_values: bool = True
    supports_complex_to_float: bool = False


# Binary operators


def _operand_options(op: "BinaryUfuncInfo", dtype: torch.dtype) -> list[dict[str, Any]]:
    """Return the keywords of ``make_tensor`` for the left operand and for the right."""
    left, right = op.lhs_make_tensor_kwargs, op.rhs_make_tensor_kwargs
    # As in torch's framework, excluding zero on the right also excludes it on the left.
    return [{**_bounds(op, dtype), "exclude_zero": right.get("exclude_zero"), **left}, right]


def _operand_makers(op: "BinaryUfuncInfo", device: Device, dtype: torch.dtype) -> list[Function]:
    make = functools.partial(make_tensor, device=device, dtype=dtype)
    return [functools.partial(make, **options) for options in _operand_options(op, dtype)]


def sample_inputs_elementwise_binary(
    op: "BinaryUfuncInfo", device: Device, dtype: torch.dtype, requires_grad: bool, **kwargs: Any
) -> Iterator[SampleInput]:
    """Yield pairs of tensors that broadcast in each way."""
    make_left, make_right = _operand_makers(op, device, dtype)
    for left, right in _BROADCAST_SHAPES:
        sample = _make_sample(op, device, dtype, requires_grad, make_left(left), make_right(right))
        # Not torch.broadcast_shapes, which imports sympy.
        sizes = itertools.zip_longest(reversed(left), reversed(right))
        yield sample.with_metadata(broadcasts_input=any(b not in (a, 1, None) for a, b in sizes))


def generate_elementwise_binary_with_scalar_samples(
    op: "BinaryUfuncInfo", *, device: Device, dtype: torch.dtype, requires_grad: bool = False
) -> Iterator[SampleInput]:
    """Yield samples with a Python number on each side on which the operator takes one."""
    sample = functools.partial(_make_sample, op, device, dtype, requires_grad)
    make_left, make_right = _operand_makers(op, device, dtype)
    for shape in ((), (7,), (0, 3), (3, 5)):
        if op.supports_rhs_python_scalar:
            yield sample(make_left(shape), make_right(()).item())
        if op.supports_one_python_scalar:
            yield sample(make_left(()).item(), make_right(shape))
    if op.supports_two_python_scalars:
        yield sample(make_left(()).item(), make_right(()).item())


def reference_inputs_elementwise_binary(
    op: "BinaryUfuncInfo", device: Device, dtype: torch.dtype, requires_grad: bool, **kwargs: Any
) -> Iterator[SampleInput]:
    """Yield the samples, then each pair of special values, unusual layouts and Python numbers."""
    yield from op.sample_generator("sample_inputs_func")(op, device, dtype, requires_grad, **kwargs)
    sample = functools.partial(_make_sample, op, device, dtype, requires_grad)
    lefts, rights = (
        special_values(dtype, o.get("low"), o.get("high"), exclude_zero=bool(o.get("exclude_zero")))
        for o in _operand_options(op, dtype)
    )
    for name in [name for name in lefts if name in rights]:
        columns = zip(*itertools.product(lefts[name], rights[name]), strict=True)
        operands = (torch.tensor(column, dtype=dtype, device=device) for column in columns)
        yield sample(*operands).with_metadata(name=f"{name} values")
    make_left, make_right = _operand_makers(op, device, dtype)
    for (name, x), (_, y) in zip(*map(elementwise_layouts, (make_left, make_right)), strict=True):
        yield sample(x, y).with_metadata(name=name)
        if not x.is_contiguous():
            yield sample(x.contiguous(), y).with_metadata(name=f"{name} on the right")
    yield from generate_elementwise_binary_with_scalar_samples(
        op, device=device, dtype=dtype, requires_grad=requires_grad
    )


def _with_scalar_errors(
    declared: SampleGenerator | None, op: "BinaryUfuncInfo", device: Device, **kwargs: Any
) -> Iterator[ErrorInput]:
    """Yield the declared errors, then a Python number on each side that does not take one."""
    if declared:
        yield from declared(op, device, **kwargs)
    x = torch.arange(1, 4, device=device)
    for allowed, operands in (
        (op.supports_rhs_python_scalar, (x, 2)),
        (op.supports_one_python_scalar, (2, x)),
        (op.supports_two_python_scalars or kwargs.get("skip_two_python_scalars"), (2, 3)),
    ):
        if not allowed:
            yield ErrorInput(SampleInput(*operands), error_type=Exception, error_regex="")


@accepts_extra_keywords
@dataclass(eq=False, repr=False, kw_only=True)
class BinaryUfuncInfo(OpInfo):
    """An ``OpInfo`` for an elementwise function of two tensors that broadcast.

    It takes the arguments of ``OpInfo``, and the following. For each place in which the operator
    does not accept a Python number, an error input is added.

    Args:
        sample_kwargs: Called with ``(device, dtype, input)``. Returns two dicts: the keyword
            arguments of the operator, and those of ``ref``.
        lhs_make_tensor_kwargs: Keywords for ``make_tensor`` that keep the left operand valid.
        rhs_make_tensor_kwargs: The same for the right operand, such as ``{"exclude_zero": True}``.
        always_returns_bool: Whether the result is bool for every input dtype.
        supports_rhs_python_scalar: Whether the right operand may be a Python number.
        supports_one_python_scalar: Whether either one of the operands may be a Python number.
        supports_two_python_scalars: Whether both may be Python numbers.
    """

    sample_inputs_func: SampleGenerator | None = sample_inputs_elementwise_binary
    reference_inputs_func: SampleGenerator | None = reference_inputs_elementwise_binary
    sample_kwargs: Function = _no_kwargs
    lhs_make_tensor_kwargs: Any = None
    rhs_make_tensor_kwargs: Any = None
    always_returns_bool: bool = False
    supports_rhs_python_scalar: bool = True
    supports_one_python_scalar: bool = False
    supports_two_python_scalars: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        self.lhs_make_tensor_kwargs = dict(self.lhs_make_tensor_kwargs or {})
        self.rhs_make_tensor_kwargs = dict(self.rhs_make_tensor_kwargs or {})
        self.supports_one_python_scalar |= self.supports_two_python_scalars
        if self.supports_one_python_scalar and not self.supports_rhs_python_scalar:
            raise UsageError(
                f"The operator {self.name!r} takes a Python number on either side, but not on the "
                "right. Leave supports_rhs_python_scalar out."
            )
        if getattr(self.error_inputs_func, "func", None) is not _with_scalar_errors:
            self.error_inputs_func = functools.partial(_with_scalar_errors, self.error_inputs_func)


# Reductions


def _no_arguments(tensor: torch.Tensor, **reduction: Any) -> Iterator[tuple[Any, Any]]:
    yield (), {}


def _dim_arguments(ndim: int, multiple: bool) -> Iterator[dict[str, Any]]:
    """Yield ways to set ``dim`` and ``keepdim``, starting with neither."""
    dims: list[int | tuple[int, ...]] = [0, -1, *range(1, ndim - 1)]
    if multiple:
        dims.append(tuple(range(ndim)))
        if ndim > 1:
            dims.append((-1, 0))
        if ndim > 3:
            dims.append((1, 3))
    yield {}
    for number, dim in enumerate(dims):
        yield {"dim": dim, "keepdim": number % 2 == 0}


def sample_inputs_reduction(
    op: "ReductionOpInfo", device: Device, dtype: torch.dtype, requires_grad: bool, **kwargs: Any
) -> Iterator[SampleInput]:
    """Yield tensors of up to four dimensions, reduced over all, one and several of them."""
    low, high = op.domain
    for shape in _REDUCTION_SHAPES:
        for reduction in _dim_arguments(len(shape), op.supports_multiple_dims):
            x = make_tensor(shape, device, dtype, low=low, high=high, requires_grad=requires_grad)
            for args, more in op.generate_args_kwargs(x, **reduction):
                own = x.detach().clone().requires_grad_(x.requires_grad)
                yield SampleInput(own, args=tuple(args), kwargs={**more, **reduction})


@accepts_extra_keywords
@dataclass(eq=False, repr=False, kw_only=True)
class ReductionOpInfo(OpInfo):
    """An ``OpInfo`` for an operator that reduces some or all dimensions of a tensor.

    The operator is called as ``op(input, *args, dim=None, keepdim=False, **kwargs)``. This class
    takes the arguments of ``OpInfo``, and the following.

    Args:
        generate_args_kwargs: Called as ``f(tensor, dim=..., keepdim=...)``. Yields the operator's
            other arguments, as ``(args, kwargs)`` pairs.
        identity: The result for an empty input, if there is one.
        nan_policy: ``"propagate"`` if a NaN makes the result NaN, or ``"omit"`` if it is ignored.
        supports_multiple_dims: Whether ``dim`` may be a tuple.
        promotes_int_to_int64: Whether integer inputs give an int64 result.
        complex_to_real: Whether complex inputs give a real result.
        result_dtype: The dtype of the result, if it is the same for every input.
    """

    sample_inputs_func: SampleGenerator | None = sample_inputs_reduction
    inplace_variant: Function | None = None
    generate_args_kwargs: SampleGenerator = _no_arguments
    identity: Any = None
    nan_policy: str | None = None
    supports_multiple_dims: bool = True
    promotes_int_to_int64: bool = False
    complex_to_real: bool = False
    result_dtype: torch.dtype | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.nan_policy not in (None, "propagate", "omit"):
            raise UsageError(
                f"The operator {self.name!r} has nan_policy={self.nan_policy!r}. "
                "Write 'propagate' or 'omit', or leave it out."
            )
        for group in _CONFLICTING_FLAGS:
            if len(given := [name for name in group if getattr(self, name)]) > 1:
                raise UsageError(
                    f"The operator {self.name!r} sets {' and '.join(given)}, which disagree about "
                    "the dtype of the result. Keep one."
                )
