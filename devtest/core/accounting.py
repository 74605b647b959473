"""Checking, after a module is imported, that every test that its file defines will run.

A test is lost if it is replaced by a later one of the same name, is indented into another function,
is turned into something else by a decorator, or is one that only pytest collects. Lost tests are
found by comparing the file's source with the imported module.

Each one gets a placeholder in the module: an ordinary unittest test that raises a ``UsageError``.
So every runner reports, filters, shards and reruns it like any other test.
"""

import ast
import functools
import inspect
import sys
import types
import unittest
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import torch

from devtest._base.introspection import (
    FUNCTIONS,
    Definition,
    SourceFile,
    Statement,
    code_in,
    identity_of,
    is_main_block,
    names_read_in,
    own_members,
    short_location,
    statements_in,
    statements_of_scope,
    wrapped_callables,
)
from devtest._compat.cpython import defined_in_loops
from devtest._compat.unittest_api import is_pytest_fixture
from devtest.core import marks
from devtest.core.equality import overrides_of
from devtest.core.invoke import has_event_loop, resolve_or_report
from devtest.core.marks import Function, MarkContext, Misuse, ResolvesMarks
from devtest.errors import UsageError

__unittest = __tracebackhide__ = True

RunnerName = Literal["devtest", "pytest", "unittest"]

_CLASS_FIXTURES = ("setUp", "tearDown", "setUpClass", "tearDownClass")
_ASYNC_FIXTURES = ("asyncSetUp", "asyncTearDown")
_MODULE_FIXTURES = ("setUpModule", "tearDownModule")
_MIXIN_WORDS = ("Mixin", "Base", "Common", "Template")
"""A class with one of these in its name is probably a base class for other files."""
FRAMEWORKS = ("devtest.", "unittest.", "torch.")


class LostTest(NamedTuple):
    class_name: str
    """Empty for a function outside any class."""
    test_name: str
    """Empty for a whole class."""
    complaint: str
    """The rest of a sentence that starts with the test's name."""
    location: str = ""
    is_error: bool = True
    """False if it may be intended, in which case it is reported as a skip."""


class Instantiation(NamedTuple):
    """One call of ``instantiate_device_type_tests``."""

    scope: Mapping[str, Any]
    template: type
    generated: Sequence[type]
    replaced: Sequence[object]
    """For each generated class, the object that had its name before the call, or None."""


_instantiations: list[Instantiation] = []
_accounted: weakref.WeakSet[types.ModuleType] = weakref.WeakSet()


def note_generated(scope: Mapping[str, Any], template: type, generated: Sequence[type]) -> None:
    """Record the classes that are about to be put into ``scope`` in place of ``template``."""
    replaced = [scope.get(cls.__name__) for cls in generated]
    _instantiations.append(Instantiation(scope, template, generated, replaced))


def instantiations_in(module: types.ModuleType) -> list[Instantiation]:
    return [each for each in _instantiations if each.scope is vars(module)]


def account_for(
    module: types.ModuleType, source: SourceFile | None = None, *, runner: RunnerName = "devtest"
) -> None:
    """Add a placeholder to ``module`` for each lost test. Only the first call does anything.

    It also resolves the marks on plain unittest classes.
    """
    if module in _accounted:
        return
    _accounted.add(module)
    frame = _frame_executing(module)
    source = source or SourceFile.of(module, code=frame and frame.f_code)
    running_line = frame and frame.f_lineno
    lost = list(_find_lost_tests(module, source, running_line))
    if source and runner == "pytest":
        lost += _not_run_by_pytest(module, source)
    elif source:
        # `python -m unittest module` asks only for the unittest tests, so the rest are skips.
        is_error = runner == "devtest" or module.__name__ == "__main__"
        lost += _not_run_without_pytest(module, source, is_error=is_error)
    for cls in list(filter(is_test_case_class, vars(module).values())):
        if not issubclass(cls, ResolvesMarks):
            _resolve_marks_of(cls)
    for class_name in dict.fromkeys(each.class_name for each in lost):
        tests = dict.fromkeys(each for each in lost if each.class_name == class_name)
        placeholder = _placeholder_class(module.__name__, class_name, tests)
        setattr(module, placeholder.__name__, placeholder)


