"""Checking, after a module is imported, that every test that its file defines will run.

A test is lost if, for example, a later one has the same name. Each lost test gets a placeholder in
the module: an ordinary unittest test that raises a ``UsageError``. So every runner reports,
filters, shards and reruns it like any other test.
"""

import sys
import types
import unittest
import weakref
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal

from devtest.core import invoke, marks
from devtest.core.accounting import lost_tests
from devtest.core.accounting.lost_tests import Instantiation, LostTest, is_test_case_class
from devtest.core.accounting.source import SourceFile
from devtest.core.equality import overrides_of
from devtest.core.marks import Function, MarkContext, Misuse, ResolvesMarks
from devtest.errors import UsageError

__unittest = __tracebackhide__ = True

RunnerName = Literal["devtest", "pytest", "unittest"]

_instantiations: list[tuple[Mapping[str, Any], Instantiation]] = []
_accounted: weakref.WeakSet[types.ModuleType] = weakref.WeakSet()


def note_generated(scope: Mapping[str, Any], template: type, generated: Sequence[type]) -> None:
    """Record the classes that are about to be put into ``scope`` in place of ``template``."""
    replaced = [scope.get(cls.__name__) for cls in generated]
    _instantiations.append((scope, Instantiation(template, generated, replaced)))


def instantiations_in(module: types.ModuleType) -> list[Instantiation]:
    return [each for scope, each in _instantiations if scope is vars(module)]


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
    lost = list(lost_tests.find_lost_tests(module, source, instantiations_in(module), running_line))
    if source and runner == "pytest":
        lost += lost_tests.not_run_by_pytest(module, source)
    elif source:
        # `python -m unittest module` asks only for the unittest tests, so the rest are skips.
        is_error = runner == "devtest" or module.__name__ == "__main__"
        lost += lost_tests.not_run_without_pytest(module, source, is_error=is_error)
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
        test = marks.with_hidden_marks(test, name, cls)
        if not (on_class or hasattr(test, marks.MARKS)):
            continue
        found = [*marks.marks_of(test), *([] if hasattr(test, marks.VARIANT) else on_class)]
        if all(mark.works_on_any_function and mark not in on_class for mark in found):
            continue
        context = MarkContext(cls.__name__, name, marks.device_type_of(cls, {}), {})
        resolved = invoke.resolve_or_report(test, found, context)
        if overrides_of(resolved) and not hasattr(cls, "precision"):
            resolved = invoke.resolve_or_report(test, [_UNREAD_TOLERANCE], context)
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
