"""Running the ``if __name__ == "__main__":`` block of an imported file, if it defines tests.

Such tests exist under ``python test_foo.py``, and would be lost under any runner that imports the
file. Any other main block is not run, since it may be a demo or a benchmark.
"""

import ast
import atexit
import contextlib
import importlib.util
import inspect
import sys
import types
import unittest
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NoReturn
from unittest import mock

from devtest._base.introspection import (
    SourceFile,
    all_code_in,
    code_in,
    is_project_file,
    statements_in,
)
from devtest._compat import cpython
from devtest.core.accounting import has_tests, is_test_case_class

__unittest = __tracebackhide__ = True

_RUNNERS = {"run_tests", "TextTestRunner", "TestProgram"}
_MODULES_WITH_A_MAIN = {"unittest", "pytest", "absltest"}
_SETTERS = {"setattr", "globals", "locals", "vars", "exec", "f_globals", "__dict__"}

_replacements: list[Callable[[], object]] = []
_visited: weakref.WeakSet[types.ModuleType] = weakref.WeakSet()


def take_replacement() -> Callable[[], object] | None:
    """Return the function that replaces ``run_tests``, if there is one. It is returned once."""
    return _replacements.pop() if _replacements else None


@contextlib.contextmanager
def replacing_run_tests(replacement: Callable[[], object]) -> Iterator[None]:
    """Have the first call of ``run_tests`` in the block call ``replacement``, and then exit."""
    outer, _replacements[:] = _replacements[:], [replacement]
    try:
        yield
    finally:
        _replacements[:] = outer


def run_main_block(
    module: types.ModuleType, source: SourceFile, run: Callable[[], object] | None = None
) -> None:
    """Run a module's main block if it defines tests, up to the call that would run them.

    ``run`` is always called once. If the block is run, ``run`` takes the place of that call, so
    that whatever the block has set up is still in effect.
    """
    statements = [statement for block in source.main_blocks() for statement in block.body]
    if statements and module not in _visited:
        _visited.add(module)
        reachable = _ReachableCode(statements, source, module)
        if reachable.runs_tests() and reachable.defines_tests():
            if run is None:
                _postpone_cleanups(statements, source, module)
            with contextlib.suppress(_RunnerReached):
                _execute(_compile(statements, source), module, run)
            return
    if run:
        run()


def _execute(
    block: types.CodeType, module: types.ModuleType, run: Callable[[], object] | None
) -> None:
    def runner(*args: object, **kwargs: object) -> NoReturn:
        undo.close()
        if run:
            run()
        raise _RunnerReached

    with contextlib.ExitStack() as undo:
        undo.enter_context(replacing_run_tests(runner))
        undo.enter_context(_as_script(module, runner))
        try:
            exec(block, vars(module))
        except SystemExit as error:
            if error.code:
                raise RuntimeError(f"The main block exited with {error.code!r}.") from error
        runner()  # The block may call its runner only under some condition.


def _postpone_cleanups(
    statements: list[ast.stmt], source: SourceFile, module: types.ModuleType
) -> None:
    """Defer each ``finally`` clause until the process exits, since it belongs after the tests."""
    for statement in statements:
        if isinstance(statement, ast.Try) and statement.finalbody:
            atexit.register(exec, _compile(statement.finalbody, source), vars(module))
            statement.finalbody = [ast.copy_location(ast.Pass(), statement)]


def _compile(statements: list[ast.stmt], source: SourceFile) -> types.CodeType:
    code = compile(ast.Module(statements, []), source.path, "exec", dont_inherit=True)
    return code.replace(co_name="<main block>")


class _RunnerReached(BaseException):
    """Raised to leave a main block at the call that would have run the tests."""


@contextlib.contextmanager
def _as_script(module: types.ModuleType, runner: Callable[..., object]) -> Iterator[None]:
    """Make the module look like the main one, and replace every test runner by ``runner``."""
    with contextlib.ExitStack() as undo:
        undo.callback(sys.modules.update, __main__=sys.modules["__main__"])
        sys.modules["__main__"] = module
        undo.enter_context(mock.patch.object(sys, "argv", [module.__file__]))
        undo.enter_context(mock.patch.object(unittest.TestProgram, "__init__", runner))
        undo.enter_context(mock.patch.object(unittest.TextTestRunner, "run", runner))
        with contextlib.suppress(ImportError):
            undo.enter_context(mock.patch("pytest.main", runner))
        yield


