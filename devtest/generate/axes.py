"""Axes: the marks that multiply a template into variants."""

import functools
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from devtest.case.calling import NEVER_INSTANTIATED, misuse
from devtest.case.marks import Context, Decorator, Function, Mark
from devtest.errors import UsageError, UsageWarning


class Option(NamedTuple):
    """One point on an axis."""

    label: str
    """Its part of the test's name, without the dtype, which always comes last."""
    arguments: Mapping[str, Any]
    marks: Sequence[Mark] = ()


class Site(NamedTuple):
    """The template that is being expanded, and for what."""

    class_name: str
    test_name: str
    device_type: str | None
    template: Any


class NothingToRun(Exception):
    """An axis has no option here. The template becomes one skipped test, with this reason."""


class Axis(Mark):
    def options(self, site: Site) -> Sequence[Option]:
        """Return at least one option, or raise ``NothingToRun`` or ``UsageError``."""
        raise NotImplementedError

    def audit(
        self, class_name: str, test_name: str, tests: Mapping[str, Any], scope: Mapping[str, Any]
    ) -> None:
        """Warn of anything in this axis that was meant for the class but fits none of its tests."""

    def decorators(self, context: Context) -> Iterable[Decorator]:
        """Reached only if the class was never instantiated, since expansion consumes the axes."""
        return [_warning_of_defaults]


def _warning_of_defaults(function: Function) -> Function:
    """A template that has no defaults cannot be called, which is an error that says why."""

    @functools.wraps(function)
    def test(*args: Any, **kwargs: Any) -> Any:
        result = function(*args, **kwargs)
        complaint = f"{NEVER_INSTANTIATED}\nIt ran only with its default arguments."
        warnings.warn(str(misuse(function, complaint)), UsageWarning, stacklevel=1)
        return result

    return test


def require_device(site: Site, decorator: str) -> str:
    if site.device_type is None:
        raise UsageError(
            f"has {decorator}, which needs a device.\n"
            "Instantiate its class with instantiate_device_type_tests."
        )
    return site.device_type
