"""Generating tests from templates.

A template is a test that takes arguments. Each decorator that supplies some, such as ``@dtypes``,
is an axis with a list of parameter sets. The product of a template's axes, for one device type,
gives its variants: the tests that run.

This module defines the ``Axis`` interface and ``@dtypes``, and finds the axes of a template. Those
include decorators of torch's own framework, such as ``@modules`` and ``@optims``, which a migrated
file keeps using. They are recognised by the attributes that they set, without importing them.
"""

import dataclasses
import functools
import types
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from typing import Any, NamedTuple, TypeVar

import torch

from devtest._base.introspection import parameter_names
from devtest.core import equality, marks
from devtest.core.accounting import account_when_loaded
from devtest.core.invoke import NEVER_INSTANTIATED
from devtest.core.marks import Decorator, Function, Mark, MarkContext, Misuse, decorator_factory
from devtest.devices.registry import PRIVATEUSE1, canonical_name
from devtest.errors import UsageError

T = TypeVar("T")
DtypeEntry = torch.dtype | tuple[torch.dtype, ...]

_ALL_DEVICES = "all"

_TORCH_FRAMEWORK = "torch.testing._internal"
_PARAMETRIZE_FN = "parametrize_fn"
_DTYPES = "dtypes"
_TOLERANCE_DECORATORS = {
    "precision_overrides": "precisionOverride",
    "tolerance_overrides": "toleranceOverride",
}
"""The names of torch's tolerance decorators, by the attribute that each one sets."""


class ParamSet(NamedTuple):
    """One entry of an axis: the arguments that it passes to the test."""

    label: str
    """Its part of the test's name, without the dtype, which always comes last."""
    arguments: Mapping[str, Any]
    marks: Sequence[Mark] = ()
    stands_alone: bool = False
    """Whether it makes a single test, which the other axes do not multiply."""


class Template(NamedTuple):
    """A test as it is written in the source, and the device type that it is expanded for."""

    class_name: str
    test_name: str
    device_type: str | None
    function: Any


class NothingToRun(Exception):
    """An axis has no parameter set. The template becomes one test, skipped with this reason."""


class Axis(Mark):
    """A mark that generates one test for each of its parameter sets."""

    generates_tests = True

    def __call__(self, target: T) -> T:
        # The class may be a plain unittest one, which devtest would otherwise never see.
        account_when_loaded(getattr(target, "__module__", ""))
        return super().__call__(target)

    def param_sets(self, template: Template) -> Sequence[ParamSet]:
        """Return at least one parameter set, or raise ``NothingToRun`` or ``UsageError``."""
        raise NotImplementedError

    def warn_if_unused(
        self, class_name: str, test_name: str, tests: Mapping[str, Any], scope: Mapping[str, Any]
    ) -> None:
        """Warn about any rule of this axis that names the class but matches none of its tests."""

    def runs_uninstantiated(self, cls: type, function: Function) -> bool:
        """Return whether the test runs every parameter set even if ``cls`` is not instantiated."""
        return False

    def decorators(self, context: MarkContext) -> Iterable[Decorator]:
        """Raise, since a test still has an axis only if its class was never instantiated."""
        raise UsageError(NEVER_INSTANTIATED)


def require_device(template: Template, decorator: str) -> str:
    """Return the template's device type, or raise an error saying that ``decorator`` needs one."""
    if template.device_type is None:
        raise UsageError(
            f"has {decorator}, which needs a device.\n"
            "Instantiate its class with instantiate_device_type_tests."
        )
    return template.device_type


