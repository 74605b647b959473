"""Fixtures and pytest's own parameters as arguments of a test, which unittest classes lack."""

import contextlib
import functools
import inspect
import re
import unittest
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple

import pytest
from _pytest.compat import getfuncargnames
from _pytest.fixtures import FuncFixtureInfo

from devtest._base import introspection
from devtest.core.generation.axes import Axis
from devtest.core.marks import Function, class_marks, marks_of
from devtest.errors import UsageError

__unittest = __tracebackhide__ = True

_DEVICES = {"device", "devices"}


class Plan(NamedTuple):
    """What pytest adds to one run of a test."""

    fixtures: FuncFixtureInfo
    suffix: str = ""
    """The id of pytest's parameters, in brackets."""
    callspec: Any = None
    complaint: str | None = None
    """Why the test cannot be run."""


class Planner:
    """Has pytest work out the fixtures and parameters of a class's tests, once per template."""

    def __init__(self, node: pytest.Class) -> None:
        self._node = node
        self._known: dict[object, list[Plan]] = {}

    def plans(self, name: str, method: Function) -> list[Plan]:
        """Return one plan for each combination of pytest's parameters, or just one."""
        variant = getattr(method, "variant", None)
        if variant is None:
            return self._plans(name, method, supplied=())
        supplied = (*variant.arguments, *(_DEVICES if variant.template.device_type else ()))
        key = (variant.template.test_name, supplied, *map(id, getattr(method, "pytestmark", ())))
        if key not in self._known:
            self._known[key] = self._plans(name, method, supplied)
        return self._known[key]

    def _plans(self, name: str, method: Function, supplied: Collection[str]) -> list[Plan]:
        cls = self._node.obj
        marks = [*getattr(method, "pytestmark", ()), *self._node.iter_markers()]
        marked = {argument for mark in marks for argument in _parametrized_by(mark)}
        if twice := sorted(marked.intersection(supplied)):
            complaint = (
                f"gets `{twice[0]}` both from devtest and from pytest.mark.parametrize.\n"
                "Keep only one of them."
            )
            return [Plan(FuncFixtureInfo((), (), [], {}), complaint=complaint)]
        # Fixtures must not make a template that was never instantiated pass as a single test.
        own_marks = marks_of(method) + class_marks(cls)
        is_template = not hasattr(method, "variant") and any(isinstance(m, Axis) for m in own_marks)
        needed = [
            argument
            for argument in getfuncargnames(method, name=name, cls=cls)
            if argument not in supplied
            and (argument in marked or not (is_template or argument in _DEVICES))
        ]
        plans = self._generate(name, method, needed + sorted(marked & _optional(method)))
        # A decorator may supply the rest. If none does, the test's error says what is missing.
        fixtures = plans[0].fixtures
        found = [n for n in fixtures.argnames if n in fixtures.name2fixturedefs or n == "request"]
        if len(found) < len(fixtures.argnames):
            plans = self._generate(name, method, found)
        if found and hasattr(cls, "_spawn_processes"):
            complaint = (
                f"takes `{found[0]}` from pytest, which cannot reach the processes of its ranks.\n"
                "Use devtest's @parametrize, or an environment variable that is set in setUp."
            )
            return [plan._replace(complaint=complaint) for plan in plans]
        return plans

    def _generate(self, name: str, method: Function, arguments: Sequence[str]) -> list[Plan]:
        """Show pytest a function that has the test's marks, and takes only ``arguments``."""
        stand_in = functools.wraps(method)(lambda: None)
        kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
        parameters = [inspect.Parameter(each, kind) for each in ("self", *arguments)]
        vars(stand_in).update(__signature__=inspect.Signature(parameters), patchings=[])
        return [
            Plan(item._fixtureinfo, item.name[len(name) :], getattr(item, "callspec", None))
            for item in self._node._genfunctions(name, stand_in)
        ]


def _parametrized_by(mark: pytest.Mark) -> list[str]:
    if mark.name != "parametrize":
        return []
    names = mark.args[0] if mark.args else mark.kwargs.get("argnames", ())
    return re.findall(r"\w+", names) if isinstance(names, str) else list(names)


def _optional(method: Function) -> set[str]:
    parameters = introspection.signature(method).parameters.values()
    return {each.name for each in parameters if each.default is not each.empty}


def hide_arguments(function: Function, names: Collection[str]) -> None:
    """Leave ``names`` out of the signature of ``function``."""
    kept = [p for p in introspection.signature(function).parameters.values() if p.name not in names]
    vars(function)["__signature__"] = inspect.Signature(kept)


@contextlib.contextmanager
def passing(values: dict[str, object], test: unittest.TestCase) -> Iterator[None]:
    """Have unittest pass ``values`` to the method of ``test``."""
    if values:
        call = test._callTestMethod  # type: ignore[attr-defined]
        vars(test)["_callTestMethod"] = lambda method: call(_bound_to(values, method))
    try:
        yield
    finally:
        vars(test).pop("_callTestMethod", None)


def _bound_to(values: dict[str, object], method: Callable[..., object]) -> Callable[[], object]:
    if inspect.iscoroutinefunction(method):
        return functools.wraps(method)(functools.partial(method, **values))

    @functools.wraps(method)
    def test() -> object:
        while True:
            try:
                return method(**values)
            except (TypeError, UsageError) as error:
                if (name := _refused_argument(method, error)) not in values:
                    raise
                del values[name]

    return test


def _refused_argument(method: Function, error: BaseException) -> str:
    """Name the argument, if any, that a decorator supplies though a fixture has the same name.

    No signature tells: it shows only when the call is refused, before the body has begun.
    """
    refusal = error.__context__ if isinstance(error, UsageError) else error
    body = re.escape(getattr(inspect.unwrap(method), "__qualname__", ""))
    found = re.match(
        rf".*?{body}\(\) got (?:multiple values|an unexpected).*?'(\w+)'", str(refusal)
    )
    return found[1] if found and isinstance(refusal, TypeError) else ""
