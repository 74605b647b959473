"""Axes: the marks that multiply a template into variants."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from devtest.core.accounting import account_when_loaded
from devtest.core.calling import NEVER_INSTANTIATED
from devtest.core.marks import Context, Decorator, Function, Mark
from devtest.errors import UsageError

T = TypeVar("T")


class Option(NamedTuple):
    """One point on an axis."""

    label: str
    """Its part of the test's name, without the dtype, which always comes last."""
    arguments: Mapping[str, Any]
    marks: Sequence[Mark] = ()
    stands_alone: bool = False
    """Whether it is one test of its own, which the other axes do not multiply."""


class Site(NamedTuple):
    """The template that is being expanded, and for what."""

    class_name: str
    test_name: str
    device_type: str | None
    template: Any


class NothingToRun(Exception):
    """An axis has no option here. The template becomes one skipped test, with this reason."""


class Axis(Mark):
    generates_tests = True

    def __call__(self, target: T) -> T:
        # The class may be a plain unittest one, which devtest would otherwise never see.
        account_when_loaded(getattr(target, "__module__", ""))
        return super().__call__(target)

    def options(self, site: Site) -> Sequence[Option]:
        """Return at least one option, or raise ``NothingToRun`` or ``UsageError``."""
        raise NotImplementedError

    def audit(
        self, class_name: str, test_name: str, tests: Mapping[str, Any], scope: Mapping[str, Any]
    ) -> None:
        """Warn of anything in this axis that was meant for the class but fits none of its tests."""

    def runs_uninstantiated(self, cls: type, function: Function) -> bool:
        """Return whether the test still runs every option if nobody instantiates ``cls``."""
        return False

    def decorators(self, context: Context) -> Iterable[Decorator]:
        """Reached only if the class was never instantiated, since expansion consumes the axes."""
        raise UsageError(NEVER_INSTANTIATED)


def require_device(site: Site, decorator: str) -> str:
    if site.device_type is None:
        raise UsageError(
            f"has {decorator}, which needs a device.\n"
            "Instantiate its class with instantiate_device_type_tests."
        )
    return site.device_type
