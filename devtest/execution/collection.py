"""From a module and the names on the command line to a suite."""

import types
import unittest
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from devtest.case.base import TestCase
from devtest.case.seeding import set_rng_seed
from devtest.errors import UsageError, suggestion
from devtest.execution.filters import Filter
from devtest.generate.metaclass import own_members, variant_of


def collect(module: types.ModuleType, names: Sequence[str], wanted: Filter) -> unittest.TestSuite:
    """Return the tests that ``names`` select, or all of the module's, less those filtered out."""
    loader = _Loader(wanted)
    if names:
        chosen: dict[type, dict[str, None]] = {}
        for name in names:
            for cls, tests in _resolve(module, name):
                chosen.setdefault(cls, {}).update(dict.fromkeys(tests))
        return _Suite(
            _Suite(cls(test) for test in tests if wanted.allows(cls, test))
            for cls, tests in chosen.items()
        )
    suite = loader.loadTestsFromModule(module)
    # What load_tests adds has not been past the filter.
    return _filtered(suite, wanted) if wanted and hasattr(module, "load_tests") else suite


class _Suite(unittest.TestSuite):
    """Seeds before each class, so that ``setUpClass`` builds the same data in a rerun."""

    def run(self, result: unittest.TestResult, debug: bool = False) -> unittest.TestResult:
        set_rng_seed()
        return super().run(result, debug)


class _Loader(unittest.TestLoader):
    suiteClass = _Suite

    def __init__(self, wanted: Filter) -> None:
        super().__init__()
        self._wanted = wanted

    def loadTestsFromTestCase(self, testCaseClass: Any) -> unittest.TestSuite:
        cls, wanted = testCaseClass, self._wanted
        names = _test_names(cls) if cls is not unittest.FunctionTestCase else []
        return _Suite([cls(name) for name in names if not wanted or wanted.allows(cls, name)])


def _test_names(cls: type) -> list[str]:
    names = [
        name
        for name in dir(cls)
        if name.startswith("test") and (variant_of(cls, name) or callable(getattr(cls, name)))
    ]
    return names or (["runTest"] if hasattr(cls, "runTest") else [])


def _resolve(module: types.ModuleType, name: str) -> list[tuple[type, list[str]]]:
    """Find the tests meant by ``Class`` or ``Class.test``, as generated or as in the source."""
    classes = {
        key: value
        for key, value in sorted(vars(module).items())
        if isinstance(value, type) and issubclass(value, unittest.TestCase)
    }
    class_name, _, test_name = name.removeprefix(f"{module.__name__}.").partition(".")
    known = {key: [cls] for key, cls in classes.items()}
    for cls in classes.values():
        if template_name := own_members(cls).get("template_name"):
            known.setdefault(template_name, []).append(cls)
    if class_name not in known:
        raise UsageError(
            f"No test class is named {class_name!r}, at least for the selected devices."
            + suggestion(class_name, known)
        )
    found = [(cls, _tests_named(cls, test_name)) for cls in known[class_name]]
    if test_name and not any(tests for _, tests in found):
        sources = {_source_name(cls, test) for cls, _ in found for test in _test_names(cls)}
        raise UsageError(f"{class_name} has no test {test_name!r}.{suggestion(test_name, sources)}")
    return found


def _tests_named(cls: type, name: str) -> list[str]:
    if variant_of(cls, name):
        return [name]
    tests = _test_names(cls)
    named = [test for test in tests if not name or name in (test, _source_name(cls, test))]
    # unittest also runs a method by name when that name does not start with "test".
    other = callable(getattr(cls, name, None)) and not hasattr(TestCase, name)
    return named or ([name] if other else [])


def _source_name(cls: type, name: str) -> str:
    variant = variant_of(cls, name)
    return variant.site.test_name if variant else name


def _filtered(suite: Iterable[Any], wanted: Filter) -> unittest.TestSuite:
    def kept() -> Iterator[Any]:
        for test in suite:
            if isinstance(test, unittest.TestSuite):
                yield _filtered(test, wanted)
            elif _is_load_error(test) or wanted.allows(type(test), test._testMethodName):
                yield test

    return _Suite(kept())


def _is_load_error(test: object) -> bool:
    return type(test).__module__ == unittest.loader.__name__