@decorator_factory
def dtypes(*args: torch.dtype | Iterable[torch.dtype], device_type: str = _ALL_DEVICES) -> Mark:
    """Generate one test for each dtype, which the test takes as its ``dtype`` argument.

    The class must be passed to ``instantiate_device_type_tests``. On a class, the decorator applies
    to each test that has no dtypes of its own.

    Args:
        *args: The dtypes. An iterable of dtypes makes one test, which gets it as a tuple: as
            ``dtype`` if it has that parameter, or else as ``dtypes``.
        device_type: Use these dtypes only on this device type, as ``dtypesIfCUDA`` does for CUDA.

    Example:
        >>> import torch, devtest
        >>> class TestSum(devtest.TestCase):
        ...     @devtest.dtypes(torch.float32, torch.int64)
        ...     def test_ones(self, device, dtype):
        ...         self.assertEqual(torch.ones(3, device=device, dtype=dtype).sum(), 3)
        >>> devtest.instantiate_device_type_tests(TestSum, globals(), only_for="cpu")
        >>> [name for name in dir(TestSumCPU) if name.startswith("test")]
        ['test_ones_cpu_float32', 'test_ones_cpu_int64']
    """
    if device_type not in (_ALL_DEVICES, PRIVATEUSE1):
        device_type = canonical_name(device_type, "device_type")
    return DtypeAxis(tuple(map(_dtype_entry, args)), device_type)


def _dtypes_if(name: str) -> Callable[..., Mark]:
    def for_device(*args: torch.dtype | Iterable[torch.dtype]) -> Mark:
        return DtypeAxis(tuple(map(_dtype_entry, args)), name.lower())

    for_device.__name__ = for_device.__qualname__ = f"dtypesIf{name}"
    for_device.__doc__ = f"""On {name}, use these dtypes in place of those in ``@dtypes``.

    Args:
        *args: The dtypes, in any of the forms that ``dtypes`` takes.
    """
    return decorator_factory(for_device)


dtypesIfCPU = _dtypes_if("CPU")
dtypesIfCUDA = _dtypes_if("CUDA")
dtypesIfMPS = _dtypes_if("MPS")
dtypesIfXPU = _dtypes_if("XPU")
dtypesIfXLA = _dtypes_if("XLA")
dtypesIfHPU = _dtypes_if("HPU")
dtypesIfMeta = _dtypes_if("Meta")
dtypesIfLazy = _dtypes_if("Lazy")
dtypesIfPRIVATEUSE1 = _dtypes_if("PRIVATEUSE1")


@dataclasses.dataclass(frozen=True, eq=False)
class DtypeAxis(Axis):
    entries: tuple[DtypeEntry, ...]
    device_type: str

    def param_sets(self, template: Template) -> Sequence[ParamSet]:
        if not self.entries:
            raise NothingToRun(f"@dtypes lists no dtype for {template.device_type}")
        return [ParamSet("", {_parameter_for(entry, template): entry}) for entry in self.entries]


def axes_of(template: Template, on_class: Sequence[Mark]) -> list[Axis]:
    """Return a test's axes in the order of its name: the outermost first, and the dtypes last."""
    on_test = all_marks(template.function)
    found = (*on_test, *on_class)
    for mark in found:
        if isinstance(mark, Misuse):
            raise UsageError(mark.complaint)
    axes = [m for m in reversed(found) if isinstance(m, Axis) and not isinstance(m, DtypeAxis)]
    levels = [[m for m in level if isinstance(m, DtypeAxis)] for level in (on_test, on_class)]
    return [*axes, _choose_dtypes(levels, template)] if any(levels) else axes


def _choose_dtypes(levels: list[list[DtypeAxis]], template: Template) -> Axis:
    """Choose one axis from ``levels``: the dtype axes on a test, and then those on its class.

    The test's own takes precedence over its class's. Within each, one for this device type takes
    precedence over one for all devices.
    """
    device_type = require_device(template, "@dtypes")
    for level in levels:
        general = [mark for mark in level if mark.device_type == _ALL_DEVICES]
        named = [mark for mark in level if mark not in general]
        specific = [m for m in named if canonical_name(m.device_type, "@dtypes") == device_type]
        found = specific or general
        if len(found) > 1 and level is levels[0]:
            raise UsageError("has two lists of dtypes for one device.\nMerge them into one.")
        if found:
            return found[0]
    raise UsageError(f"has no dtypes for {device_type}.\nAdd @dtypes for the devices not named.")


def _parameter_for(entry: DtypeEntry, template: Template) -> str:
    is_dtype = isinstance(entry, torch.dtype) or "dtype" in parameter_names(template.function)
    return "dtype" if is_dtype else "dtypes"


