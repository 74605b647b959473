"""Finding a module's unittest tests, filtering them, and describing them without running them."""

import contextlib
import dataclasses
import fnmatch
import functools
import inspect
import itertools
import re
import reprlib
import types
import unittest
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from devtest._base.events import Outcome, TestDescription, TestParams
from devtest._base.fileio import display_path
from devtest._base.introspection import own_members
from devtest._base.settings import RunConfig
from devtest._compat import unittest_api
from devtest.core.accounting import is_placeholder, is_test_case_class
from devtest.core.generation import Axis, variants
from devtest.core.generation.variants import GeneratedClass, Variant
from devtest.core.marks import Misuse, class_marks, device_type_of, marks_of
from devtest.core.result_proxy import expectations_for, find_skip
from devtest.core.testcase import TestCase
from devtest.devices.registry import expectation_tables, parse_required, requested_by_environment
from devtest.errors import UsageError, suggestion
from devtest.expectations.file_format import ANY_DEVICE, XFAIL
from devtest.tensors.dtype_sets import DTYPES_BY_NAME, dtype_name
from devtest.torch_suites import is_adapted

Matcher = Callable[[str], bool]

_OPERATORS = ("and", "or", "not")
_MAX_NESTING = 100


def compile_keywords(expression: str) -> Matcher:
    """Compile ``-k`` to a predicate on full names, such as ``module.TestFooCPU.test_bar_cpu``.

    Patterns are combined with ``and``, ``or``, ``not`` and parentheses. As in unittest, a pattern
    is a substring, or a glob if it has a ``*``. Text without an operator is a single pattern, so
    that it can match a name with spaces or parentheses.
    """
    tokens = re.findall(r"[()]|[^\s()]+", expression)
    if not any(token in _OPERATORS for token in tokens):
        inner = re.fullmatch(r"\s*\(\s*([^\s()]+)\s*\)\s*", expression)
        return _pattern(inner[1] if inner else expression)
    return _KeywordParser(expression, tokens).parse()


def _pattern(text: str) -> Matcher:
    if "*" not in text:
        return lambda name: text in name
    return lambda name: fnmatch.fnmatchcase(name, text)


class _KeywordParser:
    """A recursive-descent parser in which ``not`` binds tightest and ``or`` loosest."""

    def __init__(self, expression: str, tokens: list[str]) -> None:
        self._expression, self._tokens = expression, tokens[::-1]

    def parse(self) -> Matcher:
        matcher = self._parse_or(0)
        if self._tokens:
            raise self._error("'and' or 'or'")
        return matcher

    def _parse_or(self, depth: int) -> Matcher:
        terms = [self._parse_and(depth)]
        while self._accept("or"):
            terms.append(self._parse_and(depth))
        return lambda name: any(term(name) for term in terms)

    def _parse_and(self, depth: int) -> Matcher:
        factors = [self._parse_operand(depth)]
        while self._accept("and"):
            factors.append(self._parse_operand(depth))
        return lambda name: all(factor(name) for factor in factors)

    def _parse_operand(self, depth: int) -> Matcher:
        if depth > _MAX_NESTING:
            raise UsageError(f"-k is nested more than {_MAX_NESTING} deep. Simplify it.")
        if self._accept("not"):
            negated = self._parse_operand(depth + 1)
            return lambda name: not negated(name)
        if self._accept("("):
            inner = self._parse_or(depth + 1)
            if not self._accept(")"):
                raise self._error("')'")
            return inner
        if not self._tokens or self._tokens[-1] in (*_OPERATORS, ")"):
            raise self._error("a pattern")
        return _pattern(self._tokens.pop())

    def _accept(self, token: str) -> bool:
        return self._tokens[-1:] == [token] and bool(self._tokens.pop())

    def _error(self, wanted: str) -> UsageError:
        found = repr(self._tokens[-1]) if self._tokens else "the end"
        return UsageError(f"-k {self._expression!r}: expected {wanted}, but found {found}.")


def parse_dtypes(names: Iterable[str]) -> set[torch.dtype]:
    """Read names such as ``float32``, ``half`` or ``torch.bfloat16``."""
    folded = [name.casefold().removeprefix("torch.") for name in names]
    for name in folded:
        if name not in DTYPES_BY_NAME:
            hint = suggestion(name, DTYPES_BY_NAME)
            raise UsageError(f"--dtype names {name!r}, which is not a dtype.{hint}")
    return {DTYPES_BY_NAME[name] for name in folded}


