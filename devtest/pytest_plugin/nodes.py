"""pytest's nodes for a devtest class and for one of its tests."""

import contextlib
import functools
import inspect
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import pytest
from _pytest.unittest import TestCaseFunction, UnitTestCase

from devtest._base.introspection import own_members
from devtest.core.generation.variants import GeneratedClass, variant_of
from devtest.core.global_state import set_rng_seed
from devtest.core.invoke import usage_error
from devtest.core.marks import MARKS, Function, copy_function
from devtest.pytest_plugin.arguments import Plan, Planner, passing
from devtest.runner.worker.collection import device_type_for, names_of_tests, source_name
from devtest.runner.worker.filters import TestFilter


class DevtestClass(UnitTestCase):
    """Builds a test's method only if the test is selected."""

    def __init__(self, *, case: type, wanted: TestFilter, **keywords: Any) -> None:
        super().__init__(**keywords)
        self.case, self._wanted = case, wanted
        self.class_names = {self.name, own_members(case).get("template_name", self.name)}
        """Its generated name, and the one in the source."""
        self._items: dict[str, list[DevtestItem]] = {}

    def collect(self) -> list[pytest.Item | pytest.Collector]:
        return [*self.items_named("")]

    def setup(self) -> None:
        set_rng_seed()  # So that setUpClass builds the same data in a rerun.

    def items_named(self, name: str) -> Iterator["DevtestItem"]:
        """Yield the tests that a generated or a source name stands for, or all for ``""``."""
        if not getattr(self.case, "__test__", True):
            return
        if not name:
            yield from self._items_of(self._tests)
        elif tests := self._tests_named(name):
            yield from self._items_of(tests)
        else:
            for bare, parameters in _splits(name):
                items = self._items_of(self._tests_named(bare))
                yield from (item for item in items if item.name == item.originalname + parameters)

    def has_test(self, name: str) -> bool:
        """Say whether ``name`` means anything here, though a filter may leave its tests out."""
        return bool(self._tests_named(name) or next(self.items_named(name), None))

    @functools.cached_property
    def tests_by_source(self) -> dict[str, list[str]]:
        grouped = defaultdict(list)
        for name in self._tests:
            grouped[source_name(self.case, name)].append(name)
        return dict(grouped)

    @functools.cached_property
    def _tests(self) -> list[str]:
        return names_of_tests(self.case)

    def _tests_named(self, name: str) -> list[str]:
        return [name] if variant_of(self.case, name) else self.tests_by_source.get(name, [])

    def _items_of(self, tests: list[str]) -> Iterator["DevtestItem"]:
        for name in tests:
            if name not in self._items:
                wanted = not self._wanted or self._wanted.allows(self.case, name)
                self._items[name] = list(self._make_items(name)) if wanted else []
            yield from self._items[name]

    def _make_items(self, name: str) -> Iterator["DevtestItem"]:
        planner, method = self._planner, getattr(self.case, name)
        if getattr(method, "__test__", True):
            for plan in planner.plans(name, method):
                yield DevtestItem.from_parent(
                    self, name=name + plan.suffix, originalname=name, plan=plan
                )

    @functools.cached_property
    def _planner(self) -> Planner:
        # pytest registers the fixtures of a class, setUpClass among them, before its first test.
        with _without_variants(self.case):
            next(iter(super().collect()), None)
        return Planner(self)


class DevtestItem(TestCaseFunction):
    """A test that may take fixtures."""

    parent: DevtestClass

    def __init__(self, *, plan: Plan, **keywords: Any) -> None:
        if plan.callspec:
            keywords.update(callspec=plan.callspec, keywords={plan.callspec.id: True})
        super().__init__(fixtureinfo=plan.fixtures, **keywords)
        self.fixturenames = list(self.fixturenames)  # Plugins add to it, for one test.
        self._plan = plan

    @property
    def case(self) -> type:
        return self.parent.case

    @property
    def device_type(self) -> str:
        return device_type_for(self.case, self.originalname) or ""

    @functools.cached_property
    def function(self) -> Function:
        """The test's body with its marks. ``-k`` searches attribute names, so ours are left out."""
        method = super().function
        body = copy_function(inspect.unwrap(method))
        ours = ("variant", "runs_alone", "__wrapped__", MARKS, "_devtest", "__unittest")
        body.__dict__ = {k: v for k, v in vars(method).items() if not k.startswith(ours)}
        return body

    def source_ids(self) -> set[str]:
        """Return the ids that name this test if either name may be the one in the source."""
        module = self.parent.nodeid.removesuffix(self.parent.name)
        source = source_name(self.case, self.originalname)
        tests = (self.originalname, self.name, source, source + self._plan.suffix)
        return {f"{module}{cls}::{test}" for cls in self.parent.class_names for test in tests}

    def _getinstance(self) -> Any:
        return self.case(self.originalname)

    def setup(self) -> None:
        super().setup()
        if self._plan.complaint:
            raise usage_error(self.obj, self._plan.complaint)

    def runtest(self) -> None:
        names = self._plan.fixtures.argnames
        with passing({name: self.funcargs[name] for name in names}, self.instance):
            super().runtest()


def _splits(name: str) -> Iterator[tuple[str, str]]:
    """Yield each way to read ``name`` as ``test[parameters]``. Either part may hold brackets."""
    return ((name[:at], name[at:]) for at, character in enumerate(name) if character == "[")


@contextlib.contextmanager
def _without_variants(cls: type) -> Iterator[None]:
    """Take the generated tests off a class while pytest looks at each of its attributes."""
    taken = [
        (base, name, member)
        for base in cls.__mro__
        if isinstance(base, GeneratedClass)
        for name, member in own_members(base).items()
        if name.startswith("test") and variant_of(base, name)
    ]
    for base, name, _ in taken:
        delattr(base, name)
    try:
        yield
    finally:
        for base, name, member in taken:
            setattr(base, name, member)