class _ReachableCode:
    """A main block, and the project's functions that it may call, directly or indirectly."""

    def __init__(
        self, statements: list[ast.stmt], source: SourceFile, module: types.ModuleType
    ) -> None:
        self._code, self._scope = _compile(statements, source), vars(module)
        self._values: list[object] = []
        reached = [(code, self._scope) for code in all_code_in(self._code)]
        reached += [(code, {}) for code in _imported_code(statements, self._code.co_names)]
        seen = set()
        for code, scope in reached:
            values = _referenced_values(code, scope)
            self._values += values
            for function in _project_functions(values):
                if function not in seen:
                    seen.add(function)
                    reached += [(c, function.__globals__) for c in all_code_in(function.__code__)]
        self._codes = [code for code, _ in reached]
        self._names = {name for code in self._codes for name in code.co_names}

    def runs_tests(self) -> bool:
        calls_main = "main" in self._names and not self._names.isdisjoint(_MODULES_WITH_A_MAIN)
        has_program = any(value is unittest.TestProgram for value in self._values)
        return calls_main or has_program or not self._names.isdisjoint(_RUNNERS)

    def defines_tests(self) -> bool:
        """Return whether the code instantiates, creates or assigns anything like a test."""
        if any(name.startswith("instantiate_") and name.endswith("_tests") for name in self._names):
            return True
        names_a_case = "TestCase" in self._names or any(map(is_test_case_class, self._values))
        if names_a_case and (self._creates_a_class() or self._assigns_a_test_attribute()):
            return True
        if self._names & _SETTERS and (self._has_a_test_name() or self._uses_a_test_class()):
            return True
        return self._binds_a_test()

    def _creates_a_class(self) -> bool:
        has_statement = any(map(cpython.has_class_statement, self._codes))
        return has_statement or not self._names.isdisjoint({"type", "new_class"})

    def _assigns_a_test_attribute(self) -> bool:
        names = (name for code in self._codes for name in cpython.assigned_attributes(code))
        return any(name.startswith("test") for name in names)

    def _has_a_test_name(self) -> bool:
        """Return whether the code has a string that could be a test's name, or the start of one."""
        texts = (each for code in self._codes for each in code.co_consts if isinstance(each, str))
        return any(text == "test" or text.startswith(("test_", "Test")) for text in texts)

    def _uses_a_test_class(self) -> bool:
        values = _referenced_values(self._code, self._scope)
        return any(is_test_case_class(value) and has_tests(value) for value in values)

    def _binds_a_test(self) -> bool:
        """Return whether the block itself defines or imports something named like a test."""
        names = cpython.assigned_names(self._code).difference(vars(unittest))
        has_class = any(name.startswith("Test") for name in names)
        return has_class or any(code.co_name.startswith("test") for code in code_in(self._code))


def _referenced_values(code: types.CodeType, scope: dict[str, Any]) -> list[Any]:
    """Return the globals that ``code`` loads, with the attributes and methods that it uses."""
    values: list[Any] = []
    for first, *attributes in cpython.global_references(code):
        values.append(scope.get(first))
        for name in attributes:
            if values[-1] is not None:
                values.append(inspect.getattr_static(values[-1], name, None))
    for cls in [value for value in values if issubclass(type(value), type)]:
        values += [inspect.getattr_static(cls, name, None) for name in (*code.co_names, "__init__")]
    return [value for value in values if value is not None]


def _project_functions(values: list[Any]) -> Iterator[types.FunctionType]:
    for value in values:
        if type(value) in (staticmethod, classmethod, types.MethodType):
            value = value.__func__
        if type(value) is types.FunctionType:
            for function in {value, inspect.unwrap(value)}:
                if inspect.isfunction(function) and is_project_file(function.__code__.co_filename):
                    yield function


def _imported_code(block: list[ast.stmt], names: tuple[str, ...]) -> list[types.CodeType]:
    """Return the functions among ``names`` that the block imports, without importing them."""
    found: list[types.CodeType] = []
    for node in statements_in(block):
        if isinstance(node, ast.Import):
            imports = {alias.name: list(names) for alias in node.names}
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            imports = {node.module: [alias.name for alias in node.names]}
        else:
            continue
        for module_name, wanted in imports.items():
            if not (path := _project_file_of(module_name)):
                continue
            functions = {code.co_name: code for code in code_in(SourceFile(path).code)}
            for name in wanted:
                codes = all_code_in(functions.pop(name)) if name in functions else []
                found += codes
                wanted += [each for code in codes for each in code.co_names]
    return found


def _project_file_of(module_name: str) -> str | None:
    """Return the path of a module if it is the project's. Only its packages are imported."""
    with contextlib.suppress(ImportError, ValueError):
        for name in dict.fromkeys([module_name.partition(".")[0], module_name]):
            path = getattr(importlib.util.find_spec(name), "origin", None) or ""
            if not (path.endswith(".py") and is_project_file(path)):
                return None
        return path
    return None
