"""The tests of ``devtest check`` for modules and optimizers, and which entries each applies to."""

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any
from unittest import SkipTest

import torch

from devtest._compat.torch_optim import may_have_fused_kernels
from devtest.core.marks import Function
from devtest.core.testcase import TestCase
from devtest.errors import UsageError
from devtest.nncheck.module_checks import ModuleChecker
from devtest.nncheck.optimizer_checks import StepChecker
from devtest.nninfo.entry import DatabaseEntry, EntryAxis
from devtest.nninfo.module_info import ModuleInfo
from devtest.nninfo.optimizer_info import OptimizerErrorEnum, OptimizerInfo
from devtest.opcheck.inputs.derived import Variation
from devtest.opcheck.suite.context import OpTestContext
from devtest.opcheck.suite.rare_inputs import allowing_rare_inputs
from devtest.opinfo.sample_input import SampleInput

__unittest = __tracebackhide__ = True

_Check = Callable[[OpTestContext, Any], None]
_Applies = Callable[[Any, str, torch.dtype], object]
"""Takes an entry, a device type and a dtype."""


def _always(entry: DatabaseEntry, device_type: str, dtype: torch.dtype) -> bool:
    return True


# Modules


def _on_module(method: Function, *arguments: Any) -> _Check:
    def check(context: OpTestContext, info: ModuleInfo) -> None:
        allowing_rare_inputs(context, lambda: method(ModuleChecker(context, info), *arguments))

    return check


def _is_not_lazy(info: ModuleInfo, device_type: str, dtype: torch.dtype) -> bool:
    return not info.is_lazy  # Its first call turns it into an ordinary module.


def _has_second_derivative(info: ModuleInfo, device_type: str, dtype: torch.dtype) -> bool:
    # In 16 bits, the errors of three passes through a whole module would hide any bug.
    return info.supports_gradgrad and not info.is_lazy and dtype.itemsize > 2


def _has_module_errors(info: ModuleInfo, device_type: str, dtype: torch.dtype) -> bool:
    return info.module_error_inputs_func is not None and dtype is info.check_dtypes[0]


_MODULE_TESTS: dict[str, tuple[_Check, _Applies]] = {
    "test_samples": (_on_module(ModuleChecker.check_results), _always),
    "test_sizes": (_on_module(ModuleChecker.check_derived, Variation.SIZES), _is_not_lazy),
    "test_layouts": (_on_module(ModuleChecker.check_derived, Variation.LAYOUTS), _is_not_lazy),
    "test_first_derivative": (_on_module(ModuleChecker.check_first_derivative), _always),
    "test_second_derivative": (
        _on_module(ModuleChecker.check_second_derivative),
        _has_second_derivative,
    ),
    "test_errors": (_on_module(ModuleChecker.check_errors), _has_module_errors),
}


# Optimizers


def _steps(form: str | None, has_sparse_gradients: bool = False) -> _Check:
    """Return the check of one form of an optimizer, where None is the plain one."""

    def check(context: OpTestContext, info: OptimizerInfo) -> None:
        if info.ref is None:
            raise UsageError(f"{info.name} has no reference. Give its OptimizerInfo a `ref`.")
        flags = {x: x == form for x in ("foreach", "fused") if x in info.supported_impls}
        is_sparse, count = has_sparse_gradients or info.only_supports_sparse_grads, 0
        for given in info.sample_inputs(context.device):
            if has_sparse_gradients and given.kwargs.get("weight_decay"):
                continue  # It would make the gradient dense.
            kwargs, count = given.kwargs | flags, count + 1
            checker = StepChecker(
                info, kwargs, context.device, context.dtype, context.minimum_tolerance
            )
            with context.allowing_known_failures(SampleInput(None, kwargs=kwargs)):
                if info.step_requires_closure:
                    checker.check_closure_steps()
                else:
                    checker.check_gradient_steps(is_sparse, has_long=not given.kwargs)
        if not count:
            raise SkipTest(f"{info.name} has no input for this check")

    return check


def _has_optimizer_errors(info: OptimizerInfo, device_type: str, dtype: torch.dtype) -> bool:
    return info.optim_error_inputs_func is not None and dtype is info.check_dtypes[0]


def _has_fused_form(info: OptimizerInfo, device_type: str, dtype: torch.dtype) -> bool:
    # Any other device for which torch allows it is tried too, and skipped if it has no kernel.
    is_possible = device_type in info.supports_fused_on or (
        device_type != "cpu" and may_have_fused_kernels(device_type)
    )
    return "fused" in info.supported_impls and is_possible


def _check_optimizer_errors(context: OpTestContext, info: OptimizerInfo) -> None:
    assert info.optim_error_inputs_func
    errors = list(info.optim_error_inputs_func(device=context.device, dtype=context.dtype))
    for error in errors:
        given, case, construct = error.optimizer_error_input, context.case, info.optim_cls
        default = [torch.ones(1, 1, device=context.device, dtype=context.dtype, requires_grad=True)]
        params = default if given.params is None else given.params
        is_warning = issubclass(error.error_type, Warning)
        expect: Function = case.assertWarnsRegex if is_warning else case.assertRaisesRegex
        expecting = expect(error.error_type, error.error_regex, msg=given.summary())
        if error.error_on is OptimizerErrorEnum.CONSTRUCTION_ERROR:
            with expecting:
                construct(params, **given.kwargs)
        else:
            optimizer = construct(params, **given.kwargs)
            with expecting:
                optimizer.step()
    if not errors:
        raise SkipTest(f"{info.name} has no error inputs")


_OPTIMIZER_TESTS: dict[str, tuple[_Check, _Applies]] = {
    "test_plain": (_steps(None), _always),
    "test_foreach": (_steps("foreach"), lambda info, *_: "foreach" in info.supported_impls),
    "test_fused": (_steps("fused"), _has_fused_form),
    "test_sparse": (_steps(None, has_sparse_gradients=True), lambda info, *_: info.supports_sparse),
    "test_errors": (_check_optimizer_errors, _has_optimizer_errors),
}


# Generating the tests


def module_tests(entries: Sequence[ModuleInfo]) -> dict[str, Function]:
    """Return the templates that check some modules, by their names."""
    return _templates(_MODULE_TESTS, entries)


def optimizer_tests(entries: Sequence[OptimizerInfo]) -> dict[str, Function]:
    """Return the templates that check some optimizers, by their names."""
    return _templates(_OPTIMIZER_TESTS, entries)


def _templates(
    tests: Mapping[str, tuple[_Check, _Applies]], entries: Sequence[DatabaseEntry]
) -> dict[str, Function]:
    return {name: _template(name, *test, entries) for name, test in tests.items()}


def _template(
    name: str, check: _Check, applies: _Applies, entries: Sequence[DatabaseEntry]
) -> Function:
    # The entry is passed as `op`, which is what the reports make a row of their table from.
    def test(self: TestCase, device: str, dtype: torch.dtype, op: Any) -> None:
        context = OpTestContext(self, name, op, device, dtype)
        try:
            with warnings.catch_warnings(action="ignore"):
                check(context, op)
        except SkipTest:
            context.finish()
            raise
        context.finish()

    def variants(entry: DatabaseEntry, device_type: str) -> Iterator[tuple[str, Mapping[str, Any]]]:
        for dtype in entry.check_dtypes:
            if applies(entry, device_type, dtype):
                yield entry.formatted_name, {"dtype": dtype}

    test.__name__ = name
    return EntryAxis("a list of entries", "op", entries, variants)(test)