def _dtype_entry(argument: Any) -> DtypeEntry:
    if isinstance(argument, torch.dtype):
        return argument
    if isinstance(argument, Iterable):
        # A set's order differs between processes, and the test's name must not.
        members = tuple(sorted(argument, key=str) if isinstance(argument, Set) else argument)
        if members and all(isinstance(member, torch.dtype) for member in members):
            return members
    raise UsageError(
        f"{argument!r} is not a dtype or an iterable of dtypes.\nPass one such as torch.float32."
    )


# Decorators of torch's own framework


def all_marks(function: object) -> tuple[Mark, ...]:
    """Return a template's own marks, followed by marks for any of torch's decorators on it."""
    found, attributes = marks.marks_of(function), getattr(function, "__dict__", {})
    for attribute, name in _TOLERANCE_DECORATORS.items():
        if attribute in attributes:
            found += (getattr(equality, name)(attributes[attribute]),)
    if isinstance(lists := attributes.get(_DTYPES), Mapping):
        found += tuple(dtypes(*entries, device_type=device) for device, entries in lists.items())
    if _PARAMETRIZE_FN in attributes:
        found += (_TorchAxis(attributes[_PARAMETRIZE_FN]),)
    return found


def convert_parametrizers(function: object) -> None:
    """Turn the torch parametrizers applied so far into a mark, to keep their place in the name."""
    if isinstance(function, types.FunctionType) and _PARAMETRIZE_FN in vars(function):
        _TorchAxis(vars(function).pop(_PARAMETRIZE_FN))(function)


def translate_decorator(decorator: Any) -> Decorator:
    """Return devtest's version of a torch tolerance decorator, or any other decorator unchanged."""
    name = type(decorator).__name__
    if name in _TOLERANCE_DECORATORS.values():
        decorator = getattr(equality, name)(decorator.d)
    return decorator  # type: ignore[no-any-return]


def with_own_tolerance(function: Function, owner: type) -> Function:
    """Under a base class of torch's, have the test set its tolerance, as ranks skip ``run``."""
    general = [override for override in equality.overrides_of(function) if override.dtype is None]
    if not (general and any(b.__module__.startswith(_TORCH_FRAMEWORK) for b in owner.__mro__)):
        return function

    @functools.wraps(function)
    def test(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        self.precision, self.rel_tol = general[0].atol, general[0].rtol or self.rel_tol
        return function(self, *args, **kwargs)

    return test


@dataclasses.dataclass(frozen=True, eq=False)
class _TorchAxis(Axis):
    parametrize_fn: Callable[..., Iterable[tuple[Function, str, dict[str, Any], Any]]]

    def param_sets(self, template: Template) -> Sequence[ParamSet]:
        # torch wraps the test now, but the final function exists only once marks are resolved.
        # So give torch a stand-in, which receives that function as an argument of each call.
        def relay(*args: Any, _devtest_body: Function, **kwargs: Any) -> Any:
            return _devtest_body(*args, **kwargs)

        relay.__name__ = template.test_name
        owner = types.SimpleNamespace(__name__=template.class_name)
        device = template.device_type and types.SimpleNamespace(device_type=template.device_type)
        param_sets = [
            ParamSet(label, arguments, [_TorchWrapper(wrapped, decorator_fn)])
            for wrapped, label, arguments, decorator_fn in self.parametrize_fn(relay, owner, device)
        ]
        if not param_sets:
            raise UsageError("has a decorator that generates no test.\nGive it at least one entry.")
        return param_sets


@dataclasses.dataclass(frozen=True, eq=False)
class _TorchWrapper(Mark):
    """Calls a variant through torch's wrapper, and applies the decorators that torch chose."""

    wrapped_relay: Function
    decorator_fn: Callable[[Any], Iterable[Decorator]]

    def decorators(self, context: MarkContext) -> Iterable[Decorator]:
        return [self._wrap, *map(translate_decorator, self.decorator_fn(context.arguments))]

    def _wrap(self, function: Function) -> Function:
        @functools.wraps(function)
        def test(*args: Any, **kwargs: Any) -> Any:
            return self.wrapped_relay(*args, _devtest_body=function, **kwargs)

        return test
