"""Inspecting code without running it: a function's parameters, and what a Python file defines."""

import ast
import collections
import functools
import gc
import inspect
import os
import site
import sys
import traceback
import types
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator
from importlib.machinery import SourceFileLoader
from importlib.util import decode_source
from pathlib import Path
from typing import Any, NamedTuple

from devtest._base import PACKAGE_FOLDER
from devtest._compat.cpython import SIGNATURE_OVERRIDES

FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef

_MAX_OBJECTS_SEARCHED = 200

own_members = vars(type)["__dict__"].__get__
"""Like ``vars(cls)``, which on a generated class would build every lazily created method."""


def signature(function: Callable[..., Any], *, follow_wrapped: bool = True) -> inspect.Signature:
    """Return ``inspect.signature(function)`` without evaluating the annotations.

    Since Python 3.14, an annotation may use a name that is imported only for type checkers.
    """
    options: dict[str, Any] = {}
    if sys.version_info >= (3, 14):
        from annotationlib import Format

        options["annotation_format"] = Format.STRING
    return inspect.signature(function, follow_wrapped=follow_wrapped, **options)


def parameter_names(function: Callable[..., Any]) -> Collection[str]:
    """Return the names of a function's parameters.

    Every generated test needs them, and ``inspect.signature`` is slow. So they are read from the
    code object wherever that gives the same answer.
    """
    inner: Any = function
    while type(inner) is types.FunctionType and SIGNATURE_OVERRIDES.isdisjoint(inner.__dict__):
        if "__wrapped__" not in inner.__dict__:
            code = inner.__code__
            return code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
        inner = inner.__dict__["__wrapped__"]
    try:
        return signature(function).parameters.keys()
    except ValueError:  # A builtin.
        return ()


def wrapped_callables(wrapper: object) -> Iterator[types.FunctionType | type]:
    """Yield the functions and classes that ``wrapper`` refers to, itself and the nearest first.

    Unlike ``inspect.unwrap``, this finds what is under a wrapper without ``functools.wraps``.
    """
    seen: set[int] = set()
    pending = collections.deque([wrapper])
    while pending and len(seen) < _MAX_OBJECTS_SEARCHED:
        item = pending.popleft()
        if id(item) in seen:
            continue
        seen.add(id(item))
        if type(item) is types.FunctionType:
            yield item
            pending.extend([*(item.__closure__ or ()), *(item.__defaults__ or ())])
            pending.extend(vars(item).values())
        elif issubclass(type(item), type):
            yield item  # type: ignore[misc]
        elif not issubclass(type(item), types.ModuleType):
            # Take a few, so that a long list of test data cannot use up the search's limit.
            pending.extend(gc.get_referents(item)[:12])


def code_in_traceback(error: BaseException) -> tuple[types.CodeType, ...]:
    """Return the code of each function that an exception has passed through, outermost first."""
    return tuple(frame.f_code for frame, _ in traceback.walk_tb(error.__traceback__))


def short_location(path: str, line: int) -> str:
    """Return the ``test_foo.py:41`` that ends a message about a test."""
    return f"{os.path.basename(path)}:{line}"


def is_project_file(path: str) -> bool:
    """Return whether a file is the user's, and not part of Python, devtest or another package."""
    name = os.path.basename(path)
    is_test_file = name.startswith("test_") or name.endswith("_test.py")
    return is_test_file or not is_library_file(path)


def is_library_file(path: str) -> bool:
    """Return whether a file is part of Python, of devtest or of another installed package."""
    return path.startswith(_library_folders())


@functools.cache
def _library_folders() -> tuple[str, ...]:
    folders = [os.path.dirname(os.__file__), PACKAGE_FOLDER]
    folders += [*site.getsitepackages(), site.getusersitepackages()]
    # One environment can be layered on another by a .pth file, as under `uv run --with`.
    folders += [x for x in sys.path if os.path.basename(x) in ("site-packages", "dist-packages")]
    return (*(os.path.join(folder, "") for folder in folders), "<frozen ")


# Source files


class _ReadOnlyLoader(SourceFileLoader):
    def set_data(self, *args: object, **kwargs: object) -> None:
        """Write no bytecode beside the user's file."""