def account_when_loaded(module_name: str) -> None:
    """Call ``account_for`` when unittest's own loader calls ``dir`` on the module, if it does."""
    module = sys.modules.get(module_name)
    if module is None or "__dir__" in vars(module) or module_name.startswith("devtest."):
        return

    def list_names() -> list[str]:
        if sys._getframe(1).f_globals is vars(unittest.loader):
            account_for(module, runner="unittest")
        return list(vars(module))

    vars(module)["__dir__"] = list_names


def is_placeholder(cls: type) -> bool:
    return issubclass(cls, _Placeholder)


def _frame_executing(module: types.ModuleType) -> types.FrameType | None:
    frame: types.FrameType | None = sys._getframe()
    while frame and not (frame.f_globals is vars(module) and frame.f_code.co_name == "<module>"):
        frame = frame.f_back
    return frame


def _resolve_marks_of(cls: type) -> None:
    """Resolve the marks of a plain unittest class, which does not do so itself."""
    on_class = marks.class_marks(cls)
    for name in dir(cls):
        if not (name.startswith("test") and callable(test := getattr(cls, name, None))):
            continue
        test = marks.recover_marks(test, name, cls)
        found = [*marks.marks_of(test), *([] if hasattr(test, marks.VARIANT) else on_class)]
        if all(mark.works_on_any_function and mark not in on_class for mark in found):
            continue
        context = MarkContext(cls.__name__, name, marks.device_type_of(cls, {}), {})
        resolved = resolve_or_report(test, found, context)
        if overrides_of(resolved) and not hasattr(cls, "precision"):
            resolved = resolve_or_report(test, [_UNREAD_TOLERANCE], context)
        if resolved is not test:
            # The filters and `devtest list` read the marks.
            setattr(resolved, marks.MARKS, marks.marks_of(test))
            setattr(cls, name, resolved)


_UNREAD_TOLERANCE = Misuse(
    "has a tolerance override, which unittest's own assertions do not read.\n"
    "Derive its class from devtest.TestCase, or remove the decorator."
)


class _Placeholder(unittest.TestCase, ResolvesMarks):
    """The base of the classes whose tests report lost tests."""


def _placeholder_class(module_name: str, class_name: str, lost: Iterable[LostTest]) -> type:
    members: dict[str, object] = {"__module__": module_name}
    if class_name:
        members["template_name"] = class_name  # Selecting that class selects this one too.
    for each in lost:
        name = each.test_name or "class"
        name = name if name.startswith("test") else f"test_{name}"
        while name in members:
            name += "_again"
        members[name] = _placeholder_test(each)
    return type(f"{class_name or 'Functions'}_not_run", (_Placeholder,), members)


def _placeholder_test(lost: LostTest) -> Function:
    name = ".".join(filter(None, (lost.class_name, lost.test_name)))
    message = f"{name} {lost.complaint}"
    if lost.location:
        message += f"   ({lost.location})"

    def test(self: unittest.TestCase) -> None:
        raise UsageError(message)

    if lost.is_error:
        return Misuse(lost.complaint)(test)
    return unittest.skip(" ".join(message.split()))(test)


# Finding lost tests


def is_test_case_class(value: object) -> bool:
    # isinstance would read __class__, which makes a lazy object load itself.
    return issubclass(type(value), type) and issubclass(value, unittest.TestCase)  # type: ignore[arg-type]


def has_tests(cls: type) -> bool:
    return any(name.startswith("test") for base in cls.__mro__ for name in own_members(base))


