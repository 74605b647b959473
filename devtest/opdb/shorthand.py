"""Helpers for writing entries: dtype sets, flags, SciPy, defects, samples and error inputs."""

import dataclasses
import functools
import importlib
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from devtest.compare.tolerance import is_inexact
from devtest.opinfo.info import OpInfo, SampleGenerator
from devtest.opinfo.sample_input import ErrorInput, SampleInput
from devtest.opinfo.skips import Defect
from devtest.tensors.creation import Device, make_tensor
from devtest.tensors.dtype_sets import all_types_and, complex_types, floating_types_and

FLOATS = floating_types_and(torch.float16, torch.bfloat16)
INEXACT = FLOATS + complex_types()
REAL = all_types_and(torch.float16, torch.bfloat16)
REAL_AND_BOOL = all_types_and(torch.float16, torch.bfloat16, torch.bool)
NUMBERS = REAL + complex_types()
NUMBERS_AND_BOOL = REAL_AND_BOOL + complex_types()

FORWARD_AD: dict[str, Any] = {"supports_forward_ad": True, "supports_fwgrad_bwgrad": True}
"""The options for an operator that supports forward-mode AD."""
FORWARD_AD_INT_TO_FLOAT: dict[str, Any] = {**FORWARD_AD, "promotes_int_to_float": True}
"""The options for an operator that supports forward-mode AD, and promotes integers to floats."""


class _LazyModule:
    """A module that is imported only when one of its functions is first called."""

    def __init__(self, module: str) -> None:
        self._module = module

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name.startswith("_"):
            raise AttributeError(name)

        def function(*args: Any, **kwargs: Any) -> Any:
            return getattr(importlib.import_module(self._module), name)(*args, **kwargs)

        function.__name__ = name
        return function


scipy_fft = _LazyModule("scipy.fft")
scipy_linalg = _LazyModule("scipy.linalg")
scipy_signal = _LazyModule("scipy.signal")
scipy_special = _LazyModule("scipy.special")


def defect(
    reason: str,
    *,
    seen_in: str = "2.13",
    on_cpu: bool = True,
    on_cuda: bool = False,
    all_devices: bool = False,
    **conditions: Any,
) -> Defect:
    """Return a ``Defect`` for a confirmed bug in torch, or a limit of its precision or range.

    By default it applies to the CPU's kernels, which the simulator also runs. Pass ``on_cuda=True``
    if the source of CUDA's kernel has the same formula, and ``all_devices=True`` for a bug in
    device-independent code, such as a derivative formula. ``conditions`` are keywords of
    ``Defect``.
    """
    device_types = ["cpu", "sim"] if on_cpu else []
    if on_cuda:
        device_types.append("cuda")
    where = () if all_devices else tuple(device_types)
    return Defect(f"torch {seen_in}: {reason}", device_types=where, **conditions)


def known_difference(reason: str, **options: Any) -> Defect:
    """Like ``defect``, for a result that is not the exact one but follows NumPy or torch's docs."""
    return defect(f"a known difference, not a bug: {reason}", **options)


def forward_defect(reason: str, **options: Any) -> Defect:
    """Like ``defect``, for a bug that shows only in forward mode, by default on every device."""
    usual: dict[str, Any] = {"tests": ["test_forward_derivative"], "all_devices": True}
    return defect(f"in forward mode, {reason}", **usual | options)


@dataclasses.dataclass(frozen=True)
class Make:
    """Makes the tensors of one operator's samples, on the device and in the dtype under test."""

    op: OpInfo
    device: Device
    dtype: torch.dtype
    requires_grad: bool = False

    def __call__(self, *shape: int, **options: Any) -> torch.Tensor:
        """Return random values. ``options`` are keywords of ``make_tensor``, such as ``dtype``."""
        usual = {**self.factory_kwargs, "requires_grad": self.requires_grad}
        return make_tensor(shape, **usual | options)

    @property
    def constant(self) -> "Make":
        """A ``Make`` for the arguments that need no gradient, as in ``make.constant(3)``."""
        return dataclasses.replace(self, requires_grad=False)

    @property
    def factory_kwargs(self) -> dict[str, Any]:
        """The ``device`` and ``dtype`` keywords of a factory function."""
        return {"device": self.device, "dtype": self.dtype}

    def of(self, values: Any) -> torch.Tensor:
        """Return a tensor of the given values: a nested list, an array, or a CPU tensor."""
        if not isinstance(values, torch.Tensor):
            values = torch.tensor(values, dtype=self.dtype, device="cpu")
        tensor: torch.Tensor = values.detach().to(self.device, self.dtype, copy=True)
        return tensor.requires_grad_(self.requires_grad and is_inexact(self.dtype))

    def distinct(self, *shape: int) -> torch.Tensor:
        """Return up to 128 distinct integer values in random order, so that there are no ties."""
        count = math.prod(shape)
        values = torch.randperm(count, device="cpu") - (count // 2 if self.dtype.is_signed else 0)
        return self.of(values.reshape(shape))

    def index(self, bound: int, *shape: int, unique: bool = False) -> torch.Tensor:
        """Return int64 indices below ``bound``. With ``unique``, no row repeats an index."""
        if not unique:
            return torch.randint(bound, shape, device="cpu").to(self.device)
        order = torch.rand(*shape[:-1], bound, device="cpu").argsort(-1)
        return order[..., : math.prod(shape[-1:])].reshape(shape).contiguous().to(self.device)

    def mask(self, *shape: int) -> torch.Tensor:
        return self(*shape, dtype=torch.bool)


def samples(generate: Callable[[Make], Iterable[Any]]) -> SampleGenerator:
    """Turn a function that takes a ``Make`` into a ``sample_inputs_func``.

    The function yields ``SampleInput``s, tuples of positional arguments, or single tensors.
    """

    @functools.wraps(generate)
    def maker(
        op: OpInfo, device: Device, dtype: torch.dtype, requires_grad: bool, **kwargs: Any
    ) -> Iterator[SampleInput]:
        yield from map(_as_sample, generate(Make(op, device, dtype, requires_grad)))

    return maker


def errors(generate: Callable[[Make], Iterable[tuple[Any, ...]]]) -> SampleGenerator:
    """Turn a function that takes a ``Make`` for float32 into an ``error_inputs_func``.

    The function yields ``(sample, pattern)`` for a ``RuntimeError``, or ``(sample, pattern,
    type)``.
    """

    @functools.wraps(generate)
    def maker(op: OpInfo, device: Device, **kwargs: Any) -> Iterator[ErrorInput]:
        for sample, pattern, *kind in generate(Make(op, device, torch.float32)):
            error_type = kind[0] if kind else RuntimeError
            yield ErrorInput(_as_sample(sample), error_type=error_type, error_regex=pattern)

    return maker


def _as_sample(written: Any) -> SampleInput:
    if isinstance(written, SampleInput):
        return written
    return SampleInput(*written) if isinstance(written, tuple) else SampleInput(written)
