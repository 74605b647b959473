"""A parsed Python file: its exact text, for editing, and what the names in it refer to."""

import ast
import builtins
import functools
import io
import itertools
import re
import symtable
import tokenize
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple, TypeVar

from devtest.errors import UsageError

NEWLINE = re.compile(r"\r\n|\r|\n")
LocatedNode = ast.stmt | ast.expr | ast.alias
N = TypeVar("N", bound=ast.AST)
Import = ast.Import | ast.ImportFrom
FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
_BUILTINS = frozenset(dir(builtins))


class TextEdit(NamedTuple):
    start: int
    end: int
    text: str


class SourceText:
    """A file as bytes, text and syntax tree, so that an edit leaves every other byte as it was.

    The constructor raises ``UsageError`` for bytes that this Python could not import.
    """

    def __init__(self, data: bytes) -> None:
        self.data = data
        try:
            self._encoding, _ = tokenize.detect_encoding(iter(data.splitlines(True)).__next__)
            self.text = data.decode(self._encoding)
            with warnings.catch_warnings(action="ignore"):  # Those about the file, as for "\d".
                self.tree = ast.parse(NEWLINE.sub("\n", self.text))
        except SyntaxError as error:
            place = f"line {error.lineno}: " if error.lineno else ""
            raise UsageError(
                f"{place}{error.msg}. Correct it, or migrate with the Python that it needs."
            ) from None
        except (ValueError, LookupError, RecursionError, MemoryError) as error:
            raise UsageError(f"Python cannot read it: {error}.") from None
        # Unlike str.splitlines, Python ends no line at a form feed.
        self._lines = io.StringIO(self.text, newline="").readlines()
        self._starts = [0, *itertools.accumulate(map(len, self._lines))]

    def span(self, node: LocatedNode) -> tuple[int, int]:
        """Return where a node starts and ends in ``text``."""
        return (
            self._offset(node.lineno, node.col_offset),
            self._offset(node.end_lineno or 0, node.end_col_offset or 0),
        )

    def text_of(self, node: LocatedNode) -> str:
        return self.text[slice(*self.span(node))]

    def line_context(self, node: LocatedNode) -> tuple[str, str]:
        """Return the text before a node and after it, on lines that backslashes may join."""
        start, end = self.span(node)
        first, last = node.lineno - 1, node.end_lineno or 0
        if first and self._lines[first - 1].rstrip("\r\n").endswith("\\"):
            first -= 1
        after = self.text[end : self._starts[last]]
        return self.text[self._starts[first] : start], after.rstrip("\r\n")

    def newline_at(self, node: LocatedNode) -> str:
        """Return the line ending in use where a node starts."""
        found = NEWLINE.search(self._lines[node.lineno - 1]) or NEWLINE.search(self.text)
        return found[0] if found else "\n"

    def edited(self, edits: Iterable[TextEdit]) -> bytes:
        """Return the file's bytes after edits that do not overlap."""
        pieces, done = [], 0
        for start, end, text in sorted(edits):
            pieces += [self.text[done:start], text]
            done = end
        if not pieces:
            return self.data
        if self.text.encode(self._encoding) != self.data:
            raise UsageError(f"writing it as {self._encoding} would change it. Save it as UTF-8.")
        return "".join([*pieces, self.text[done:]]).encode(self._encoding)

    def _offset(self, line: int, utf8_column: int) -> int:
        before = self._lines[line - 1].encode()[:utf8_column]
        return self._starts[line - 1] + len(before.decode(errors="ignore"))