def _find_lost_tests(
    module: types.ModuleType, source: SourceFile | None, running_line: int | None
) -> Iterator[LostTest]:
    """Yield the lost tests. If the module is still executing, it is at ``running_line``."""
    instantiations = instantiations_in(module)
    templates = [each.template for each in instantiations]
    classes = [
        value
        for name, value in vars(module).items()
        if is_test_case_class(value) or (name.startswith("Test") and issubclass(type(value), type))
    ]
    generated = {cls for each in instantiations for cls in each.generated}
    yield from _name_collisions(module, instantiations)
    yield from _generator_fixtures(module, "", _MODULE_FIXTURES)
    sources = {module.__name__: source}
    for cls in dict.fromkeys(base for each in (*classes, *templates) for base in each.__mro__):
        if cls.__module__.startswith(("devtest.", "unittest.", "builtins")):
            continue
        members = own_members(cls)
        yield from _generator_fixtures(cls, cls.__name__, members.keys() & _CLASS_FIXTURES)
        if cls not in generated and any(name.startswith("test") for name in members):
            if cls.__module__ not in sources:
                sources[cls.__module__] = SourceFile.of(sys.modules.get(cls.__module__))
            if own_source := sources[cls.__module__]:
                yield from _lost_methods(cls, own_source)
                yield from _unused_members(cls, own_source)
    if source and _may_have_lost_tests(source.code, vars(module), running_line):
        yield from _Namespace(source, source.tree.body, module).lost_tests(running_line)


def _name_collisions(
    module: types.ModuleType, instantiations: Sequence[Instantiation]
) -> Iterator[LostTest]:
    """Find the classes that a generated class replaced, and those that replaced one."""
    template_of = {cls: each.template for each in instantiations for cls in each.generated}
    for _, template, generated, replaced in instantiations:
        for cls, before in zip(generated, replaced, strict=True):
            name, after = cls.__name__, vars(module).get(cls.__name__)
            origin = f"the class that is generated from {template.__name__}"
            consequence = "so its tests never run.\nRename one of them."
            if (
                isinstance(before, type)
                and before.__module__ == module.__name__  # An imported class runs in its own file.
                and template_of.get(before) is not template
                and before not in cls.__mro__
                and has_tests(before)
            ):
                yield LostTest(name, "", f"is replaced by {origin}, {consequence}")
            still_runs = isinstance(after, type) and (after in template_of or cls in after.__mro__)
            if after is not None and not still_runs:
                yield LostTest(name, "", f"replaces {origin}, {consequence}")


def _generator_fixtures(
    holder: object, class_name: str, names: Iterable[str]
) -> Iterator[LostTest]:
    for name in sorted(names):
        fixture = getattr(holder, name, None)
        if inspect.isgeneratorfunction(fixture) or inspect.isasyncgenfunction(fixture):
            complaint = "is a generator, so its body never runs.\nUse a cleanup in place of yield."
            location = short_location(fixture.__code__.co_filename, fixture.__code__.co_firstlineno)
            yield LostTest(class_name, name, complaint, location)


def _unused_members(cls: type, source: SourceFile) -> Iterator[LostTest]:
    """Report the nested test classes and the async fixtures that nothing would call."""
    if not is_test_case_class(cls):
        return
    complaints = {}
    for name, member in own_members(cls).items():
        if name in _ASYNC_FIXTURES and not any(map(has_event_loop, (cls, *cls.__subclasses__()))):
            complaints[name] = "is never called.\nDerive the class from IsolatedAsyncioTestCase."
        elif (
            name.startswith("Test")
            and is_test_case_class(member)
            and member.__qualname__ == f"{cls.__qualname__}.{name}"
            and has_tests(member)
            and not member.__subclasses__()
        ):
            complaints[name] = "is inside a class, so it never runs.\nCorrect its indentation."
    if complaints:
        nodes = ast.walk(source.tree)
        used = {_name(node) for node in nodes if isinstance(node, ast.Name | ast.Attribute)}
        for name in sorted(complaints.keys() - used):
            yield LostTest(cls.__name__, name, complaints[name])


