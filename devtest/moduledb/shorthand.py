"""Helpers for writing entries: their inputs, their error inputs and their skips."""

import copy
import unittest
from collections.abc import Callable, Iterable
from typing import Any

import torch

from devtest._base.events import UnsupportedReason
from devtest.core.marks import Function
from devtest.moduledb.pytorch_skips import skips_for
from devtest.nninfo.arguments import moved
from devtest.nninfo.module_info import (
    ErrorModuleInput,
    FunctionInput,
    ModuleErrorEnum,
    ModuleInfo,
    ModuleInput,
)
from devtest.opdb.shorthand import FLOATS, Make
from devtest.opinfo.skips import DecorateInfo

Cases = Callable[[Make], Iterable[tuple[Any, ...]]]

init = call = FunctionInput
"""The arguments of a constructor, and those of a call."""

HALVES = (torch.float16, torch.bfloat16)


class _MakeModerate(Make):
    """Makes floats between -2 and 2 by default, on which no gate or softmax saturates."""

    def __call__(self, *shape: int, **options: Any) -> torch.Tensor:
        limits = {} if "dtype" in options else {"low": -2, "high": 2}
        return super().__call__(*shape, **limits | options)


def entry(
    module_cls: type[torch.nn.Module],
    formula: Function,
    cases: Cases,
    errors: Cases | None = None,
    is_random: bool = False,
    **options: Any,
) -> ModuleInfo:
    """Describe a module.

    Args:
        module_cls: The module's class.
        formula: Takes the module and the arguments of a call, and returns the result.
        cases: Gives tuples of an ``init(...)``, and then a ``call(...)`` or its arguments. Other
            sizes and layouts are derived from the first.
        errors: Gives tuples of an ``init(...)``, any arguments of a call, a type of error and a
            pattern. Without arguments, it is the constructor that must raise.
        is_random: Whether it draws random numbers in training mode.
        **options: Keywords of ``ModuleInfo``.
    """

    def inputs(
        module_info: Any,
        device: Any,
        dtype: Any,
        requires_grad: bool,
        training: bool,
        **kwargs: Any,
    ) -> list[ModuleInput]:
        reference = None if is_random and training else _in_double_precision(formula, dtype)
        found = cases(_make(module_info, device, dtype, requires_grad))
        return [ModuleInput(made, _as_call(rest), "", reference) for made, *rest in found]

    def error_inputs(
        module_info: Any,
        device: Any,
        dtype: Any,
        requires_grad: bool,
        training: bool,
        **kwargs: Any,
    ) -> list[ErrorModuleInput]:
        assert errors
        return [_error_input(*x) for x in errors(_make(module_info, device, dtype, requires_grad))]

    usual: dict[str, Any] = {"check_dtypes": FLOATS, "train_and_eval_differ": is_random}
    return ModuleInfo(
        module_cls,
        module_inputs_func=inputs,
        module_error_inputs_func=errors and error_inputs,
        ref=formula,
        decorators=skips_for(module_cls.__name__),
        **usual | options,
    )


def _make(module_info: Any, device: Any, dtype: torch.dtype, requires_grad: bool) -> Make:
    device = torch.get_default_device() if device is None else device
    return _MakeModerate(module_info, device, dtype, requires_grad)


def _as_call(arguments: list[Any]) -> FunctionInput:
    return arguments[0] if arguments and type(arguments[0]) is FunctionInput else call(*arguments)


def _error_input(made: FunctionInput, *rest: Any) -> ErrorModuleInput:
    *arguments, kind, pattern = rest
    when = ModuleErrorEnum.FORWARD_ERROR if arguments else ModuleErrorEnum.CONSTRUCTION_ERROR
    given = ModuleInput(made, _as_call(arguments))
    return ErrorModuleInput(given, error_on=when, error_type=kind, error_regex=pattern)


def _in_double_precision(formula: Function, dtype: torch.dtype) -> Function:
    """Return a ``reference_fn`` that computes a formula on the CPU, and then rounds its result."""
    wide = torch.complex128 if dtype.is_complex else torch.float64

    def reference(module: Any, parameters: Any, /, *args: Any, **kwargs: Any) -> Any:
        device = args[0].device
        args, kwargs = moved((args, kwargs), "cpu", wide)
        result = formula(copy.deepcopy(module).to("cpu", wide), *args, **kwargs)
        return moved(result, device, dtype)

    return reference


def no_cpu_kernel(*dtypes: torch.dtype) -> DecorateInfo:
    """Return a rule that skips dtypes on the CPU. Other devices are still checked in them."""
    skip = unittest.skip(UnsupportedReason.because("the CPU has no kernel for this dtype"))
    return DecorateInfo(skip, device_type="cpu", dtypes=dtypes)


def skip_tests(reason: str, *names: str, **conditions: Any) -> list[DecorateInfo]:
    """Return rules that skip tests of ``devtest check``, or of PyTorch's ``test_modules.py``."""
    return [
        DecorateInfo(unittest.skip(reason), cls_name, name, **conditions)
        for cls_name in ("TestModules", "TestModule")
        for name in names
    ]


def per_dim(value: Any, dims: int) -> tuple[Any, ...]:
    """Return a setting such as ``stride`` with one value for each dim."""
    values = tuple(value) if isinstance(value, tuple | list) else (value,)
    return values * dims if len(values) == 1 else values
