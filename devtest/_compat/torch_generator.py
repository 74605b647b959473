"""What the decorators and the generator of torch's own test framework leave on tests and classes.

Nothing here imports that framework. Its modules are used only if the user's code has loaded them.
"""

import contextlib
import functools
import inspect
import sys
import unittest
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from devtest._compat.torch_framework import COMMON_DEVICE_TYPE, COMMON_UTILS, OPINFO, PACKAGE

PARAMETRIZE_FN = "parametrize_fn"
"""The attribute of a test that holds all of torch's parametrizers, composed into one function."""

_ADAPTED = "is_adapted_by_devtest"


def is_torch_class(cls: type, name: str) -> bool:
    """Return whether ``cls`` is the framework's class of this name, and not a subclass of it."""
    return cls.__name__ == name and cls.__module__.startswith(PACKAGE)


def derives_from_torch(cls: type) -> bool:
    """Return whether ``cls`` is, or derives from, any class of the framework."""
    return any(base.__module__.startswith(PACKAGE) for base in cls.__mro__)


def parametrize_fn_of(parametrizer: Any) -> Callable[..., Any]:
    """Return the function through which a parametrizing decorator generates its tests."""
    return parametrizer._parametrize_test  # type: ignore[no-any-return]


def is_unchanged(parametrize_fn: Callable[..., Any], name: str) -> bool:
    """Return whether a function is the method of torch's decorator ``name``, and is not patched."""
    decorator = getattr(parametrize_fn, "__self__", None)
    module = getattr(parametrize_fn, "__globals__", {}).get("__name__", "")
    return is_torch_class(type(decorator), name) and bool(module.startswith(PACKAGE))


def runs_under_dynamo() -> bool:
    """Return whether torch's ``TestCase`` compiles each test, which its ``@ops`` then skips."""
    return bool(getattr(sys.modules.get(COMMON_UTILS), "TEST_WITH_TORCHDYNAMO", False))


def split_parametrize_fn(composed: Callable[..., Any]) -> list[Callable[..., Any]]:
    """Return the function of each parametrizer on a test, the innermost first."""
    parts = getattr(composed, "__defaults__", None)
    if parts and composed.__qualname__.startswith("compose_parametrize_fns."):
        return [each for part in parts for each in split_parametrize_fn(part)]
    return [composed]


def skipped_ops(function: object) -> Mapping[str, Sequence[Any]]:
    """Return the rules of torch's ``@skipOps`` on a test, by the operator's full name."""
    return getattr(function, "_op_overrides", {})


def torch_device_base(device_type: str, is_privateuse1: bool) -> type | None:
    """Return torch's base class for a device type, or None if its generator is not loaded."""
    module: Any = sys.modules.get(COMMON_DEVICE_TYPE)
    if (root := getattr(module, "DeviceTypeTestBase", None)) is None:
        return None
    names = (device_type, "privateuse1") if is_privateuse1 else (device_type,)
    bases: list[Any] = [*getattr(module, "device_type_test_bases", ()), *root.__subclasses__()]
    return next((base for base in bases if base.device_type in names), root)  # type: ignore[no-any-return]


def device_restrictions(function: Any) -> Iterator[Any]:
    """Yield the device type, or the types, of each of torch's ``@onlyOn`` around a test."""
    while inspect.isfunction(function):
        for cell in function.__closure__ or ():
            with contextlib.suppress(ValueError):  # The cell is empty.
                if is_torch_class(type(cell.cell_contents), "onlyOn"):
                    yield cell.cell_contents.device_type
        function = getattr(function, "__wrapped__", None)


def adapt_sample_iterators(adapt: Callable[[Callable[..., Any], str], Iterator[Any]]) -> None:
    """From now on, make the sample methods of torch's ``OpInfo`` return ``adapt(make, kind)``.

    ``make()`` returns torch's own iterator, and ``make(restrict_to_index=None)`` one that ignores
    ``PYTORCH_OPINFO_SAMPLE_INPUT_INDEX``. ``kind`` is a text such as ``"sample input"``.
    """
    module: Any = sys.modules.get(OPINFO)
    original = getattr(module, "TrackedInputIter", None)
    if original is None or hasattr(original, _ADAPTED):
        return

    def iterator(samples: Any, kind: str, /, **options: Any) -> Iterator[Any]:
        return adapt(functools.partial(original, samples, kind, **options), kind)

    setattr(iterator, _ADAPTED, True)
    module.TrackedInputIter = iterator


def accept_in_run_tests(base: type, common_utils: Any) -> None:
    """Let torch's ``run_tests`` run the subclasses of ``base``. It refuses all but its own."""
    if (lint := getattr(common_utils, "lint_test_case_extension", None)) is None:
        return

    def is_accepted(test: object) -> bool:
        if isinstance(test, unittest.TestSuite):
            return all(map(is_accepted, test))
        return isinstance(test, base)

    common_utils.lint_test_case_extension = lambda suite: lint(
        [test for test in suite if not is_accepted(test)]
    )


class OpsHooks:
    """The methods that torch's ``@ops`` calls on a device class.

    They do nothing, since devtest has chosen the operators by then, and applies the overrides to
    each test when it is built. torch's own methods make a deep copy of every operator.
    """

    @classmethod
    def _apply_op_allowlist(cls, ops: object) -> None: ...

    @classmethod
    def _apply_op_overrides(cls, ops: object, test: object = None) -> None: ...
