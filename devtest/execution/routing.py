"""Telling who must run a file so that none of its tests is passed over: we, or pytest."""

import importlib.util
import inspect
import re
import types
import unittest
from pathlib import Path
from typing import Any

_FRAMEWORKS = ("devtest.", "unittest.", "torch.")
_IMPORTS_PYTEST = re.compile(rb"^[ \t]*(?:from pytest\b|import [\w., ]*\bpytest\b)", re.MULTILINE)
_ACTS_ON_EVERY_TEST = re.compile(
    rb"autouse|collect_ignore|def pytest_(?:collection|ignore|runtest)"
)
_DEFINES_TEST = re.compile(rb"^[ \t]*(?:async )?def test", re.MULTILINE)
_MAIN_BLOCK = re.compile(rb"^if __name__ == .__main__.:.*\n((?:[ \t#].*\n?|\r?\n)*)", re.MULTILINE)
_MAKES_TESTS = re.compile(rb"^[ \t]+(?:class \w+\(|[\w.]*instantiate_\w+\()", re.MULTILINE)


class FileText:
    def __init__(self, file: str) -> None:
        self._path = Path(file).absolute()
        self._text = self._path.read_bytes()

    @property
    def defines_tests(self) -> bool:
        return bool(_DEFINES_TEST.search(self._text))

    @property
    def is_registered(self) -> bool:
        return bool(re.search(rb"register_[a-z]+_ci\(", self._text))

    @property
    def depends_on_devices(self) -> bool:
        """Whether it may rightly have no test on this machine."""
        return b"instantiate_device_type_tests(" in self._text

    @property
    def has_tests_only_as_script(self) -> bool:
        blocks = _MAIN_BLOCK.findall(self._text) if b"__main__" in self._text else ()
        return any(_MAKES_TESTS.search(block) and b"run_tests(" in block for block in blocks)

    def prefers_pytest(self, module: types.ModuleType | None = None) -> bool:
        """Say whether pytest would run even its unittest tests differently.

        pytest ignores ``load_tests``, so a file that mentions that is judged once it is imported.
        """
        if has_own_loader(module) if module else b"load_tests" in self._text:
            return False
        conftests = (folder / "conftest.py" for folder in self._path.parents)
        texts = (conftest.read_bytes() for conftest in conftests if conftest.is_file())
        imports_it = b"pytest" in self._text and _IMPORTS_PYTEST.search(self._text)
        return bool(imports_it or any(map(_ACTS_ON_EVERY_TEST.search, texts))) and has_pytest()

    def needs_pytest(self, module: types.ModuleType) -> bool:
        """Say whether pytest would collect something that unittest would not."""
        members = {
            name: value
            for name, value in vars(module).items()
            if inspect.isfunction(value) or isinstance(value, type)
            if not str(value.__module__).startswith(_FRAMEWORKS)
            and getattr(value, "__test__", True)
        }
        if any(self._is_bare_test(name, value) for name, value in members.items()):
            return True
        # With no case at all, pytest's configuration may have other rules for names.
        has_cases = any(_is_case(value) for value in members.values())
        return not has_cases and self.defines_tests and not self.depends_on_devices and has_pytest()

    def _is_bare_test(self, name: str, value: Any) -> bool:
        if inspect.isfunction(value):
            if not name.startswith("test"):
                return False
            mentions = re.findall(rb"\b%b\b" % re.escape(name.encode()), self._text)
            return not (value.__code__.co_argcount and len(mentions) > 1)  # Else it is a helper.
        if not name.startswith("Test") or _serves_a_case(value):
            return False
        return any(member.startswith("test") for member in dir(value))


def has_pytest() -> bool:
    return importlib.util.find_spec("pytest") is not None


def has_own_loader(module: types.ModuleType) -> bool:
    """Say whether a module has a ``load_tests`` other than a framework's, which adds nothing."""
    loader = getattr(module, "load_tests", None)
    return loader is not None and not str(getattr(loader, "__module__", "")).startswith(_FRAMEWORKS)


def _is_case(value: object) -> bool:
    return isinstance(value, type) and issubclass(value, unittest.TestCase)


def _serves_a_case(cls: type) -> bool:
    """Say whether a class is a case, or a mixin of one."""
    return _is_case(cls) or any(map(_serves_a_case, type.__subclasses__(cls)))
