"""From a module and the names on the command line to a list of tests."""

import copy
import inspect
import itertools
import reprlib
import types
import unittest
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from devtest._base import settings
from devtest._base.events import Outcome, TestDescription, TestParams
from devtest._base.introspection import own_members
from devtest._base.paths import display_path
from devtest.core.accounting import is_placeholder
from devtest.core.expectations import expectations_for, find_skip
from devtest.core.generation.axes import Axis
from devtest.core.generation.variants import (
    GeneratedClass,
    dtypes_in,
    generated_device_type,
    variant_of,
)
from devtest.core.marks import Misuse, class_marks, device_type_of, marks_of
from devtest.core.testcase import TestCase
from devtest.devices.registry import expectation_tables
from devtest.errors import UsageError, suggestion
from devtest.expectations.file_format import XFAIL
from devtest.runner.worker.filters import TestFilter
from devtest.tensors.dtype_sets import dtype_name


class TestItem(NamedTuple):
    """One test. It is instantiated only when it is run, unless ``load_tests`` has done so."""

    name: str
    cls: Any
    method: str
    runnable: Any = None


class CollectedTests(NamedTuple):
    entries: list[TestItem]
    unmatched: dict[str, str]
    """The complaint about each name that selects nothing."""
    before_filters: list[TestItem]

    def device_types(self) -> set[str | None]:
        """Return the types that the tests are for, including those that a filter left out."""
        return {device_type_for(entry.cls, entry.method) for entry in self.before_filters}

    def names_by_class(self) -> list[list[str]]:
        runs = itertools.groupby(self.entries, key=lambda entry: entry.cls)
        return [[entry.name for entry in entries] for _, entries in runs]


def collect(module: types.ModuleType, names: Sequence[str], wanted: TestFilter) -> CollectedTests:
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
        entries = [
            TestItem(f"{k}.{t}", classes[k], t) for k, tests in chosen.items() for t in tests
        ]
    else:
        entries = [
            TestItem(f"{k}.{t}", c, t) for k, c in classes.items() for t in names_of_tests(c)
        ]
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
    return CollectedTests(entries, unmatched, found)


def device_type_for(cls: type, name: str) -> str | None:
    """Return the type that a test was generated for, or that its class or its arguments name."""
    if device_type := generated_device_type(cls, name):
        return device_type
    variant = variant_of(cls, name)
    return device_type_of(cls, variant.arguments if variant else {})


def has_expectations(entries: Iterable[TestItem]) -> bool:
    """Read the expectations files of these tests' devices now, so that a bad one is one error."""
    ours = (entry for entry in entries if issubclass(entry.cls, TestCase))
    generated = {(entry.cls, generated_device_type(entry.cls, entry.method)) for entry in ours}
    devices = {device or device_type_of(cls, {}) for cls, device in generated}
    tables = [expectation_tables(device) for device in devices if device]
    return any(tables) or bool(settings.run_config().expectations)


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
    return variant.template.test_name if variant else name


def _loaded(module: types.ModuleType, classes: dict[str, type]) -> Iterator[TestItem]:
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
        yield TestItem(unique_name(name, seen), cls, method, runnable)


def unique_name(name: str, seen: Counter[str]) -> str:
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


def facets_of(entry: TestItem) -> TestParams:
    if not issubclass(entry.cls, TestCase):  # No expectation could apply to it.
        return TestParams()
    variant = variant_of(entry.cls, entry.method)
    if variant is None:
        return TestParams(device_type_of(entry.cls, {}) or "")
    arguments = variant.arguments
    dtypes = (dtype_name(d) for d in dtypes_in(arguments) if isinstance(d, torch.dtype))
    device = variant.template.device_type or device_type_of(entry.cls, arguments)
    op = getattr(arguments.get("op"), "full_name", "")
    return TestParams(device or "", ",".join(dtypes), str(op))


def describe(file: str, entry: TestItem) -> TestDescription:
    variant = variant_of(entry.cls, entry.method)
    function = variant.template.function if variant else getattr(entry.cls, entry.method, None)
    code = getattr(inspect.unwrap(function), "__code__", None) if function else None
    location = f"{display_path(code.co_filename)}:{code.co_firstlineno}" if code else file
    if variant is None:
        return TestDescription(file, entry.name, entry.name, location, {}, *_prospect(entry))
    site = variant.template
    arguments = {"device": site.device_type} if site.device_type else {}
    parameters = {
        key: format_parameter(value) for key, value in (arguments | variant.arguments).items()
    }
    template = f"{site.class_name}.{site.test_name}"
    return TestDescription(file, entry.name, template, location, parameters, *_prospect(entry))


def _prospect(entry: TestItem) -> tuple[Outcome | None, str]:
    """Return the outcome that decorators have settled or announced, and the reason."""
    cls, variant = entry.cls, variant_of(entry.cls, entry.method)
    method = getattr(cls, entry.method, None)
    marks = [m for o in variant.param_sets for m in o.marks] if variant else marks_of(method)
    for mark in (*marks, *(() if variant else class_marks(cls))):
        if isinstance(mark, Misuse):
            return "error", " ".join(f"It {mark.complaint}".splitlines())
        if isinstance(mark, Axis) and not (method and mark.runs_uninstantiated(cls, method)):
            return "error", "It is a template, but its class was never instantiated."
    entries = []
    if issubclass(cls, TestCase):
        test = cls(entry.method)
        method, entries = test._resolved_method(), expectations_for(test)
    for holder in (cls, method):
        if getattr(holder, "__unittest_skip__", False):
            return "skipped", str(getattr(holder, "__unittest_skip_why__", ""))
    if skip := find_skip(entries):
        return "skipped", skip.reason
    if reasons := [each.reason for each in entries if each.kind == XFAIL]:
        return "expected_failure", "; ".join(reasons)
    if any(getattr(holder, "__unittest_expecting_failure__", False) for holder in (cls, method)):
        return "expected_failure", ""
    return None, ""


def format_parameter(value: Any) -> str:
    if isinstance(value, torch.dtype):
        return dtype_name(value)
    if isinstance(value, str) and value.isidentifier():
        return value
    if isinstance(value, torch.Tensor):
        return f"tensor({dtype_name(value.dtype)}, {list(value.shape)})"
    name = getattr(value, "full_name", None) or getattr(value, "__name__", None)
    return name if isinstance(name, str) else " ".join(reprlib.repr(value).split())