def _lost_methods(cls: type, source: SourceFile) -> Iterator[LostTest]:
    for body in source.class_bodies.get(cls.__qualname__, ()):
        key = (body.co_name, body.co_firstlineno)
        if _may_have_lost_tests(body, own_members(cls)) and key in source.definitions:
            yield from _Namespace(source, source.definitions[key].body, cls).lost_tests()


def _may_have_lost_tests(
    body: types.CodeType, members: Mapping[str, Any], running_line: int | None = None
) -> bool:
    """Return whether a module or a class may have lost a test, without parsing its source.

    Parsing is slow, so this looks in the code objects for a definition that is in a loop, nested,
    repeated, not yet executed, or no longer what its name refers to.
    """
    if any(code.co_name.startswith(("test", "Test")) for code in defined_in_loops(body)):
        return True
    seen = set()
    for code in code_in(body):
        name = code.co_name
        if code.co_flags & inspect.CO_OPTIMIZED:  # A function, and not a class body.
            if _has_nested_test(code):
                return True
            if not name.startswith("test"):
                continue
        if name in seen or (running_line and code.co_firstlineno > running_line):
            return True
        seen.add(name)
        if name in members and not _is_defined_by(members[name], code, members.get("__name__")):
            return True
    return False


def _has_nested_test(function: types.CodeType) -> bool:
    nested = code_in(function)
    return any(c.co_name.startswith("test") and c.co_varnames[:1] == ("self",) for c in nested)


def _is_defined_by(member: Any, code: types.CodeType, module_name: str | None) -> bool:
    if issubclass(type(member), type):
        return member.__name__ == code.co_name and module_name in (None, member.__module__)
    while type(member) is types.FunctionType and hasattr(member, "__wrapped__"):
        member = member.__wrapped__
    return (
        type(member) is types.FunctionType
        and member.__code__.co_name == code.co_name
        and member.__code__.co_firstlineno == code.co_firstlineno
    )