@dataclasses.dataclass(frozen=True)
class TestFilter:
    """The conditions that a test must meet to be run. An empty field allows every test."""

    keywords: Collection[Matcher] = ()
    """A test's full name must match at least one of these."""
    devices: Collection[str] = ()
    """Tests without a device type are kept, as with ``PYTORCH_TESTING_DEVICE_ONLY_FOR``."""
    dtypes: Collection[torch.dtype] = ()
    ops: Collection[str] = ()
    needs_op: bool = False
    ops_seen: set[str] = dataclasses.field(default_factory=set, init=False)
    """The operators of all the tests that ``allows`` has been asked about."""

    @classmethod
    def from_config(cls, config: RunConfig) -> "TestFilter":
        """Check and convert the names in ``config``. A wrong one is a ``UsageError``."""
        requested_by_environment()  # Raises for a bad variable, even if no test would read it.
        return cls(
            keywords=[compile_keywords(expression) for expression in config.keywords],
            devices=parse_required(config.devices, "--device"),
            dtypes=parse_dtypes(config.dtypes),
            ops=config.ops,
            needs_op=config.only_op_tests,
        )

    def __bool__(self) -> bool:
        return bool(self.keywords or self.devices or self.dtypes or self.ops or self.needs_op)

    def allows(self, cls: type, name: str) -> bool:
        """Return whether to run a test, without building its method."""
        if self.dtypes or self.ops or self.needs_op:
            variant = variants.variant_of(cls, name)
            if not (self._allows_arguments(variant) if variant else _is_misused(cls, name)):
                return False
        if self.devices and variants.generated_device_type(cls, name) not in (None, *self.devices):
            return False
        return self._allows_name(f"{cls.__module__}.{cls.__qualname__}.{name}")

    def allows_plain(self, full_name: str) -> bool:
        """Return whether to run a pytest test that devtest knows only by name."""
        return not (self.dtypes or self.ops or self.needs_op) and self._allows_name(full_name)

    def _allows_name(self, full_name: str) -> bool:
        return not self.keywords or any(matches(full_name) for matches in self.keywords)

    def _allows_arguments(self, variant: Variant) -> bool:
        if self.ops or self.needs_op:
            names = variant.operator_names
            self.ops_seen.update(names)
            if not names or (self.ops and names.isdisjoint(self.ops)):
                return variant.is_misuse
        dtypes = variant.dtypes
        wanted = not self.dtypes or any(dtype is each for dtype in dtypes for each in self.dtypes)
        return wanted or variant.is_misuse


def _is_misused(cls: type, name: str) -> bool:
    """Return whether a test has an unexpanded or misused decorator. No filter may hide that."""
    return any(isinstance(mark, Axis | Misuse) for mark in marks_of(getattr(cls, name)))


class TestItem(NamedTuple):
    """One test. It is instantiated only when it is run, unless ``load_tests`` has done so."""

    name: str
    cls: Any
    method: str
    runnable: Any = None


class CollectedTests(NamedTuple):
    selected: list[TestItem]
    before_filters: list[TestItem]
    unmatched: dict[str, str]
    """An error message for each requested name that matches no test."""

    def device_types(self) -> set[str | None]:
        """Return the device types of all the tests, including those that a filter left out."""
        return {device_type_for(item.cls, item.method) for item in self.before_filters}


