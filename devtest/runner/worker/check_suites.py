"""The test classes of ``devtest check``, for a list of operators, modules and optimizers."""

from collections.abc import Iterator, Sequence
from typing import Any

from devtest._base import settings
from devtest.core.testcase import TestCase
from devtest.nncheck.suites import module_tests, optimizer_tests
from devtest.nninfo.module_info import ModuleInfo
from devtest.nninfo.optimizer_info import OptimizerInfo
from devtest.opcheck.suite import OpSuite


def is_checkable(entry: object) -> bool:
    return _is_operator(entry) or isinstance(entry, ModuleInfo | OptimizerInfo)


def suites_for(entries: Sequence[Any], module_name: str) -> Iterator[type]:
    """Yield a class of templates for each kind of entry in the list."""
    members: dict[str, object] = {"__module__": module_name}
    if operators := [*filter(_is_operator, entries)]:
        # It would be one skip for each operator.
        left_out = {} if settings.env_flag(settings.SLOW_KEY) else {"test_inductor": None}
        yield type("TestOps", (OpSuite,), {**members, **left_out, "op_list": operators})
    if modules := [each for each in entries if isinstance(each, ModuleInfo)]:
        yield type("TestModules", (TestCase,), members | module_tests(modules))
    if optimizers := [each for each in entries if isinstance(each, OptimizerInfo)]:
        yield type("TestOptimizers", (TestCase,), members | optimizer_tests(optimizers))


def _is_operator(entry: object) -> bool:
    """Return whether it is an ``OpInfo``, of devtest or of torch."""
    return hasattr(entry, "supported_backward_dtypes")