class _Namespace:
    """The body of a module or a class, together with the object that executing it produced."""

    def __init__(
        self, source: SourceFile, body: list[ast.stmt], holder: types.ModuleType | type
    ) -> None:
        self._path, self._holder = source.path, holder
        self._class_name = holder.__name__ if isinstance(holder, type) else ""
        self._members = own_members(holder) if isinstance(holder, type) else vars(holder)
        templates = (each.template for each in _instantiations if each.scope is self._members)
        self._templates = {template.__name__: template for template in templates}
        self._statements = statements_of_scope(body)
        self._loops = [node for node in body if isinstance(node, ast.For)]
        self._bindings: dict[str, list[int]] = {}
        for index, statement in enumerate(self._statements):
            for name in statement.bound_names():
                self._bindings.setdefault(name, []).append(index)

    def lost_tests(self, running_line: int | None = None) -> Iterator[LostTest]:
        for index, statement in enumerate(self._statements):
            node = statement.node
            if isinstance(node, FUNCTIONS):
                yield from self._nested_tests(node)
            if not (isinstance(node, Definition) and self._is_test(node)):
                continue
            if running_line is None or node.lineno <= running_line:
                lost = self._shadowed(index, node) or self._transformed(node) or self._in_loop(node)
                if lost:
                    yield lost
            elif not statement.branches:
                complaint = (
                    f"is defined after line {running_line} has run the tests.\n"
                    "Move that call to the end of the file."
                )
                yield self._lost(node, complaint)

    def _lost(self, node: Definition, complaint: str, *, is_error: bool = True) -> LostTest:
        names = (node.name, "") if isinstance(node, ast.ClassDef) else (self._class_name, node.name)
        return LostTest(*names, complaint, short_location(self._path, node.lineno), is_error)

    def _is_test(self, node: Definition) -> bool:
        if not isinstance(node, ast.ClassDef):
            is_overload = "overload" in map(_name, node.decorator_list)
            return node.name.startswith("test") and not is_overload
        if self._class_name:  # No runner looks for a class inside a TestCase.
            return False
        bases = [base for base in map(self._value_of, node.bases) if isinstance(base, type)]
        methods = (each.node for each in statements_of_scope(node.body))
        defines_tests = any(isinstance(m, FUNCTIONS) and m.name.startswith("test") for m in methods)
        is_collected = node.name.startswith("Test") or any(map(is_test_case_class, bases))
        return is_collected and (defines_tests or any(map(has_tests, bases)))

    def _value_of(self, node: ast.expr) -> object:
        if isinstance(node, ast.Attribute):
            return getattr(self._value_of(node.value), node.attr, None)
        if isinstance(node, ast.Name):
            return self._members.get(node.id, self._templates.get(node.id))
        return None

    def _shadowed(self, index: int, node: Definition) -> LostTest | None:
        """Report a definition whose name is rebound before anything has used it."""
        statement = self._statements[index]
        for later_index in self._bindings[node.name] + self._star_imports_of(node.name):
            later = self._statements[later_index]
            is_certain = later.runs_whenever(statement)
            if later_index <= index or not (is_certain or self._has_replaced(later, statement)):
                continue
            if _wraps_under_same_name(later.node, node.name):
                continue
            between = self._statements[index + 1 : later_index]
            between = [s for s in between if not _wraps_under_same_name(s.node, node.name)]
            if (
                _removes_on_purpose(later.node, node)
                or any(_keeps_in_use(each.node, node.name) for each in between)
                or self._is_reachable(node)
            ):
                return None
            complaint = (
                f"never runs, because line {later.node.lineno} uses the same name.\n"
                "Rename or remove one of the two."
            )
            return self._lost(node, complaint, is_error=is_certain)
        return None

    def _in_loop(self, node: Definition) -> LostTest | None:
        """Report a definition that each iteration of a loop replaces."""
        loop = next((loop for loop in self._loops if node in loop.body), None)
        if loop is None or not self._is_unused(node, loop.body):
            return None
        complaint = (
            "is defined in a loop, and only its last definition runs.\n"
            "Use @parametrize, or store each definition under a name of its own."
        )
        return self._lost(node, complaint)

    def _is_unused(self, node: Definition, around: list[ast.stmt]) -> bool:
        """Return whether nothing uses a definition. A decorator that registers it is a use."""
        is_named = not names_read_in(around).isdisjoint({node.name, "locals", "vars", "globals"})
        return not is_named and all(map(self._is_from_framework, node.decorator_list))

    def _star_imports_of(self, name: str) -> list[int]:
        """Return the last ``import *``, if the name now refers to another module's object."""
        module = getattr(self._members.get(name), "__module__", self._holder.__name__)
        is_imported = getattr(sys.modules.get(module), name, None) is self._members.get(name)
        is_foreign = is_imported and module != self._holder.__name__
        return self._bindings.get("*", [])[-1:] if is_foreign else []

    def _has_replaced(self, later: Statement, statement: Statement) -> bool:
        """Return whether ``later`` is conditional, but did run and replace ``statement``."""
        definitions = (n for n in statements_in([later.node]) if isinstance(n, FUNCTIONS))
        return statement.runs_whenever(later) and any(map(self._is_reachable, definitions))

    def _transformed(self, node: Definition) -> LostTest | None:
        """Report a definition that a decorator has turned into something that is not collected."""
        if node.name not in self._members:
            return None
        value = self._members[node.name]
        is_decorated = bool(node.decorator_list) and len(self._bindings[node.name]) == 1
        if isinstance(node, ast.ClassDef):
            wraps_it = any(each.__name__ == node.name for each in wrapped_callables(value))
            if isinstance(value, type) or not (is_decorated or wraps_it):
                return None
            remedy = "Put that decorator on each test instead."
        else:
            if not is_decorated or callable(getattr(self._holder, node.name, None)):
                return None
            if self._is_reachable(node) or (value is not None and _returns_a_value(node)):
                return None  # Its cases have other names, or it is a property or a fixture.
            remedy = "The decorator must return a function."
        kind = "None" if value is None else f"a {type(value).__name__}"
        return self._lost(node, f"never runs, because a decorator turned it into {kind}.\n{remedy}")

    def _nested_tests(self, outer: ast.FunctionDef | ast.AsyncFunctionDef) -> Iterator[LostTest]:
        """Report a method that is indented into the function above it."""
        for node, _ in statements_of_scope(outer.body):
            if (
                isinstance(node, FUNCTIONS)
                and node.name.startswith("test")
                and [argument.arg for argument in node.args.args[:1]] == ["self"]
                and self._is_unused(node, outer.body)
            ):
                complaint = (
                    f"never runs, because it is defined inside {outer.name} and is not called.\n"
                    "Correct its indentation."
                )
                yield self._lost(node, complaint)

    def _is_from_framework(self, decorator: ast.expr) -> bool:
        """Return whether a decorator comes from a test framework, and so registers no function."""
        while isinstance(decorator, ast.Call | ast.Attribute):
            decorator = decorator.func if isinstance(decorator, ast.Call) else decorator.value
        module = sys.modules.get(getattr(self._holder, "__module__", ""), self._holder)
        root = vars(module).get(_name(decorator))
        origin = root.__name__ if inspect.ismodule(root) else getattr(root, "__module__", "")
        return str(origin).partition(".")[0] in ("devtest", "unittest", "pytest")

    def _is_reachable(self, node: Definition) -> bool:
        return identity_of(node) in self._reachable

    @functools.cached_property
    def _reachable(self) -> set[tuple[str, int]]:
        """The name and first line of each function that this namespace's tests are or wrap."""
        tests = [v for name, v in self._members.items() if name.startswith("test") and callable(v)]
        holder = self._holder
        subclasses: list[type] = type.__subclasses__(holder) if isinstance(holder, type) else []
        for cls in (*subclasses, *filter(is_test_case_class, self._members.values())):
            tests += [v for name, v in own_members(cls).items() if name.startswith("test")]
        functions = (each for test in tests for each in wrapped_callables(test))
        codes = (each.__code__ for each in functions if isinstance(each, types.FunctionType))
        return {(code.co_name, code.co_firstlineno) for code in codes}


