"""pytest's nodes for a devtest class, for one of its tests, and for their names in the source.

Unlike pytest's own nodes for unittest, they build a generated method only if it is selected, and
they pass fixtures and the values of ``pytest.mark.parametrize`` as arguments.
"""

import contextlib
import functools
import inspect
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import pytest

from devtest._base import introspection
from devtest._compat import pytest_api, unittest_api
from devtest._compat.pytest_api import FuncFixtureInfo, getfuncargnames
from devtest.core.generation import Axis
from devtest.core.generation.variants import GeneratedClass, variant_of
from devtest.core.global_state import set_rng_seed
from devtest.core.invoke import usage_error
from devtest.core.marks import MARKS, Function, class_marks, copy_function, marks_of
from devtest.core.skipping import is_serial
from devtest.errors import UsageError, suggestion
from devtest.runner.worker import collection

__unittest = __tracebackhide__ = True

Node = pytest.Item | pytest.Collector
NameParts = tuple[str, ...]
"""A name from the command line, split at ``::``. An empty one asks for every test."""

_DEVICE_ARGUMENTS = ("device", "devices")


class PytestArguments(NamedTuple):
    """The arguments that pytest gives to one call of a test."""

    fixtures: FuncFixtureInfo
    suffix: str = ""
    """The id of pytest's parameters, in brackets."""
    callspec: Any = None
    error: str | None = None
    """Why the test cannot be run."""


class DevtestClass(pytest_api.UnitTestCase):
    """The node of a class.

    Attributes:
        case: The class.
        class_names: Its generated name and its name in the source.
    """

    def __init__(self, *, case: type, wanted: collection.TestFilter, **keywords: Any) -> None:
        super().__init__(**keywords)
        self.case, self._wanted = case, wanted
        template_name = introspection.own_members(case).get("template_name", self.name)
        self.class_names = {self.name, template_name}
        self._items: dict[str, list[DevtestItem]] = {}
        self._arguments_by_template: dict[object, list[PytestArguments]] = {}
        self._has_fixtures = False

    def collect(self) -> list[Node]:
        return [*self.items_named("")]

    def setup(self) -> None:
        set_rng_seed()  # So that setUpClass builds the same data in a rerun.

    def items_named(self, name: str) -> Iterator["DevtestItem"]:
        """Yield the tests that have this generated name or source name, or all for ``""``."""
        if not getattr(self.case, "__test__", True):
            return
        if tests := self._tests_named(name) if name else collection.names_of_tests(self.case):
            yield from self._items_for(tests)
            return
        # The name may be "test[parameters]", where either part can contain brackets.
        for bracket in re.finditer(r"\[", name):
            test, suffix = name[: bracket.start()], name[bracket.start() :]
            items = self._items_for(self._tests_named(test))
            yield from (item for item in items if item.name == item.originalname + suffix)

    def has_test(self, name: str) -> bool:
        """Return whether any test has this name, even one that the options exclude."""
        return bool(self._tests_named(name) or next(self.items_named(name), None))

    @functools.cached_property
    def tests_by_source(self) -> dict[str, list[str]]:
        """The generated names for each name in the source."""
        grouped = defaultdict(list)
        for name in collection.names_of_tests(self.case):
            grouped[collection.source_name(self.case, name)].append(name)
        return dict(grouped)

    def _tests_named(self, name: str) -> list[str]:
        return [name] if variant_of(self.case, name) else self.tests_by_source.get(name, [])

    def _items_for(self, tests: list[str]) -> Iterator["DevtestItem"]:
        for name in tests:
            if name not in self._items:
                wanted = not self._wanted or self._wanted.allows(self.case, name)
                self._items[name] = list(self._make_items(name)) if wanted else []
            yield from self._items[name]

    def _make_items(self, name: str) -> Iterator["DevtestItem"]:
        if not self._has_fixtures:
            # pytest registers a class's fixtures, setUpClass among them, before its first test.
            with _hide_generated_tests(self.case):
                next(iter(super().collect()), None)
            self._has_fixtures = True
        method = getattr(self.case, name)
        if getattr(method, "__test__", True):
            for arguments in self._arguments_for(name, method):
                yield DevtestItem.from_parent(
                    self, name=name + arguments.suffix, originalname=name, arguments=arguments
                )

    def _arguments_for(self, name: str, method: Function) -> list[PytestArguments]:
        """Call ``_resolve_arguments``, which is slow, only once for all tests of one template."""
        variant = getattr(method, "variant", None)
        if variant is None:
            return _resolve_arguments(self, name, method, supplied=())
        devices = _DEVICE_ARGUMENTS if variant.template.device_type else ()
        supplied = (*variant.arguments, *devices)
        key = (variant.template.test_name, supplied, *map(id, getattr(method, "pytestmark", ())))
        if key not in self._arguments_by_template:
            self._arguments_by_template[key] = _resolve_arguments(self, name, method, supplied)
        return self._arguments_by_template[key]


