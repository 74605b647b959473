"""Generating tests from templates.

A template is a test that takes arguments. Each decorator that supplies some, such as ``@dtypes``,
is an axis with a list of parameter sets. The product of a template's axes, for one device type,
gives its variants: the tests that run.

This module defines the ``Axis`` interface and ``@dtypes``, and orders the axes of a template.
``parameters`` has ``@parametrize``, and ``variants`` makes the tests. ``torch_decorators`` adapts
the decorators of torch's own framework, which a migrated file may keep using. ``operators`` has
what devtest's ``@ops`` and torch's have in common.
"""

import dataclasses
import itertools
import types
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from typing import Any, NamedTuple, TypeVar

import torch

from devtest._base.introspection import parameter_names
from devtest._compat.torch_generator import PARAMETRIZE_FN
from devtest.core.accounting import account_when_loaded
from devtest.core.invoke import NEVER_INSTANTIATED
from devtest.core.marks import Decorator, Function, Mark, MarkContext, Misuse, decorator_factory
from devtest.devices.registry import PRIVATEUSE1, also_runs, canonical_name
from devtest.errors import UsageError

T = TypeVar("T")
DtypeEntry = torch.dtype | tuple[torch.dtype, ...]

_ALL_DEVICES = "all"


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
    generic_class: type | None = None
    """The class that is being instantiated."""
    device_class: type | None = None
    """The class that is generated from it for the device type."""


class NothingToRun(Exception):
    """An axis has no parameter set. The template becomes one test, skipped with this reason."""


class Axis(Mark):
    """A mark that generates one test for each of its parameter sets."""

    generates_tests = True

    def __call__(self, target: T) -> T:
        # The class may be a plain unittest one, which devtest would otherwise never see.
        account_when_loaded(getattr(target, "__module__", ""))
        if isinstance(target, types.FunctionType) and PARAMETRIZE_FN in vars(target):
            # As a mark, torch's decorators below this one keep their place in the test's name.
            TorchParametrizers(vars(target).pop(PARAMETRIZE_FN))(target)
        return super().__call__(target)

    def param_sets(self, template: Template) -> Sequence[ParamSet]:
        """Return the parameter sets, or raise ``NothingToRun`` or ``UsageError``.

        Only an axis that stands for a decorator of torch's, or has its operators, may return none.
        """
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


@dataclasses.dataclass(frozen=True, eq=False)
class TorchParametrizers(Axis):
    """Some parametrizing decorators of torch's. ``torch_decorators`` makes an axis of each."""

    parametrize_fn: Function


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

    def is_for(self, name: str) -> bool:
        """Return whether the list is for a device type, or for ``"all"``."""
        own = self.device_type
        return name == (own if own == _ALL_DEVICES else canonical_name(own, "@dtypes"))

    def param_sets(self, template: Template) -> Sequence[ParamSet]:
        if not self.entries:
            raise NothingToRun(f"@dtypes lists no dtype for {template.device_type}")
        return [ParamSet("", {_parameter_for(entry, template): entry}) for entry in self.entries]


def axes_of(template: Template, on_test: Sequence[Mark], on_class: Sequence[Mark]) -> list[Axis]:
    """Return a test's axes in the order of its name: the outermost first, and the dtypes last."""
    found = (*on_test, *on_class)
    for mark in found:
        if isinstance(mark, Misuse):
            raise UsageError(mark.complaint)
    axes = [m for m in reversed(found) if isinstance(m, Axis) and not isinstance(m, DtypeAxis)]
    levels = [[m for m in level if isinstance(m, DtypeAxis)] for level in (on_test, on_class)]
    return [*axes, _choose_dtypes(levels, template)] if any(levels) else axes


def _choose_dtypes(levels: list[list[DtypeAxis]], template: Template) -> Axis:
    """Choose one axis from ``levels``: the dtype axes on a test, and then those on its class.

    The test's own takes precedence over its class's. Within each, one for this device type comes
    first, then one for a type whose tests it also runs, and then one for all devices.
    """
    device_type = require_device(template, "@dtypes")
    names = [device_type, *also_runs(device_type), _ALL_DEVICES]
    for level, name in itertools.product(levels, names):
        found = [mark for mark in level if mark.is_for(name)]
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