def collect(module: types.ModuleType, names: Sequence[str], wanted: TestFilter) -> CollectedTests:
    """Return the tests that ``names`` select, or all of the module's, and apply the filter."""
    classes = {
        key: value
        for key, value in sorted(vars(module).items())
        if is_test_case_class(value) and value is not unittest.FunctionTestCase
    }
    methods = {} if names else {key: names_of_tests(cls) for key, cls in classes.items()}
    unmatched = {}
    for name in names:
        try:
            for key, tests in _resolve(classes, name.removeprefix(f"{module.__name__}.")):
                methods.setdefault(key, []).extend(tests)
        except UsageError as error:
            unmatched[name] = str(error)
    items = [
        TestItem(f"{key}.{method}", classes[key], method)
        for key in methods
        for method in dict.fromkeys(methods[key])
    ]
    if hasattr(module, "load_tests") and (unmatched or not names):
        loaded = list(_call_load_tests(module, classes))
        if names:
            items += [item for item in loaded if item.name in unmatched]
        else:  # Placeholders report lost tests, so they stay even if load_tests leaves them out.
            items = [item for item in items if is_placeholder(item.cls)]
            items += [item for item in loaded if not is_placeholder(item.cls)]
        unmatched = {name: unmatched[name] for name in unmatched.keys() - {i.name for i in loaded}}
    selected = [i for i in items if _is_load_error(i.cls) or wanted.allows(i.cls, i.method)]
    return CollectedTests(selected, items, unmatched)


def names_by_class(items: Iterable[TestItem]) -> list[list[str]]:
    groups = itertools.groupby(items, key=lambda item: item.cls)
    return [[item.name for item in group] for _, group in groups]


def device_type_for(cls: type, name: str) -> str | None:
    """Return the device type that a test was generated for, or that its class or arguments name."""
    if device_type := variants.generated_device_type(cls, name):
        return device_type
    variant = variants.variant_of(cls, name)
    return device_type_of(cls, variant.arguments if variant else {})


def takes_expectations(cls: type) -> bool:
    """Return whether the entries of expectations files can apply to the tests of a class."""
    return issubclass(cls, TestCase) or is_adapted(cls)


def load_expectations(items: Iterable[TestItem]) -> None:
    """Read the expectations files of these tests' devices.

    Doing so before the tests start makes a bad file one error, and not one for each test.
    """
    ours = (item for item in items if takes_expectations(item.cls))
    generated = {(item.cls, variants.generated_device_type(item.cls, item.method)) for item in ours}
    devices = {device or device_type_of(cls, {}) for cls, device in generated}
    for device in filter(None, devices):
        expectation_tables(device)


def names_of_tests(cls: type) -> list[str]:
    """Return what unittest would load from ``cls``, without building a method."""
    is_lazy = isinstance(cls, GeneratedClass)
    names = [
        name
        for name in dir(cls)
        if name.startswith("test")
        and ((is_lazy and variants.variant_of(cls, name)) or callable(getattr(cls, name)))
    ]
    return names or (["runTest"] if hasattr(cls, "runTest") else [])


def _resolve(classes: dict[str, type], name: str) -> list[tuple[str, list[str]]]:
    """Find the tests for ``Class`` or ``Class.test``. Each may be a generated or a source name."""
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
    if variants.variant_of(cls, name):
        return [name]
    tests = names_of_tests(cls)
    named = [test for test in tests if not name or name in (test, source_name(cls, test))]
    # unittest also runs a method by name when that name does not start with "test".
    other = callable(getattr(cls, name, None)) and not hasattr(TestCase, name)
    return named or ([name] if other else [])


def source_name(cls: type, name: str) -> str:
    """Return the name of a test's template, or its own if it has none."""
    variant = variants.variant_of(cls, name)
    return variant.template.test_name if variant else name


def _call_load_tests(module: types.ModuleType, classes: dict[str, type]) -> Iterator[TestItem]:
    """Yield the tests that the module's ``load_tests`` returns, under unique names."""
    keys = {cls: key for key, cls in reversed(classes.items())}
    seen: Counter[str] = Counter()
    suite = unittest.TestLoader().loadTestsFromModule(module)
    if suite is None:
        raise UsageError("load_tests returned None. Return the suite of the tests to run.")
    for test, runnable in _flatten(suite):
        cls, method = type(test), "runTest"
        with contextlib.suppress(AttributeError):  # A suite may hold any callable.
            method = unittest_api.method_name(test)
        name = f"{keys[cls]}.{method}" if cls in keys else test.id()
        name = name.removeprefix(f"{module.__name__}.")
        yield TestItem(unique_name(name, seen), cls, method, runnable)


def unique_name(name: str, seen: Counter[str]) -> str:
    """Add a number to a name that has been seen before."""
    seen[name] += 1
    return name if seen[name] == 1 else f"{name}#{seen[name]}"


