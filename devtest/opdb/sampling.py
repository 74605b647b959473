"""Writing samples and error inputs in a line each."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from devtest.compare.tolerance import is_inexact
from devtest.opinfo.info import OpInfo, SampleGenerator
from devtest.opinfo.sample_input import ErrorInput, SampleInput
from devtest.tensors.creation import Device, make_tensor


@dataclasses.dataclass(frozen=True)
class Make:
    """Makes the tensors of one operator's samples, on the device and in the dtype under test."""

    op: OpInfo
    device: Device
    dtype: torch.dtype
    requires_grad: bool = False

    def __call__(self, *shape: int, **options: Any) -> torch.Tensor:
        """Return random values. It takes ``make_tensor``'s keywords, ``dtype`` among them."""
        usual = {**self.placement, "requires_grad": self.requires_grad}
        return make_tensor(shape, **usual | options)

    @property
    def constant(self) -> "Make":
        """The same, for the arguments that take no gradient: ``make.constant(3)``."""
        return dataclasses.replace(self, requires_grad=False)

    @property
    def placement(self) -> dict[str, Any]:
        """The ``device`` and ``dtype`` keywords of a factory function."""
        return {"device": self.device, "dtype": self.dtype}

    def of(self, values: Any) -> torch.Tensor:
        """Return given values: a nested list, an array, or a tensor that was built on the CPU."""
        if not isinstance(values, torch.Tensor):
            values = torch.tensor(values, dtype=self.dtype, device="cpu")
        tensor: torch.Tensor = values.detach().to(self.device, self.dtype, copy=True)
        return tensor.requires_grad_(self.requires_grad and is_inexact(self.dtype))

    def distinct(self, *shape: int) -> torch.Tensor:
        """Return up to 128 different whole numbers in random order, so that nothing is tied."""
        count = math.prod(shape)
        values = torch.randperm(count, device="cpu") - (count // 2 if self.dtype.is_signed else 0)
        return self.of(values.reshape(shape))

    def index(self, bound: int, *shape: int, unique: bool = False) -> torch.Tensor:
        """Return int64 indices below ``bound``. With ``unique``, no row has one twice."""
        if not unique:
            return torch.randint(bound, shape, device="cpu").to(self.device)
        order = torch.rand(*shape[:-1], bound, device="cpu").argsort(-1)
        return order[..., : math.prod(shape[-1:])].reshape(shape).contiguous().to(self.device)

    def mask(self, *shape: int) -> torch.Tensor:
        return self(*shape, dtype=torch.bool)


def samples(write: Callable[[Make], Iterable[Any]]) -> SampleGenerator:
    """Make a ``sample_inputs_func`` of a function that takes a ``Make``.

    It gives ``SampleInput``s, tuples of positional arguments, or lone tensors.
    """

    @functools.wraps(write)
    def maker(
        op: OpInfo, device: Device, dtype: torch.dtype, requires_grad: bool, **kwargs: Any
    ) -> Iterator[SampleInput]:
        yield from map(_as_sample, write(Make(op, device, dtype, requires_grad)))

    return maker


def errors(write: Callable[[Make], Iterable[tuple[Any, ...]]]) -> SampleGenerator:
    """Make an ``error_inputs_func`` of a function that takes a ``Make`` for float32.

    It gives ``(sample, pattern)`` for a ``RuntimeError``, or ``(sample, pattern, type)``.
    """

    @functools.wraps(write)
    def maker(op: OpInfo, device: Device, **kwargs: Any) -> Iterator[ErrorInput]:
        for sample, pattern, *kind in write(Make(op, device, torch.float32)):
            error_type = kind[0] if kind else RuntimeError
            yield ErrorInput(_as_sample(sample), error_type=error_type, error_regex=pattern)

    return maker


def _as_sample(written: Any) -> SampleInput:
    if isinstance(written, SampleInput):
        return written
    return SampleInput(*written) if isinstance(written, tuple) else SampleInput(written)
