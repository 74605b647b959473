"""Taking devtest's classes over from pytest's unittest support, and choosing among their tests."""

import inspect
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import pytest
from _pytest.unittest import UnitTestCase

from devtest._base.introspection import own_members
from devtest.core.accounting import is_placeholder
from devtest.core.generation.variants import Variant
from devtest.core.testcase import TestCase
from devtest.devices.selection import parse_required
from devtest.errors import UsageError, suggestion
from devtest.pytest_plugin import options
from devtest.pytest_plugin.arguments import hide_arguments
from devtest.pytest_plugin.nodes import DevtestClass, DevtestItem
from devtest.pytest_plugin.runtest import Containment, Running, Verdicts, unread_marks
from devtest.pytest_plugin.turns import Turns
from devtest.pytest_plugin.xdist import notes_of
from devtest.runner.worker.filters import TestFilter, parse_dtypes

Node = pytest.Item | pytest.Collector
Parts = tuple[str, ...]


class Collection:
    """The hooks of a run that uses devtest, up to its first test."""

    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._met_a_class = self._interleaved = False
        self._asked: dict[Path, list[Parts]] = {}
        with options.refusing():
            self._filter = TestFilter(
                dtypes=parse_dtypes(options.names(config, "dtype")),
                ops=options.names(config, "op"),
                needs_op=options.number(config, "sample") is not None,
            )
        self.verdicts = Verdicts(config)
        config.pluginmanager.register(self.verdicts, "devtest-verdicts")

    def adopt(self, module: pytest.Module, nodes: Sequence[Node]) -> list[Node]:
        """Return a module's ``nodes``, with ours in place of those for devtest's classes."""
        nodes = [self._adopted(module, node) for node in nodes]
        classes = [node for node in nodes if isinstance(node, DevtestClass)]
        self._met_a_class |= bool(classes)
        asked = self._asked = self._asked or _requests(module.session)
        if not (classes and any(asked.get(module.path, ()))):
            return nodes
        named = aliases(module, classes, [parts for parts in asked[module.path] if parts])
        self._interleaved |= any(alias.spans_classes for alias in named)
        if any(() in asked.get(path, ()) for path in (module.path, *module.path.parents)):
            return [*nodes, *named]
        return [*(node for node in nodes if not isinstance(node, DevtestClass)), *named]

    def _adopted(self, module: pytest.Module, node: Node) -> Node:
        # Not node.obj, whose search for marks would build every method.
        if type(node) is UnitTestCase and _is_ours(cls := getattr(module.obj, node.name)):
            return DevtestClass.from_parent(module, name=node.name, case=cls, wanted=self._filter)
        return node

    @pytest.hookimpl(tryfirst=True)
    def pytest_pycollect_makeitem(self, obj: object) -> None:
        """In a class that is not unittest's, pytest would take a variant's values for fixtures."""
        if inspect.isfunction(obj) and isinstance(variant := vars(obj).get("variant"), Variant):
            hide_arguments(obj, variant.arguments)

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection_modifyitems(
        self, session: pytest.Session, config: pytest.Config, items: list[pytest.Item]
    ) -> None:
        if "devtest.distributed.case" in sys.modules:
            config.pluginmanager.import_plugin("devtest.pytest_plugin.torchrun")
        try:
            self._choose(items, complete=not session.testsfailed)
        except UsageError as error:
            if (notes := notes_of(config)) is None:
                raise pytest.UsageError(str(error)) from None
            notes["refusal"] = str(error)
            items.clear()

    def _choose(self, items: list[pytest.Item], complete: bool) -> None:
        config = self._config
        options.check_short_flags(config)
        on_devices = TestFilter(devices=parse_required(options.names(config, "device"), "--device"))
        if complete:  # A file that could not be imported may be the one with the operator.
            self._filter.check_ops()
        if not config.getoption("keepduplicates"):  # Two names may stand for one test.
            keys = (item.nodeid if isinstance(item, DevtestItem) else item for item in items)
            items[:] = dict(zip(keys, items, strict=True)).values()
        if self._interleaved:  # `T::a T::b` would set the class of each device up twice.
            order = {node: n for n, node in enumerate(dict.fromkeys(i.parent for i in items))}
            items.sort(key=lambda item: order[item.parent])
        unwanted = set(config.getoption("deselect") or ())

        def is_kept(item: pytest.Item) -> bool:
            if not isinstance(item, DevtestItem):
                return not self._filter or bool(unread_marks(item))
            if on_devices and not on_devices.allows(item.case, item.originalname):
                return False
            return not unwanted or unwanted.isdisjoint(item.source_ids())

        if dropped := [item for item in items if not is_kept(item)]:
            config.hook.pytest_deselected(items=dropped)
            items[:] = filter(is_kept, items)

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection_finish(self, session: pytest.Session) -> None:
        plugins, self._asked = self._config.pluginmanager, {}
        if not self._met_a_class:
            if session.items and (flags := options.flags_given(self._config)):
                message = f"{flags[0]} has no effect, since none of these tests uses devtest."
                session.warn(pytest.PytestConfigWarning(message))
        elif not plugins.has_plugin("devtest-running"):
            plugins.register(Running(self._config), "devtest-running")
            plugins.register(Containment(), "devtest-containment")
            if notes_of(self._config) is not None and any(map(Turns.is_serial, session.items)):
                plugins.register(Turns(self._config), "devtest-turns")