def _flatten(suite: Any) -> Iterator[tuple[Any, Any]]:
    """Yield each test, and what runs it: the test, or a copy of a suite that overrides ``run``."""
    if not isinstance(suite, Iterable):
        yield suite, suite
        return
    is_plain = type(suite).run in (unittest.TestSuite.run, unittest.BaseTestSuite.run)  # type: ignore[attr-defined]
    for member in suite:
        for test, runnable in _flatten(member):
            yield test, runnable if is_plain else unittest_api.suite_with_only(suite, runnable)


def _is_load_error(cls: type) -> bool:
    return cls.__module__ == unittest.loader.__name__


def params_of(item: TestItem) -> TestParams:
    """Return the device type, dtype and operator that a test was generated for."""
    if not takes_expectations(item.cls):
        return TestParams()
    # A vendor cannot give another project's test a device, so it must be able to have an entry.
    default = ANY_DEVICE if is_adapted(item.cls) else ""
    variant = variants.variant_of(item.cls, item.method)
    if variant is None:
        return TestParams(device_type_of(item.cls, {}) or default)
    arguments = variant.arguments
    dtypes = [d for d in variants.dtypes_in(arguments) if type(d) is torch.dtype]
    device = variant.template.device_type or device_type_of(item.cls, arguments)
    op = getattr(arguments.get("op"), "full_name", "")
    return _params(device or default, str(op), *dtypes)


@functools.lru_cache(maxsize=256)  # Neighbouring tests have the same ones.
def _params(device: str, op: str, *dtypes: torch.dtype) -> TestParams:
    return TestParams(device, ",".join(map(dtype_name, dtypes)), op)


def describe(file: str, item: TestItem) -> TestDescription:
    variant = variants.variant_of(item.cls, item.method)
    function = variant.template.function if variant else getattr(item.cls, item.method, None)
    code = getattr(inspect.unwrap(function), "__code__", None) if function else None
    location = f"{display_path(code.co_filename)}:{code.co_firstlineno}" if code else file
    if variant is None:
        return TestDescription(file, item.name, item.name, location, {}, *_known_outcome(item))
    template = variant.template
    device = {"device": template.device_type} if template.device_type else {}
    parameters = format_parameters(device | variant.arguments)
    written_as = f"{template.class_name}.{template.test_name}"
    return TestDescription(file, item.name, written_as, location, parameters, *_known_outcome(item))


def _known_outcome(item: TestItem) -> tuple[Outcome | None, str]:
    """Return the outcome that decorators and expectations predict, if any, and its reason."""
    cls, variant = item.cls, variants.variant_of(item.cls, item.method)
    method = getattr(cls, item.method, None)
    marks = [m for o in variant.param_sets for m in o.marks] if variant else marks_of(method)
    for mark in (*marks, *(() if variant else class_marks(cls))):
        if isinstance(mark, Misuse):
            return "error", " ".join(f"It {mark.complaint}".splitlines())
        if isinstance(mark, Axis) and not (method and mark.runs_uninstantiated(cls, method)):
            return "error", "It is a template, but its class was never instantiated."
    expectations = []
    if issubclass(cls, TestCase):
        test = cls(item.method)
        method, expectations = test._resolved_method(), expectations_for(test)
    elif is_adapted(cls):
        expectations = expectations_for(cls(item.method))
    if (reason := unittest_api.skip_reason(cls, method)) is not None:
        return "skipped", reason
    if skip := find_skip(expectations):
        return "skipped", skip.reason
    if reasons := [each.reason for each in expectations if each.kind == XFAIL]:
        return "expected_failure", "; ".join(reasons)
    if unittest_api.expects_failure(cls, method):
        return "expected_failure", ""
    return None, ""


def format_parameters(arguments: dict[str, Any]) -> dict[str, str]:
    return {name: _format_value(value) for name, value in arguments.items()}


def _format_value(value: Any) -> str:
    if isinstance(value, torch.dtype):
        return dtype_name(value)
    if isinstance(value, str) and value.isidentifier():
        return value
    if isinstance(value, torch.Tensor):
        return f"tensor({dtype_name(value.dtype)}, {list(value.shape)})"
    name = getattr(value, "full_name", None) or getattr(value, "__name__", None)
    return name if isinstance(name, str) else " ".join(reprlib.repr(value).split())