class SourceFile:
    """A Python file, whose code, text and syntax tree are each loaded on first use.

    Parsing a long file takes as long as running hundreds of small tests. So search its code
    objects first, which already exist, and use ``tree`` only if they show something unusual.

    Args:
        path: The file's path.
        code: The module's code object, if the caller has it already.
        caches_bytecode: Whether to save what has to be compiled, as an import does.
    """

    def __init__(
        self, path: str, code: types.CodeType | None = None, *, caches_bytecode: bool = False
    ) -> None:
        self.path = path
        self._loader = SourceFileLoader if caches_bytecode else _ReadOnlyLoader
        if code:
            self.code = code

    @classmethod
    def of(cls, module: object, **options: Any) -> "SourceFile | None":
        """Return a module's file, or None if it has none, as in a notebook."""
        path = getattr(module, "__file__", None)
        is_source = isinstance(path, str) and path.endswith(".py") and Path(path).is_file()
        return cls(str(path), **options) if is_source else None

    @functools.cached_property
    def code(self) -> types.CodeType:
        code = self._loader("source", self.path).get_code("source")
        assert code is not None
        return code

    @functools.cached_property
    def text(self) -> str:
        return decode_source(Path(self.path).read_bytes())

    @functools.cached_property
    def tree(self) -> ast.Module:
        return _parse(self.text, self.path)

    @functools.cached_property
    def class_bodies(self) -> dict[str, list[types.CodeType]]:
        """The code of each class statement, by qualified name."""
        bodies: dict[str, list[types.CodeType]] = {}
        for code in all_code_in(self.code):
            if not code.co_flags & inspect.CO_OPTIMIZED:
                bodies.setdefault(code.co_qualname, []).append(code)
        return bodies

    @functools.cached_property
    def definitions(self) -> dict[tuple[str, int], Definition]:
        return definitions_in(self.tree)

    def uses_name(self, name: str) -> bool:
        """Return whether the file's code imports or looks up ``name``, also as an attribute."""
        return name in self.text and any(name in c.co_names for c in all_code_in(self.code))

    def main_blocks(self) -> list[ast.If]:
        """Return each top-level ``if __name__ == "__main__":``."""
        if "__main__" not in self.code.co_consts:
            return []
        # The block nearly always ends the file, so try parsing only from its first line.
        line = self.text.count("\n", 0, max(0, self.text.find("__main__")))
        try:
            tree = _parse("\n" * line + self.text.split("\n", line)[-1], self.path)
        except SyntaxError:
            tree = self.tree
        return [node for node in tree.body if isinstance(node, ast.If) and is_main_block(node)]


def _parse(text: str, path: str) -> ast.Module:
    with warnings.catch_warnings(action="ignore"):  # Importing the file has already shown them.
        return ast.parse(text, path)


def code_in(code: types.CodeType) -> list[types.CodeType]:
    """Return the functions and class bodies that are defined directly in ``code``."""
    return [each for each in code.co_consts if type(each) is types.CodeType]


def all_code_in(code: types.CodeType) -> list[types.CodeType]:
    """Return ``code`` and all that is defined in it, at any depth."""
    found = [code]
    for each in found:
        found += code_in(each)
    return found


def identity_of(node: Definition) -> tuple[str, int]:
    """Return the ``co_name`` and ``co_firstlineno`` of the code that a statement defines."""
    return node.name, min([node.lineno, *(each.lineno for each in node.decorator_list)])


def definitions_in(tree: ast.Module) -> dict[tuple[str, int], Definition]:
    """Return each function and class statement, at any depth, by its ``identity_of``."""
    return {identity_of(n): n for n in statements_in(tree.body) if isinstance(n, Definition)}


def is_main_block(node: ast.stmt) -> bool:
    """Recognise ``if __name__ == "__main__":``, also with further conditions."""
    if not isinstance(node, ast.If):
        return False
    tests = node.test.values[:1] if isinstance(node.test, ast.BoolOp) else [node.test]
    return ast.unparse(tests[0]) in ("__name__ == '__main__'", "'__main__' == __name__")


def names_read_in(nodes: Iterable[ast.AST]) -> set[str]:
    everything = (each for node in nodes for each in ast.walk(node))
    return {n.id for n in everything if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Load)}


def statements_in(body: list[ast.stmt]) -> Iterator[ast.stmt]:
    """Yield the statements of a body at any depth, without visiting the expressions."""
    for node in body:
        yield node
        for block in _blocks_of(node):
            yield from statements_in(block)


def _blocks_of(node: ast.stmt) -> Iterator[list[ast.stmt]]:
    for field in ("body", "orelse", "finalbody"):
        yield getattr(node, field, [])
    for clause in (*getattr(node, "handlers", ()), *getattr(node, "cases", ())):
        yield clause.body


class Statement(NamedTuple):
    """A statement of a module or a class, other than an ``if``, a ``try``, a loop or a ``with``."""

    node: ast.stmt
    branches: tuple[int, ...]
    """The conditional blocks that it is in, outermost first."""

    def runs_whenever(self, other: "Statement") -> bool:
        """Return whether this statement is executed in every case in which ``other`` is."""
        return other.branches[: len(self.branches)] == self.branches

    def bound_names(self) -> list[str]:
        """Return the names that it defines, imports, assigns or deletes."""
        match node := self.node:
            case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef():
                return [node.name]
            case ast.Import() | ast.ImportFrom():
                return [alias.asname or alias.name for alias in node.names]
            case ast.Assign() | ast.Delete():
                targets = (each for target in node.targets for each in ast.walk(target))
                names = (each for each in targets if isinstance(each, ast.Name))
                return [name.id for name in names if not isinstance(name.ctx, ast.Load)]
            case ast.AnnAssign(target=ast.Name(id=name), value=ast.expr()):
                return [name]
        return []


def statements_of_scope(body: list[ast.stmt], branches: tuple[int, ...] = ()) -> list[Statement]:
    """Return the statements of a module or a class, in order."""
    found = []
    for node in body:
        if isinstance(node, ast.With):
            found += statements_of_scope(node.body, branches)
        elif isinstance(node, Definition) or not any(_blocks_of(node)):
            found.append(Statement(node, branches))
        else:
            for block in _blocks_of(node):
                found += statements_of_scope(block, (*branches, id(block)))
    return found