class ParsedModule:
    """An index of a file's nodes, imports and assignments.

    Scopes are ignored: a name may refer to anything that it is bound to anywhere in the file.
    """

    def __init__(self, path: Path, source: SourceText) -> None:
        self.path, self.source = path, source
        self.parents: dict[ast.AST, ast.AST] = {}
        self._nodes: dict[type, list[ast.AST]] = defaultdict(list)
        for node in ast.walk(source.tree):
            self._nodes[type(node)].append(node)
            self.parents.update(dict.fromkeys(ast.iter_child_nodes(node), node))
        self.imports: list[Import] = [*self.nodes_of(ast.Import), *self.nodes_of(ast.ImportFrom)]
        self.imports.sort(key=lambda statement: (statement.lineno, statement.col_offset))
        self.origins: dict[str, set[str]] = defaultdict(set)
        """The dotted names that imports bind to each name. A relative one starts with dots."""
        self.star_imports: list[str] = []
        for statement in self.imports:
            for alias in statement.names:
                self._bind(statement, alias)
        # Unbound names matter only if a star import may supply them.
        symbols = _global_symbols(source) if self.star_imports else []
        self.global_names = {s.get_name() for s in symbols if s.is_assigned() or s.is_imported()}
        used = {symbol.get_name() for symbol in symbols if symbol.is_referenced()}
        self.free_names = {n for n in used - self.global_names - _BUILTINS if not n.startswith("_")}
        """The names that only a star import can supply."""

    def _bind(self, statement: Import, alias: ast.alias) -> None:
        dotted = qualified_name(statement, alias)
        if alias.name == "*":
            self.star_imports.append(dotted.removesuffix("*"))
        elif isinstance(statement, ast.Import) and not alias.asname:
            self.origins[bound_name(alias)].add(bound_name(alias))
        else:
            self.origins[bound_name(alias)].add(dotted)

    def nodes_of(self, kind: type[N]) -> list[N]:
        return self._nodes[kind]  # type: ignore[return-value]

    def ancestors(self, node: ast.AST) -> Iterator[ast.AST]:
        """Yield the nodes that contain ``node``, innermost first."""
        while node in self.parents:
            node = self.parents[node]
            yield node

    def scope_of(self, node: ast.AST) -> ast.AST:
        scopes = (ast.Module, ast.ClassDef, *FUNCTIONS)
        return next(outer for outer in self.ancestors(node) if isinstance(outer, scopes))

    def origins_of(self, name: str) -> set[str]:
        """Return the dotted names that imports may have bound to ``name``."""
        if name in self.free_names:
            return {star + name for star in self.star_imports}
        return self.origins.get(name, set())

    def definitions(self) -> Iterator[tuple[int, str]]:
        """Yield the line and the name of each assignment, function and class."""
        names = self.nodes_of(ast.Name)
        yield from ((n.lineno, n.id) for n in names if not isinstance(n.ctx, ast.Load))
        yield from ((n.lineno, n.name) for n in self.nodes_of(ast.ClassDef))
        yield from ((n.lineno, n.name) for n in self.nodes_of(ast.FunctionDef))
        yield from ((n.lineno, n.name) for n in self.nodes_of(ast.AsyncFunctionDef))

    def imported_references(self) -> set[str]:
        """Return each imported name, and each dotted name in the file that starts with one."""
        roots = (root for root in self.nodes_of(ast.Name) if self.origins_of(root.id))
        return {*self.origins, *(root.id + self.attribute_chain(root)[1] for root in roots)}

    def attribute_chain(self, root: ast.Name) -> tuple[list[ast.expr], str]:
        """For ``a`` in ``a.b.c``, return the nodes of ``a``, ``a.b`` and ``a.b.c``, and ".b.c"."""
        links: list[ast.expr] = [root]
        tail = ""
        while isinstance(outer := self.parents[links[-1]], ast.Attribute):
            links.append(outer)
            tail += f".{outer.attr}"
        return links, tail

    @functools.cached_property
    def assignments(self) -> dict[str, list[ast.expr | ast.ClassDef]]:
        """The classes and values that are assigned to each name."""
        found: dict[str, list[ast.expr | ast.ClassDef]] = defaultdict(list)
        for cls in self.nodes_of(ast.ClassDef):
            found[cls.name].append(cls)
        for assignment in self.nodes_of(ast.Assign):
            for target in assignment.targets:
                if isinstance(target, ast.Name):
                    found[target.id].append(assignment.value)
        return dict(found)


def _global_symbols(source: SourceText) -> list[symtable.Symbol]:
    try:
        with warnings.catch_warnings(action="ignore"):
            top = symtable.symtable(NEWLINE.sub("\n", source.text), "", "exec")
    except SyntaxError as error:
        raise UsageError(f"line {error.lineno}: {error.msg}. Correct it.") from None
    tables = [top]
    for table in tables:
        tables += table.get_children()
    return [s for table in tables for s in table.get_symbols() if table is top or s.is_global()]


def qualified_name(statement: Import, alias: ast.alias) -> str:
    """Return the full dotted name of one entry of an import statement."""
    if isinstance(statement, ast.Import):
        return alias.name
    return "." * statement.level + ".".join(filter(None, (statement.module, alias.name)))


def bound_name(alias: ast.alias) -> str:
    """Return the name that one entry of an import statement binds."""
    return alias.asname or alias.name.partition(".")[0]
