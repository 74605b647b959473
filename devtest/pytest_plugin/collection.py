"""Collection: give devtest's classes their own nodes, and select tests by name and by option."""

import inspect
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import pytest

from devtest._base import introspection
from devtest._compat.pytest_api import UnitTestCase, command_line_targets
from devtest.core.accounting import is_placeholder
from devtest.core.generation.variants import Variant
from devtest.core.testcase import TestCase
from devtest.devices.registry import parse_required
from devtest.errors import UsageError, suggestion
from devtest.pytest_plugin import options, parallel, runtest
from devtest.pytest_plugin.nodes import DevtestClass, DevtestItem, runs_alone
from devtest.runner.worker.collection import TestFilter, parse_dtypes

_Node = pytest.Item | pytest.Collector
_NameParts = tuple[str, ...]
"""A name from the command line, split at ``::``. An empty one asks for every test."""


class CollectionHooks:
    """The hooks up to the first test. They register those of ``runtest`` as needed."""

    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._has_devtest_class = self._needs_regrouping = False
        self._requested: defaultdict[Path, list[_NameParts]] = defaultdict(list)
        with options.convert_usage_errors():
            self._filter = TestFilter(
                dtypes=parse_dtypes(options.get(config, "dtype")),
                ops=options.get(config, "op"),
                needs_op=options.get(config, "sample") is not None,
            )
        self.strictness = runtest.StrictnessHooks(config)
        config.pluginmanager.register(self.strictness, "devtest-strictness")

    def replace_nodes(self, module: pytest.Module, nodes: Sequence[_Node]) -> list[_Node]:
        """Return a module's ``nodes``, with devtest's in place of those for its classes."""
        nodes = [self._replace_node(module, node) for node in nodes]
        classes = [node for node in nodes if isinstance(node, DevtestClass)]
        self._has_devtest_class |= bool(classes)
        if not self._requested:
            for path, name in command_line_targets(module.session):
                self._requested[path].append(name)
        if not (classes and any(self._requested[module.path])):
            return nodes
        aliases = []
        for name, rest in _group_by_first_part(self._requested[module.path]).items():
            if named := [cls for cls in classes if name in cls.class_names]:
                aliases += [NameAlias.from_parent(module, name=name, classes=named, suffixes=rest)]
                self._needs_regrouping |= len(named) > 1
        if any(() in self._requested[path] for path in (module.path, *module.path.parents)):
            return [*nodes, *aliases]
        return [*(node for node in nodes if not isinstance(node, DevtestClass)), *aliases]

    def _replace_node(self, module: pytest.Module, node: _Node) -> _Node:
        # Reading node.obj would search for marks, and so build every generated method.
        if type(node) is UnitTestCase and _is_devtest_class(cls := getattr(module.obj, node.name)):
            return DevtestClass.from_parent(module, name=node.name, case=cls, wanted=self._filter)
        return node

    @pytest.hookimpl(tryfirst=True)
    def pytest_pycollect_makeitem(self, obj: object) -> None:
        """Hide the arguments that devtest passes, or pytest would look for such fixtures."""
        if inspect.isfunction(obj) and isinstance(variant := vars(obj).get("variant"), Variant):
            parameters = introspection.signature(obj).parameters.values()
            kept = [each for each in parameters if each.name not in variant.arguments]
            vars(obj)["__signature__"] = inspect.Signature(kept)

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection_modifyitems(
        self, session: pytest.Session, config: pytest.Config, items: list[pytest.Item]
    ) -> None:
        if "devtest.distributed.case" in sys.modules:
            parallel.join_torchrun(config)
        try:
            options.check_short_flags(config)
            devices = parse_required(options.get(config, "device"), "--device")
            if not session.testsfailed:  # A file that failed to import may have the operator.
                self._filter.check_ops()
            self._select(items, TestFilter(devices=devices))
        except UsageError as error:
            if (output := parallel.worker_output(config)) is None:
                raise pytest.UsageError(str(error)) from None
            output["usage_error"] = str(error)
            items.clear()

    def _select(self, items: list[pytest.Item], device_filter: TestFilter) -> None:
        """Remove duplicates from ``items``, and deselect the tests that the options exclude."""
        config = self._config
        if not config.getoption("keepduplicates"):  # Two names may select the same test.
            keys = (item.nodeid if isinstance(item, DevtestItem) else item for item in items)
            items[:] = dict(zip(keys, items, strict=True)).values()
        if self._needs_regrouping:  # Otherwise `T::a T::b` would set up each device's class twice.
            order = {node: n for n, node in enumerate(dict.fromkeys(i.parent for i in items))}
            items.sort(key=lambda item: order[item.parent])
        deselected_ids = set(config.getoption("deselect") or ())

        def is_selected(item: pytest.Item) -> bool:
            if not isinstance(item, DevtestItem):
                return not self._filter or bool(runtest.ignored_marks(item))
            if device_filter and not device_filter.allows(item.case, item.originalname):
                return False
            return not deselected_ids or deselected_ids.isdisjoint(item.source_ids())

        if deselected := [item for item in items if not is_selected(item)]:
            config.hook.pytest_deselected(items=deselected)
            items[:] = filter(is_selected, items)

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection_finish(self, session: pytest.Session) -> None:
        config, plugins = self._config, self._config.pluginmanager
        self._requested.clear()
        if not self._has_devtest_class:
            if session.items and (flags := options.flags_given(config)):
                message = f"{flags[0]} has no effect, since none of these tests uses devtest."
                session.warn(pytest.PytestConfigWarning(message))
        elif not plugins.has_plugin("devtest-device-tests"):
            plugins.register(runtest.DeviceTestHooks(), "devtest-device-tests")
            if parallel.worker_output(config) is not None and any(map(runs_alone, session.items)):
                plugins.register(parallel.SerialTestLock(config, runs_alone), "devtest-serial-lock")