def _name(node: ast.expr) -> str:
    """Return ``b`` for ``b`` and for ``a.b``."""
    return getattr(node, "id", None) or getattr(node, "attr", "")


def _wraps_under_same_name(statement: ast.stmt, name: str) -> bool:
    """Recognise ``name = decorator(name)``."""
    match statement:
        case ast.Assign([ast.Name(target)], value):
            return target == name and name in names_read_in([value])
    return False


def _removes_on_purpose(later: ast.stmt, node: Definition) -> bool:
    """Return whether a statement deletes a definition, repeats it exactly, or builds on it."""
    if isinstance(later, ast.Delete) or ast.dump(later) == ast.dump(node):
        return True
    if isinstance(later, ast.Assign) and isinstance(later.value, ast.Constant):
        return later.value.value is None
    return _keeps_in_use(later, node.name)


def _keeps_in_use(statement: ast.stmt, name: str) -> bool:
    """Return whether a statement may keep the object ``name`` in use, as a subclass does."""
    parts: list[ast.AST] = [statement]
    if isinstance(statement, Definition):
        parts = [*statement.decorator_list, *getattr(statement, "bases", ())]
    elif isinstance(statement, ast.Expr) and isinstance(call := statement.value, ast.Call):
        if _name(call.func) in ("instantiate_parametrized_tests", "setattr"):
            parts = [*call.args[1:]]  # These change their first argument in place.
    elif isinstance(statement, ast.Assign):
        parts = [statement.value]
    return name in names_read_in(parts)


