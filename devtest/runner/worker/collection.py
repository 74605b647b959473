"""From a module and the names on the command line to a list of tests."""

import copy
import itertools
import types
import unittest
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from devtest._base import settings
from devtest._base.introspection import own_members
from devtest.core.accounting import is_placeholder
from devtest.core.generation.variants import GeneratedClass, generated_device_type, variant_of
from devtest.core.marks import device_type_of
from devtest.core.testcase import TestCase
from devtest.devices.expected import tables_for
from devtest.errors import UsageError, suggestion
from devtest.runner.worker.filters import Filter


class Entry(NamedTuple):
    """One test. It is instantiated only when it is run, unless ``load_tests`` has done so."""

    name: str
    cls: Any
    method: str
    runnable: Any = None


class Collection(NamedTuple):
    entries: list[Entry]
    unmatched: dict[str, str]
    """The complaint about each name that selects nothing."""
    before_filters: list[Entry]

    def device_types(self) -> set[str | None]:
        """Return the types that the tests are for, including those that a filter left out."""
        return {device_type_for(entry.cls, entry.method) for entry in self.before_filters}

    def names_by_class(self) -> list[list[str]]:
        runs = itertools.groupby(self.entries, key=lambda entry: entry.cls)
        return [[entry.name for entry in entries] for _, entries in runs]


def collect(module: types.ModuleType, names: Sequence[str], wanted: Filter) -> Collection:
    """Return the tests that ``names`` select, or all of the module's, less those filtered out."""
    classes = {
        key: value
        for key, value in sorted(vars(module).items())
        if isinstance(value, type)
        and issubclass(value, unittest.TestCase)
        and value is not unittest.FunctionTestCase
    }
    chosen: dict[str, dict[str, None]] = {}
    unmatched = {}
    for name in names:
        try:
            for key, tests in _resolve(classes, name.removeprefix(f"{module.__name__}.")):
                chosen.setdefault(key, {}).update(dict.fromkeys(tests))
        except UsageError as error:
            unmatched[name] = str(error)
    if names:
        entries = [Entry(f"{k}.{t}", classes[k], t) for k, tests in chosen.items() for t in tests]
    else:
        entries = [Entry(f"{k}.{t}", c, t) for k, c in classes.items() for t in names_of_tests(c)]
    if hasattr(module, "load_tests") and (unmatched or not names):
        loaded = list(_loaded(module, classes))
        if names:
            entries += [entry for entry in loaded if entry.name in unmatched]
        else:  # It may have left the placeholders out.
            entries = [e for e in entries if is_placeholder(e.cls)]
            entries += [e for e in loaded if not is_placeholder(e.cls)]
        unmatched = {name: unmatched[name] for name in unmatched.keys() - {e.name for e in loaded}}
    found = list(entries)
    if wanted:
        entries = [e for e in entries if _is_load_error(e.cls) or wanted.allows(e.cls, e.method)]
    return Collection(entries, unmatched, found)


def device_type_for(cls: type, name: str) -> str | None:
    """Return the type that a test was generated for, or that its class or its arguments name."""
    if device_type := generated_device_type(cls, name):
        return device_type
    variant = variant_of(cls, name)
    return device_type_of(cls, variant.arguments if variant else {})


def has_expectations(entries: Iterable[Entry]) -> bool:
    """Read the expectations files of these tests' devices now, so that a bad one is one error."""
    ours = (entry for entry in entries if issubclass(entry.cls, TestCase))
    generated = {(entry.cls, generated_device_type(entry.cls, entry.method)) for entry in ours}
    devices = {device or device_type_of(cls, {}) for cls, device in generated}
    tables = [tables_for(device) for device in devices if device]
    return any(tables) or bool(settings.run_options().expectations)


def names_of_tests(cls: type) -> list[str]:
    """Return what unittest would load from ``cls``, without building a method."""
    is_lazy = isinstance(cls, GeneratedClass)
    names = [
        name
        for name in dir(cls)
        if name.startswith("test")
        and ((is_lazy and variant_of(cls, name)) or callable(getattr(cls, name)))
    ]
    return names or (["runTest"] if hasattr(cls, "runTest") else [])


def _resolve(classes: dict[str, type], name: str) -> list[tuple[str, list[str]]]:
    """Find the tests meant by ``Class`` or ``Class.test``, as generated or as in the source."""
    class_name, _, test_name = name.partition(".")
    known = {key: [key] for key in classes}
    for key, cls in classes.items():
        if template_name := own_members(cls).get("template_name"):
            known.setdefault(template_name, []).append(key)
    if class_name not in known:
        raise UsageError(
            f"No test class is named {class_name!r}, at least for the selected devices."
            + suggestion(class_name, known)
        )
    found = [(key, _tests_named(classes[key], test_name)) for key in known[class_name]]
    if test_name and not any(tests for _, tests in found):
        searched = (classes[key] for key in known[class_name])
        sources = {source_name(cls, test) for cls in searched for test in names_of_tests(cls)}
        raise UsageError(f"{class_name} has no test {test_name!r}.{suggestion(test_name, sources)}")
    return found


def _tests_named(cls: type, name: str) -> list[str]:
    if variant_of(cls, name):
        return [name]
    tests = names_of_tests(cls)
    named = [test for test in tests if not name or name in (test, source_name(cls, test))]
    # unittest also runs a method by name when that name does not start with "test".
    other = callable(getattr(cls, name, None)) and not hasattr(TestCase, name)
    return named or ([name] if other else [])


def source_name(cls: type, name: str) -> str:
    """Return the name of a test's template, or its own if it has none."""
    variant = variant_of(cls, name)
    return variant.site.test_name if variant else name


def _loaded(module: types.ModuleType, classes: dict[str, type]) -> Iterator[Entry]:
    """Yield what ``load_tests`` makes of the module, under names that are distinct."""
    keys = {cls: key for key, cls in reversed(classes.items())}
    seen: Counter[str] = Counter()
    suite = unittest.TestLoader().loadTestsFromModule(module)
    if suite is None:
        raise UsageError("load_tests returned None. Return the suite of the tests to run.")
    for test, runnable in _flattened(suite):
        cls, method = type(test), getattr(test, "_testMethodName", "runTest")
        name = f"{keys[cls]}.{method}" if cls in keys else test.id()
        name = name.removeprefix(f"{module.__name__}.")
        yield Entry(distinct(name, seen), cls, method, runnable)


def distinct(name: str, seen: Counter[str]) -> str:
    """Number the second and later tests of one name."""
    seen[name] += 1
    return name if seen[name] == 1 else f"{name}#{seen[name]}"


def _flattened(suite: Any) -> Iterator[tuple[Any, Any]]:
    """Yield each test, and what runs it: a suite with a ``run`` of its own is kept around it."""
    if not isinstance(suite, Iterable):
        yield suite, suite
        return
    is_plain = type(suite).run in (unittest.TestSuite.run, unittest.BaseTestSuite.run)  # type: ignore[attr-defined]
    for member in suite:
        for test, runnable in _flattened(member):
            if not is_plain:
                alone: Any = copy.copy(suite)
                alone._tests, runnable = [runnable], alone
            yield test, runnable


def _is_load_error(cls: type) -> bool:
    return cls.__module__ == unittest.loader.__name__
