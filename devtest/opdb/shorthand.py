"""All that a family's file needs besides ``OpInfo``: dtype sets, flags, SciPy and defects."""

import importlib
from collections.abc import Callable
from typing import Any

import torch

from devtest.opdb.sampling import Make as Make, errors as errors, samples as samples
from devtest.opinfo.skips import Defect
from devtest.tensors.dtype_sets import all_types_and, complex_types, floating_types_and

FLOATS = floating_types_and(torch.float16, torch.bfloat16)
INEXACT = FLOATS + complex_types()
REAL = all_types_and(torch.float16, torch.bfloat16)
REAL_AND_BOOL = all_types_and(torch.float16, torch.bfloat16, torch.bool)
NUMBERS = REAL + complex_types()
EVERY = REAL_AND_BOOL + complex_types()

FORWARD_AD: dict[str, Any] = {"supports_forward_ad": True, "supports_fwgrad_bwgrad": True}
"""For an operator whose derivatives can also be taken in forward mode."""
FLOAT_VALUED: dict[str, Any] = {**FORWARD_AD, "promotes_int_to_float": True}
"""For such an operator that gives floats for integers."""


class _Deferred:
    """A module's functions, which import it only when one of them is called."""

    def __init__(self, module: str) -> None:
        self._module = module

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name.startswith("_"):
            raise AttributeError(name)

        def function(*args: Any, **kwargs: Any) -> Any:
            return getattr(importlib.import_module(self._module), name)(*args, **kwargs)

        function.__name__ = name
        return function


scipy_fft = _Deferred("scipy.fft")
scipy_linalg = _Deferred("scipy.linalg")
scipy_signal = _Deferred("scipy.signal")
scipy_special = _Deferred("scipy.special")


def defect(reason: str, *, seen_in: str = "2.13", anywhere: bool = False, **narrow: Any) -> Defect:
    """Record a confirmed fault of torch, with the keywords of ``Defect``.

    It is a fault of the CPU's kernels, which the simulated device runs too, unless it lies in code
    that runs ``anywhere``, such as the formula of a derivative.
    """
    device_types = () if anywhere else ("cpu", "sim")
    return Defect(f"torch {seen_in}: {reason}", device_types=device_types, **narrow)