def _returns_a_value(function: ast.FunctionDef | ast.AsyncFunctionDef) -> bool:
    """Return whether a function returns or yields something, or is an abstract one."""
    if any(isinstance(node, ast.Return | ast.Yield) and node.value for node in ast.walk(function)):
        return True
    return all(isinstance(n, ast.Pass | ast.Raise) or _is_docstring(n) for n in function.body)


def _is_docstring(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)


# Tests that only pytest collects


def has_pytest_tests(module: types.ModuleType, source: SourceFile) -> bool:
    """Return whether a module has tests that only pytest collects, other than helpers it calls."""
    candidates = _pytest_candidates(module)
    if any(isinstance(each, type) or _is_surely_a_test(each) for each in candidates.values()):
        return True
    if not candidates:
        return False
    used = names_read_in(node for node in source.tree.body if not is_main_block(node))
    return not used.issuperset(candidates)


def _not_run_without_pytest(
    module: types.ModuleType, source: SourceFile, *, is_error: bool
) -> Iterator[LostTest]:
    """Yield the tests that only pytest collects."""
    complaint = (
        "was not run, because it is outside any TestCase and so needs pytest.\n"
        "Run the file with `devtest run` or pytest, or make it a test of a TestCase."
    )
    for name, value in _unused(_pytest_candidates(module), module, source).items():
        if isinstance(value, type):
            is_for_other_files = any(word in name for word in _MIXIN_WORDS)
            yield LostTest(name, "", complaint, is_error=is_error and not is_for_other_files)
        else:
            code = getattr(inspect.unwrap(value), "__code__", value.__code__)
            location = short_location(source.path, code.co_firstlineno)
            yield LostTest("", name, complaint, location, is_error)


def _not_run_by_pytest(module: types.ModuleType, source: SourceFile) -> Iterator[LostTest]:
    """Yield the classes that pytest ignores, with only a warning, as they have a constructor."""
    classes: Any = {k: v for k, v in _pytest_candidates(module).items() if isinstance(v, type)}
    with_init = {name: cls for name, cls in classes.items() if cls.__init__ is not object.__init__}
    complaint = "has an __init__, so pytest does not run its tests.\nUse setup_method instead."
    return (LostTest(name, "", complaint) for name in _unused(with_init, module, source))


def _unused(tests: dict[str, Any], module: types.ModuleType, source: SourceFile) -> dict[str, Any]:
    """Return those of ``tests`` that the module defines, and does not use as helpers."""
    own = {name: value for name, value in tests.items() if value.__module__ == module.__name__}
    used = names_read_in([source.tree]) if own else ()
    # A model may be named TestNet, and have Lightning's test_step.
    models = {k for k, v in own.items() if isinstance(v, type) and issubclass(v, torch.nn.Module)}
    return {name: value for name, value in own.items() if name not in used and name not in models}


def _pytest_candidates(module: types.ModuleType) -> dict[str, Any]:
    return {
        name: value
        for name, value in vars(module).items()
        if _is_test_function(name, value) or _is_test_class(name, value)
        if getattr(value, "__test__", True) and not str(value.__module__).startswith(FRAMEWORKS)
    }


def _is_test_function(name: str, value: object) -> bool:
    is_function = name.startswith("test") and type(value) is types.FunctionType
    return is_function and not (is_pytest_fixture(value) or _is_a_doctest(value))


def _is_a_doctest(function: Any) -> bool:
    """Return whether a function is only there for the examples in its docstring."""
    return ">>>" in (function.__doc__ or "") and not function.__code__.co_names


def _is_test_class(name: str, value: Any) -> bool:
    if not (name.startswith("Test") and issubclass(type(value), type)) or _is_case_or_mixin(value):
        return False
    return any(member.startswith("test") for member in dir(value))


def _is_surely_a_test(function: types.FunctionType) -> bool:
    return hasattr(function, "pytestmark") or not function.__code__.co_argcount


def _is_case_or_mixin(cls: type) -> bool:
    """Return whether a class is a TestCase, or a mixin of one."""
    return is_test_case_class(cls) or any(map(_is_case_or_mixin, type.__subclasses__(cls)))
