"""Operators that reduce dimensions: ``op(input, *args, dim=None, keepdim=False, **kwargs)``."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from devtest.errors import UsageError
from devtest.opinfo.info import Function, OpInfo, SampleGenerator, translates_keywords
from devtest.opinfo.sample_input import SampleInput
from devtest.tensors.creation import Device, make_tensor

_SHAPES = ((), (3,), (4, 5), (2, 3, 1, 4))
_EXCLUSIVE = (
    ("result_dtype", "promotes_int_to_float", "promotes_int_to_int64"),
    ("result_dtype", "complex_to_real"),
)


def _no_arguments(tensor: torch.Tensor, **reduction: Any) -> Iterator[tuple[Any, Any]]:
    yield (), {}


def _reductions(ndim: int, multiple: bool) -> Iterator[dict[str, Any]]:
    """Yield ways to set ``dim`` and ``keepdim``, starting with neither."""
    dims: list[int | tuple[int, ...]] = [0, -1, *range(1, ndim - 1)]
    if multiple:
        dims.append(tuple(range(ndim)))
        dims += [(-1, 0)] * (ndim > 1) + [(1, 3)] * (ndim > 3)
    yield {}
    for number, dim in enumerate(dims):
        yield {"dim": dim, "keepdim": number % 2 == 0}


def sample_inputs_reduction(
    op: "ReductionOpInfo", device: Device, dtype: torch.dtype, requires_grad: bool, **kwargs: Any
) -> Iterator[SampleInput]:
    """Yield tensors of up to four dimensions, reduced over all, one and several of them."""
    low, high = op.domain
    for shape in _SHAPES:
        for reduction in _reductions(len(shape), op.supports_multiple_dims):
            x = make_tensor(shape, device, dtype, low=low, high=high, requires_grad=requires_grad)
            for args, more in op.generate_args_kwargs(x, **reduction):
                own = x.detach().clone().requires_grad_(x.requires_grad)
                yield SampleInput(own, args=tuple(args), kwargs={**more, **reduction})


@translates_keywords
@dataclass(eq=False, repr=False, kw_only=True)
class ReductionOpInfo(OpInfo):
    """An operator that reduces some or all dimensions of a tensor to one value."""

    sample_inputs_func: SampleGenerator | None = sample_inputs_reduction
    inplace_variant: Function | None = None
    generate_args_kwargs: SampleGenerator = _no_arguments
    """Yields, for ``(tensor, dim=..., keepdim=...)``, pairs of further arguments and keywords."""
    identity: Any = None
    """The result for no elements, if there is one."""
    nan_policy: str | None = None
    """Whether NaNs "propagate" to the result, or the operator is to "omit" them."""
    supports_multiple_dims: bool = True
    promotes_int_to_int64: bool = False
    complex_to_real: bool = False
    result_dtype: torch.dtype | None = None
    """The dtype of the result, if it is the same for every input."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.nan_policy not in (None, "propagate", "omit"):
            raise UsageError(
                f"The operator {self.name!r} has nan_policy={self.nan_policy!r}. "
                "Write 'propagate' or 'omit', or leave it out."
            )
        for group in _EXCLUSIVE:
            if len(given := [name for name in group if getattr(self, name)]) > 1:
                raise UsageError(
                    f"The operator {self.name!r} sets {' and '.join(given)}, which disagree about "
                    "the dtype of the result. Keep one."
                )
