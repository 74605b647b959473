"""Finding the tests of a module that pytest would collect and unittest would not."""

import inspect
import types
from collections.abc import Iterator
from typing import Any

import torch

from devtest._base.introspection import place_of
from devtest.core.accounting.lost import LostTest, is_case
from devtest.core.accounting.source import SourceFile, is_main_block, names_read_in

FRAMEWORKS = ("devtest.", "unittest.", "torch.")
_WORDS_OF_MIXINS = ("Mixin", "Base", "Common", "Template")


def has_pytest_tests(module: types.ModuleType, source: SourceFile) -> bool:
    """Say whether a module has such a test. A function that the file calls itself is a helper."""
    candidates = _candidates(module)
    if any(isinstance(each, type) or _is_surely_a_test(each) for each in candidates.values()):
        return True
    if not candidates:
        return False
    used = names_read_in(node for node in source.tree.body if not is_main_block(node))
    return not used.issuperset(candidates)


def not_run_without_pytest(
    module: types.ModuleType, source: SourceFile, *, is_error: bool
) -> Iterator[LostTest]:
    complaint = (
        "was not run, because it is outside any TestCase and so needs pytest.\n"
        "Run the file with `devtest run` or pytest, or make it a test of a TestCase."
    )
    for name, value in _own_unused(module, source).items():
        if isinstance(value, type):
            is_for_other_files = any(word in name for word in _WORDS_OF_MIXINS)
            yield LostTest(name, "", complaint, is_error=is_error and not is_for_other_files)
        else:
            code = getattr(inspect.unwrap(value), "__code__", value.__code__)
            yield LostTest(
                "", name, complaint, place_of(source.path, code.co_firstlineno), is_error
            )


def not_run_by_pytest(module: types.ModuleType, source: SourceFile) -> Iterator[LostTest]:
    """pytest passes over a class that has a constructor, with only a warning."""
    classes = (each for each in _candidates(module).values() if isinstance(each, type))
    if with_init := [cls for cls in classes if cls.__init__ is not object.__init__]:  # type: ignore[misc]
        complaint = "has an __init__, so pytest does not run its tests.\nUse setup_method instead."
        for name, value in _own_unused(module, source).items():
            if value in with_init:
                yield LostTest(name, "", complaint)


def _own_unused(module: types.ModuleType, source: SourceFile) -> dict[str, Any]:
    own = {k: v for k, v in _candidates(module).items() if v.__module__ == module.__name__}
    used = names_read_in([source.tree]) if own else ()
    # A model may be named TestNet, and have Lightning's test_step.
    models = {k for k, v in own.items() if isinstance(v, type) and issubclass(v, torch.nn.Module)}
    return {name: value for name, value in own.items() if name not in used and name not in models}


def _candidates(module: types.ModuleType) -> dict[str, Any]:
    return {
        name: value
        for name, value in vars(module).items()
        if _is_test_function(name, value) or _is_test_class(name, value)
        if getattr(value, "__test__", True) and not str(value.__module__).startswith(FRAMEWORKS)
    }


def _is_test_function(name: str, value: object) -> bool:
    is_function = name.startswith("test") and type(value) is types.FunctionType
    return is_function and not (hasattr(value, "_pytestfixturefunction") or _is_a_doctest(value))


def _is_a_doctest(function: Any) -> bool:
    """Say whether a function is only there for the examples in its docstring."""
    return ">>>" in (function.__doc__ or "") and not function.__code__.co_names


def _is_test_class(name: str, value: Any) -> bool:
    if not (name.startswith("Test") and issubclass(type(value), type)) or _is_case_or_mixin(value):
        return False
    return any(member.startswith("test") for member in dir(value))


def _is_surely_a_test(function: types.FunctionType) -> bool:
    return hasattr(function, "pytestmark") or not function.__code__.co_argcount


def _is_case_or_mixin(cls: type) -> bool:
    """Say whether a class is a TestCase, or a mixin of one."""
    return is_case(cls) or any(map(_is_case_or_mixin, type.__subclasses__(cls)))