@contextlib.contextmanager
def _hide_generated_tests(cls: type) -> Iterator[None]:
    """Remove the generated tests from a class for a while, since reading one builds its method."""
    hidden = [
        (base, name, member)
        for base in cls.__mro__
        if isinstance(base, GeneratedClass)
        for name, member in introspection.own_members(base).items()
        if name.startswith("test") and variant_of(base, name)
    ]
    for base, name, _ in hidden:
        delattr(base, name)
    try:
        yield
    finally:
        for base, name, member in hidden:
            setattr(base, name, member)


def _resolve_arguments(
    node: DevtestClass, name: str, method: Function, supplied: Collection[str]
) -> list[PytestArguments]:
    """Return a test's arguments for each combination of pytest's parameters, or for its one call.

    ``supplied`` names the arguments that come from devtest.
    """
    cls = node.obj
    marks = [*getattr(method, "pytestmark", ()), *node.iter_markers()]
    parametrized = {argument for mark in marks for argument in _parametrized_names(mark)}
    if conflicts := sorted(parametrized.intersection(supplied)):
        error = (
            f"gets `{conflicts[0]}` both from devtest and from pytest.mark.parametrize.\n"
            "Keep only one of them."
        )
        return [PytestArguments(FuncFixtureInfo((), (), [], {}), error=error)]
    # A template that was never instantiated gets no fixtures, or it would pass as a single test.
    own_marks = marks_of(method) + class_marks(cls)
    is_template = not hasattr(method, "variant") and any(isinstance(m, Axis) for m in own_marks)
    required = [
        argument
        for argument in getfuncargnames(method, name=name, cls=cls)
        if argument not in supplied
        and (argument in parametrized or not (is_template or argument in _DEVICE_ARGUMENTS))
    ]
    parameters = introspection.signature(method).parameters.values()
    optional = {each.name for each in parameters if each.default is not each.empty}
    calls = _expand(node, name, method, required + sorted(parametrized & optional))
    # A decorator may supply an argument that has no fixture. Otherwise the call reports it.
    fixtures = calls[0].fixtures
    found = [n for n in fixtures.argnames if n in fixtures.name2fixturedefs or n == "request"]
    if len(found) < len(fixtures.argnames):
        calls = _expand(node, name, method, found)
    if found and hasattr(cls, "_spawn_processes"):
        error = (
            f"takes `{found[0]}` from pytest, which cannot reach the processes of its ranks.\n"
            "Use devtest's @parametrize, or an environment variable that is set in setUp."
        )
        return [call._replace(error=error) for call in calls]
    return calls


def _parametrized_names(mark: pytest.Mark) -> list[str]:
    if mark.name != "parametrize":
        return []
    names = mark.args[0] if mark.args else mark.kwargs.get("argnames", ())
    return re.findall(r"\w+", names) if isinstance(names, str) else list(names)


def _expand(
    node: DevtestClass, name: str, method: Function, arguments: Sequence[str]
) -> list[PytestArguments]:
    """Have pytest collect a stub that has the test's marks, and takes only ``arguments``."""
    stub = functools.wraps(method)(lambda: None)
    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    parameters = [inspect.Parameter(each, kind) for each in ("self", *arguments)]
    vars(stub).update(__signature__=inspect.Signature(parameters), patchings=[])
    return [
        PytestArguments(fixtures, full_name[len(name) :], callspec)
        for fixtures, full_name, callspec in pytest_api.expand_function(node, name, stub)
    ]


