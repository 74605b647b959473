"""What the names in one file stand for, as far as its text tells."""

import ast
import builtins
import functools
import symtable
import warnings
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import TypeVar

from devtest.errors import UsageError
from devtest.migration.source import NEWLINE, Source

N = TypeVar("N", bound=ast.AST)
Import = ast.Import | ast.ImportFrom
FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)


class Module:
    """Scopes are ignored: a name stands for all that it is bound to anywhere in the file."""

    def __init__(self, path: Path, source: Source) -> None:
        self.path, self.source = path, source
        self.parents: dict[ast.AST, ast.AST] = {}
        self._nodes: dict[type, list[ast.AST]] = defaultdict(list)
        for node in ast.walk(source.tree):
            self._nodes[type(node)].append(node)
            self.parents.update(dict.fromkeys(ast.iter_child_nodes(node), node))
        self.imports: list[Import] = [*self.all(ast.Import), *self.all(ast.ImportFrom)]
        self.imports.sort(key=lambda statement: (statement.lineno, statement.col_offset))
        self.origins: dict[str, set[str]] = defaultdict(set)
        """The dotted names that imports bind to each name. A relative one starts with dots."""
        self.stars: list[str] = []
        for statement in self.imports:
            for alias in statement.names:
                self._bind(statement, alias)

    def _bind(self, statement: Import, alias: ast.alias) -> None:
        dotted = imported(statement, alias)
        if alias.name == "*":
            self.stars.append(dotted.removesuffix("*"))
        elif isinstance(statement, ast.Import) and not alias.asname:
            self.origins[bound(alias)].add(bound(alias))
        else:
            self.origins[bound(alias)].add(dotted)

    def all(self, kind: type[N]) -> list[N]:
        return self._nodes[kind]  # type: ignore[return-value]

    def around(self, node: ast.AST) -> Iterator[ast.AST]:
        """Yield the nodes that hold ``node``, innermost first."""
        while node in self.parents:
            node = self.parents[node]
            yield node

    def scope_of(self, node: ast.AST) -> ast.AST:
        scopes = (ast.Module, ast.ClassDef, *FUNCTIONS)
        return next(outer for outer in self.around(node) if isinstance(outer, scopes))

    def origins_of(self, name: str) -> set[str]:
        if self.stars and name in self.free_names:
            return {star + name for star in self.stars}
        return self.origins.get(name, set())

    def chain_from(self, root: ast.Name) -> tuple[list[ast.expr], str]:
        """For ``a`` in ``a.b.c``, return the nodes of ``a``, ``a.b`` and ``a.b.c``, and ".b.c"."""
        links: list[ast.expr] = [root]
        tail = ""
        while isinstance(outer := self.parents[links[-1]], ast.Attribute):
            links.append(outer)
            tail += f".{outer.attr}"
        return links, tail

    @functools.cached_property
    def assigned(self) -> dict[str, list[ast.expr | ast.ClassDef]]:
        """The classes and values that each name is given."""
        found: dict[str, list[ast.expr | ast.ClassDef]] = defaultdict(list)
        for cls in self.all(ast.ClassDef):
            found[cls.name].append(cls)
        for assignment in self.all(ast.Assign):
            for target in assignment.targets:
                if isinstance(target, ast.Name):
                    found[target.id].append(assignment.value)
        return dict(found)

    @functools.cached_property
    def global_names(self) -> frozenset[str]:
        """The names that the file binds at its top level."""
        return frozenset(
            symbol.get_name()
            for symbol in self._global_symbols
            if symbol.is_assigned() or symbol.is_imported()
        )

    @functools.cached_property
    def free_names(self) -> frozenset[str]:
        """The names that only a star import can supply."""
        used = {symbol.get_name() for symbol in self._global_symbols if symbol.is_referenced()}
        unbound = used - self.global_names - set(dir(builtins))
        return frozenset(name for name in unbound if not name.startswith("_"))

    @functools.cached_property
    def _global_symbols(self) -> list[symtable.Symbol]:
        try:
            with warnings.catch_warnings(action="ignore"):
                top = symtable.symtable(NEWLINE.sub("\n", self.source.text), "", "exec")
        except SyntaxError as error:
            raise UsageError(f"line {error.lineno}: {error.msg}. Correct it.") from None
        tables = [top]
        for table in tables:
            tables += table.get_children()
        return [s for table in tables for s in table.get_symbols() if table is top or s.is_global()]


def imported(statement: Import, alias: ast.alias) -> str:
    """Return the full dotted name of one entry of an import statement."""
    if isinstance(statement, ast.Import):
        return alias.name
    return "." * statement.level + ".".join(filter(None, (statement.module, alias.name)))


def bound(alias: ast.alias) -> str:
    """Return the name that one entry of an import statement binds."""
    return alias.asname or alias.name.partition(".")[0]