def _is_ours(cls: type) -> bool:
    return (
        issubclass(cls, TestCase)
        or is_placeholder(cls)
        or any(
            name.startswith("test") and hasattr(member, "variant")
            for base in cls.__mro__
            for name, member in own_members(base).items()
        )
    )


def _requests(session: pytest.Session) -> dict[Path, list[Parts]]:
    """Return, for each path on the command line, the names after it. ``()`` asks for all."""
    asked = defaultdict(list)
    for argument in session._initial_parts:
        *first, last = argument.parts or [""]
        last += getattr(argument, "parametrization", None) or ""
        asked[argument.path].append((*first, last) if last else ())
    return dict(asked)


class Alias(pytest.Collector):
    """One part of a typed name."""

    def __init__(
        self, *, classes: Sequence[DevtestClass], typed: Parts, rests: list[Parts], **keywords: Any
    ) -> None:
        """``typed`` is what has followed the class's name so far, and ``rests`` what follows."""
        super().__init__(**keywords)
        self._classes, self._typed, self._rests = classes, typed, rests

    @property
    def spans_classes(self) -> bool:
        return len(self._classes) > 1

    def collect(self) -> Iterator[Node]:
        if () in self._rests:
            for cls in self._classes:
                yield from cls.items_named(_joined(self._typed))
        for name, rests in _by_first_part(self._rests).items():
            typed = (*self._typed, name)
            if known := [rest for rest in rests if self._knows((*typed, *rest))]:
                yield Alias.from_parent(
                    self, name=name, classes=self._classes, typed=typed, rests=known
                )

    def _knows(self, parts: Parts) -> bool:
        return any(cls.has_test(_joined(parts)) for cls in self._classes)

    def __repr__(self) -> str:
        """pytest shows this when it finds no test of a name."""
        sources = {name for cls in self._classes for name in cls.tests_by_source}
        unknown = (rest for rest in self._rests if rest and not self._knows(self._typed + rest))
        return f"<{self.name}>" + suggestion(_joined(next(unknown, ())), sources)


def aliases(
    module: pytest.Module, classes: Iterable[DevtestClass], asked: Iterable[Parts]
) -> list[Alias]:
    """Return a node for each class name in ``asked`` that some of ``classes`` answer to."""
    by_name = defaultdict(list)
    for cls in classes:
        for name in cls.class_names:
            by_name[name].append(cls)
    return [
        Alias.from_parent(module, name=name, classes=by_name[name], typed=(), rests=rests)
        for name, rests in _by_first_part(asked).items()
        if name in by_name
    ]


def _by_first_part(names: Iterable[Parts]) -> dict[str, list[Parts]]:
    grouped = defaultdict(list)
    for first, *rest in filter(None, names):
        grouped[first].append(tuple(rest))
    return grouped


def _joined(parts: Parts) -> str:
    """A generated name may itself hold ``::``, as one made from ``"aten::add"`` does."""
    return "::".join(parts)