def _is_devtest_class(cls: type) -> bool:
    if issubclass(cls, TestCase) or is_placeholder(cls):
        return True
    members = (each for base in cls.__mro__ for each in introspection.own_members(base).items())
    return any(name.startswith("test") and hasattr(member, "variant") for name, member in members)


class NameAlias(pytest.Collector):
    """A node that lets the command line select generated tests by their names in the source.

    pytest resolves ``TestFoo::test_foo`` by looking for a node with each name in turn. So each
    part gets an alias, and the last one yields the tests, which keep their own parents and ids.

    Args:
        classes: The generated classes that the first part stands for.
        suffixes: What follows this part in each name on the command line.
    """

    def __init__(
        self, *, classes: Sequence[DevtestClass], suffixes: list[_NameParts], **keywords: Any
    ) -> None:
        super().__init__(**keywords)
        self._classes, self._suffixes = classes, suffixes
        # The parts after the class's name, up to and including this one.
        self._prefix = tuple(n.name for n in self.listchain() if isinstance(n, NameAlias))[1:]

    def collect(self) -> Iterator[_Node]:
        if () in self._suffixes:
            # The parts are joined again because a test's name may contain "::", as in "aten::add".
            for cls in self._classes:
                yield from cls.items_named("::".join(self._prefix))
        for name, suffixes in _group_by_first_part(filter(self._exists, self._suffixes)).items():
            yield NameAlias.from_parent(self, name=name, classes=self._classes, suffixes=suffixes)

    def _exists(self, suffix: _NameParts) -> bool:
        name = "::".join(self._prefix + suffix)
        return not suffix or any(cls.has_test(name) for cls in self._classes)

    def __repr__(self) -> str:
        """Include a suggestion, since pytest prints this when a name matches no test."""
        known = {name for cls in self._classes for name in cls.tests_by_source}
        unknown = next((suffix for suffix in self._suffixes if not self._exists(suffix)), ())
        return f"<{self.name}>" + suggestion("::".join(unknown), known)


def _group_by_first_part(names: Iterable[_NameParts]) -> dict[str, list[_NameParts]]:
    grouped = defaultdict(list)
    for first, *rest in filter(None, names):
        grouped[first].append(tuple(rest))
    return grouped