class DevtestItem(pytest_api.TestCaseFunction):
    """The node of one test."""

    parent: DevtestClass

    def __init__(self, *, arguments: PytestArguments, **keywords: Any) -> None:
        if callspec := arguments.callspec:
            keywords.update(callspec=callspec, keywords={callspec.id: True})
        super().__init__(fixtureinfo=arguments.fixtures, **keywords)
        # A copy, since the template's tests share the list, and a plugin may extend it for one.
        self.fixturenames = list(self.fixturenames)
        self.case, self._arguments = self.parent.case, arguments

    @property
    def device_type(self) -> str:
        return collection.device_type_for(self.case, self.originalname) or ""

    @functools.cached_property
    def function(self) -> Function:
        """The test's body and marks, without devtest's attributes, which ``-k`` would match."""
        method = super().function
        body = copy_function(inspect.unwrap(method))
        hidden = ("variant", "runs_alone", "__wrapped__", MARKS, "_devtest", "__unittest")
        body.__dict__ = {k: v for k, v in vars(method).items() if not k.startswith(hidden)}
        return body

    def source_ids(self) -> set[str]:
        """Return every node id for this test, with generated names or those in the source."""
        module = self.parent.nodeid.removesuffix(self.parent.name)
        source = collection.source_name(self.case, self.originalname)
        tests = (self.originalname, self.name, source, source + self._arguments.suffix)
        return {f"{module}{cls}::{test}" for cls in self.parent.class_names for test in tests}

    def _getinstance(self) -> Any:
        """Override pytest's private method, which would look up the name with its suffix."""
        return self.parent.case(self.originalname)

    def setup(self) -> None:
        super().setup()
        if self._arguments.error:
            raise usage_error(self.obj, self._arguments.error)

    def runtest(self) -> None:
        values = {name: self.funcargs[name] for name in self._arguments.fixtures.argnames}
        if not values:
            return super().runtest()
        with unittest_api.wrap_test_method(self.instance, functools.partial(_bind, values)):
            return super().runtest()


def runs_alone(item: pytest.Item) -> bool:
    """Return whether an item is a ``@serialTest``. It need not be a ``DevtestItem``."""
    return is_serial(getattr(item, "obj", None), getattr(item, "cls", None))


def _bind(values: dict[str, object], method: Function) -> Function:
    """Return a function that calls ``method`` with those of ``values`` that it accepts."""
    if inspect.iscoroutinefunction(method):
        return functools.wraps(method)(functools.partial(method, **values))

    @functools.wraps(method)
    def test() -> object:
        while True:
            try:
                return method(**values)
            except (TypeError, UsageError) as error:
                if (name := _rejected_argument(method, error)) not in values:
                    raise
                del values[name]

    return test


def _rejected_argument(method: Function, error: BaseException) -> str:
    """Return the argument that a call rejected because a decorator supplies it too, or ``""``.

    This happens when a fixture has the same name. The signature does not show it; only the
    ``TypeError`` does, which Python raises before the body starts.
    """
    cause = error.__context__ if isinstance(error, UsageError) else error
    body = re.escape(getattr(inspect.unwrap(method), "__qualname__", ""))
    found = re.match(rf".*?{body}\(\) got (?:multiple values|an unexpected).*?'(\w+)'", str(cause))
    return found[1] if found and isinstance(cause, TypeError) else ""


class NameAlias(pytest.Collector):
    """A node that lets the command line select generated tests by their names in the source.

    pytest resolves ``TestFoo::test_foo`` by looking for a node with each name in turn. So each
    part gets an alias, and the last one yields the tests, which keep their own parents and ids.

    Args:
        classes: The generated classes that the first part stands for.
        suffixes: What follows this part in each name on the command line.
    """

    def __init__(
        self, *, classes: Sequence[DevtestClass], suffixes: list[NameParts], **keywords: Any
    ) -> None:
        super().__init__(**keywords)
        self._classes, self._suffixes = classes, suffixes
        # The parts after the class's name, up to and including this one.
        self._prefix = tuple(n.name for n in self.listchain() if isinstance(n, NameAlias))[1:]

    def collect(self) -> Iterator[Node]:
        if () in self._suffixes:
            # The parts are joined again because a test's name may contain "::", as in "aten::add".
            for cls in self._classes:
                yield from cls.items_named("::".join(self._prefix))
        for name, suffixes in group_by_first_part(filter(self._exists, self._suffixes)).items():
            yield NameAlias.from_parent(self, name=name, classes=self._classes, suffixes=suffixes)

    def _exists(self, suffix: NameParts) -> bool:
        name = "::".join(self._prefix + suffix)
        return not suffix or any(cls.has_test(name) for cls in self._classes)

    def __repr__(self) -> str:
        """Include a suggestion, since pytest prints this when a name matches no test."""
        known = {name for cls in self._classes for name in cls.tests_by_source}
        unknown = next((suffix for suffix in self._suffixes if not self._exists(suffix)), ())
        return f"<{self.name}>" + suggestion("::".join(unknown), known)


def group_by_first_part(names: Iterable[NameParts]) -> dict[str, list[NameParts]]:
    """Map each first part to the remainders of the names that start with it."""
    grouped = defaultdict(list)
    for first, *rest in filter(None, names):
        grouped[first].append(tuple(rest))
    return grouped
