"""Axes: the marks that multiply a template into variants."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from typing import Any, NamedTuple, TypeVar

import torch

from devtest._base.introspection import parameter_names
from devtest.core.accounting import account_when_loaded
from devtest.core.invoke import NEVER_INSTANTIATED
from devtest.core.marks import Decorator, Function, Mark, MarkContext, decorator_factory
from devtest.devices.registry import PRIVATEUSE1, canonical_name
from devtest.errors import UsageError

T = TypeVar("T")


class ParamSet(NamedTuple):
    """One point on an axis."""

    label: str
    """Its part of the test's name, without the dtype, which always comes last."""
    arguments: Mapping[str, Any]
    marks: Sequence[Mark] = ()
    stands_alone: bool = False
    """Whether it is one test of its own, which the other axes do not multiply."""


class Template(NamedTuple):
    """The template that is being expanded, and for what."""

    class_name: str
    test_name: str
    device_type: str | None
    function: Any


class NothingToRun(Exception):
    """An axis has no option here. The template becomes one skipped test, with this reason."""


class Axis(Mark):
    generates_tests = True

    def __call__(self, target: T) -> T:
        # The class may be a plain unittest one, which devtest would otherwise never see.
        account_when_loaded(getattr(target, "__module__", ""))
        return super().__call__(target)

    def param_sets(self, site: Template) -> Sequence[ParamSet]:
        """Return at least one option, or raise ``NothingToRun`` or ``UsageError``."""
        raise NotImplementedError

    def warn_if_unused(
        self, class_name: str, test_name: str, tests: Mapping[str, Any], scope: Mapping[str, Any]
    ) -> None:
        """Warn of anything in this axis that was meant for the class but fits none of its tests."""

    def runs_uninstantiated(self, cls: type, function: Function) -> bool:
        """Return whether the test still runs every option if nobody instantiates ``cls``."""
        return False

    def decorators(self, context: MarkContext) -> Iterable[Decorator]:
        """Reached only if the class was never instantiated, since expansion consumes the axes."""
        raise UsageError(NEVER_INSTANTIATED)


def require_device(site: Template, decorator: str) -> str:
    if site.device_type is None:
        raise UsageError(
            f"has {decorator}, which needs a device.\n"
            "Instantiate its class with instantiate_device_type_tests."
        )
    return site.device_type


Entry = torch.dtype | tuple[torch.dtype, ...]
_ALL = "all"


@decorator_factory
def dtypes(*args: torch.dtype | Iterable[torch.dtype], device_type: str = _ALL) -> Mark:
    """Generate one test for each argument, which the template takes as ``dtype``.

    An argument that is an iterable of dtypes makes one test too. It is passed as a tuple, under
    the name ``dtypes`` if the template has that parameter.
    """
    if device_type not in (_ALL, PRIVATEUSE1):
        device_type = canonical_name(device_type, "device_type")
    return Dtypes(tuple(map(_entry, args)), device_type)


def _dtypes_if(name: str) -> Callable[..., Mark]:
    def for_device(*args: torch.dtype | Iterable[torch.dtype]) -> Mark:
        return Dtypes(tuple(map(_entry, args)), name.lower())

    for_device.__name__ = for_device.__qualname__ = f"dtypesIf{name}"
    for_device.__doc__ = f"On {name}, use these dtypes in place of those in ``@dtypes``."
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
class Dtypes(Axis):
    entries: tuple[Entry, ...]
    device_type: str

    def param_sets(self, site: Template) -> Sequence[ParamSet]:
        if not self.entries:
            raise NothingToRun(f"@dtypes lists no dtype for {site.device_type}")
        return [ParamSet("", {_parameter(entry, site): entry}) for entry in self.entries]


def choose_dtypes(on_test: Sequence[Mark], on_class: Sequence[Mark], site: Template) -> list[Axis]:
    """Return the one dtype axis that holds, if any: the test's own, and the device's own."""
    levels = [[m for m in marks if isinstance(m, Dtypes)] for marks in (on_test, on_class)]
    if not any(levels):
        return []
    device_type = require_device(site, "@dtypes")
    for marks in levels:
        general = [mark for mark in marks if mark.device_type == _ALL]
        specific = [
            mark
            for mark in marks
            if mark not in general and canonical_name(mark.device_type, "@dtypes") == device_type
        ]
        found = specific or general
        if len(found) > 1 and marks is levels[0]:
            raise UsageError("has two lists of dtypes for one device.\nMerge them into one.")
        if found:
            return [found[0]]
    raise UsageError(f"has no dtypes for {device_type}.\nAdd @dtypes for the devices not named.")


def _parameter(entry: Entry, site: Template) -> str:
    single = isinstance(entry, torch.dtype) or "dtype" in parameter_names(site.function)
    return "dtype" if single else "dtypes"


def _entry(argument: Any) -> Entry:
    if isinstance(argument, torch.dtype):
        return argument
    if isinstance(argument, Iterable):
        # A set's order differs between processes, and the test's name must not.
        members = tuple(sorted(argument, key=str) if isinstance(argument, Set) else argument)
        if members and all(isinstance(member, torch.dtype) for member in members):
            return members
    raise UsageError(
        f"{argument!r} is not a dtype or an iterable of dtypes.\nPass the likes of torch.float32."
    )
