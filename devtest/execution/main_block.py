"""Running the ``if __name__ == "__main__":`` block of an imported file, if it makes tests.

Such tests exist under ``python test_foo.py``, and would otherwise vanish under every runner that
imports the file. Any other main block is left alone, since it may be a demo or a benchmark.
"""

import ast
import contextlib
import dis
import inspect
import sys
import types
import unittest
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

from devtest.case.accounting.source import SourceFile, all_code_in

__unittest = __tracebackhide__ = True

_LIBRARIES = {*sys.stdlib_module_names, "devtest", "torch", "numpy", "pytest", "_pytest", "absl"}
_FRAMEWORKS = {"unittest", "pytest", "absltest"}
_DEFINES_DYNAMICALLY = {"setattr", "globals", "vars", "exec", "new_class", "f_globals", "__dict__"}
_STORES = ("STORE_NAME", "STORE_GLOBAL", "STORE_ATTR")

_awaited: list[Callable[[], object]] = []


def take_over() -> Callable[[], object] | None:
    """For ``run_tests``: return what it must call instead, if a runner is loading its module."""
    return _awaited.pop() if _awaited else None


@contextlib.contextmanager
def awaiting_run_tests(instead: Callable[[], object]) -> Iterator[None]:
    """Have the first call of ``run_tests`` in the block call ``instead``, and then exit."""
    outer, _awaited[:] = _awaited[:], [instead]
    try:
        yield
    finally:
        _awaited[:] = outer


def finish_module(module: types.ModuleType, source: SourceFile, then: Callable[[], object]) -> None:
    """Run the module's main block if it makes tests, and call ``then`` in place of its runner."""
    blocks = source.main_blocks()
    statements = [statement for block in blocks for statement in block.body]
    code = compile(ast.Module(statements, []), source.path, "exec", dont_inherit=True)
    code = code.replace(co_name="<main block>")
    if not _makes_and_runs_tests(code, vars(module)):
        then()
        return
    undo = contextlib.ExitStack()

    def instead_of_runner(*args: object, **kwargs: object) -> NoReturn:
        undo.close()
        then()
        raise _RunnerReached

    with contextlib.suppress(_RunnerReached), undo:
        undo.enter_context(awaiting_run_tests(instead_of_runner))
        undo.enter_context(_as_script(module, instead_of_runner))
        exec(code, vars(module))
        instead_of_runner()  # It may call its runner only on some machines.


class _RunnerReached(BaseException):
    """Leaves a main block at the call that would have run the tests."""


@contextlib.contextmanager
def _as_script(module: types.ModuleType, runner: Callable[..., object]) -> Iterator[None]:
    from unittest import mock

    with contextlib.ExitStack() as undo:
        undo.callback(sys.modules.update, __main__=sys.modules["__main__"])
        sys.modules["__main__"] = module
        undo.enter_context(mock.patch.object(sys, "argv", [module.__file__]))
        undo.enter_context(mock.patch.object(unittest.TestProgram, "__init__", runner))
        undo.enter_context(mock.patch.object(unittest.TextTestRunner, "run", runner))
        with contextlib.suppress(ImportError):
            undo.enter_context(mock.patch("pytest.main", runner))
        yield


def _makes_and_runs_tests(block: types.CodeType, scope: dict[str, Any]) -> bool:
    codes = _code_reached_from(block, scope)
    names = {name for code in codes for name in code.co_names}
    if names <= {"devtest", "run_tests"}:  # Nearly every block is only that.
        return False
    calls_main = "main" in names and (names & _FRAMEWORKS or scope.get("main") is unittest.main)
    if not (calls_main or names & {"run_tests", "TextTestRunner"}):
        return False
    if names & _DEFINES_DYNAMICALLY or any(name.startswith("instantiate_") for name in names):
        return True
    return any(_may_define_test(step) for code in codes for step in dis.get_instructions(code))


def _may_define_test(step: dis.Instruction) -> bool:
    if step.opname in _STORES:
        name = step.argval
        return bool(name.startswith(("test", "Test")) or name.endswith(("Test", "Tests")))
    if step.opname == "IMPORT_NAME":  # What a module of the project does is not known yet.
        return step.argval.partition(".")[0] not in _LIBRARIES
    return step.opname == "LOAD_BUILD_CLASS"


def _code_reached_from(block: types.CodeType, scope: dict[str, Any]) -> list[types.CodeType]:
    """Return the block's code, and that of the project's functions which it names, at any depth."""
    reached = [(code, scope) for code in all_code_in(block)]
    seen: set[types.FunctionType] = set()
    for code, namespace in reached:
        for function in _functions_named(code.co_names, namespace):
            if function not in seen:
                seen.add(function)
                reached += [(each, function.__globals__) for each in all_code_in(function.__code__)]
    return [code for code, _ in reached]


def _functions_named(names: tuple[str, ...], scope: dict[str, Any]) -> Iterator[types.FunctionType]:
    """Yield the project's functions among ``names``, also as attributes of one of the others."""
    values = [scope[name] for name in names if name in scope and name != "run_tests"]
    holders = [value for value in values if issubclass(type(value), type | types.ModuleType)]
    for holder in holders:
        members = [*names, "__init__"] if isinstance(holder, type) else names
        values += [inspect.getattr_static(holder, name, None) for name in members]
    for value in values:
        if type(value) in (staticmethod, classmethod, types.MethodType):
            value = value.__func__
        if type(value) is types.FunctionType:
            for function in {value, inspect.unwrap(value)}:
                home = getattr(function, "__globals__", {}).get("__name__", "builtins")
                if home.partition(".")[0] not in _LIBRARIES:
                    yield function
