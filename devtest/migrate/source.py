"""The analysis of one Python file, in three layers.

``SourceText`` is its exact text, for editing. ``ParsedModule`` says what the names in it refer to.
``FrameworkUsage`` finds what it takes from torch's framework, however that is imported.
"""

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
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple, TypeVar

from devtest._base import settings
from devtest._base.introspection import Definition, is_main_block
from devtest.errors import UsageError
from devtest.migrate import names
from devtest.migrate.names import FRAMEWORK, PACKAGES, REPLACED, is_within, short_name

NEWLINE = re.compile(r"\r\n|\r|\n")
LocatedNode = ast.stmt | ast.expr | ast.alias
N = TypeVar("N", bound=ast.AST)
Import = ast.Import | ast.ImportFrom

_BUILTINS = frozenset(dir(builtins))
_MUTATING_METHODS = ("add", "append", "clear", "extend", "insert", "pop", "remove", "update")
_DOTTED = re.compile(r"\w+(?:[\s\\]*\.[\s\\]*\w+)*")
_QUOTED_NAME = re.compile(rf"{re.escape(FRAMEWORK)}(?:\.\w+)*\.(\w+)")
_EMBEDDED_IMPORT = re.compile(rf"\b(?:from|import)\s+{re.escape(FRAMEWORK)}\b")


class SourceText:
    """A file as bytes, text and syntax tree, so that an edit leaves every other byte as it was.

    The constructor raises ``UsageError`` for bytes that this Python could not import.
    """

    def __init__(self, data: bytes) -> None:
        self.data = data
        try:
            self._encoding, _ = tokenize.detect_encoding(iter(data.splitlines(True)).__next__)
            self.text = data.decode(self._encoding)
            with warnings.catch_warnings(action="ignore"):  # Such as for an invalid escape.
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
        start = self._offset(node.lineno, node.col_offset)
        return start, self._offset(node.end_lineno or 0, node.end_col_offset or 0)

    def text_of(self, node: LocatedNode) -> str:
        return self.text[slice(*self.span(node))]

    def line_context(self, node: LocatedNode) -> tuple[str, str]:
        """Return the text before a node on its first line, and the text after it on its last.

        If the previous line ends in a backslash, the text before the node includes that line.
        """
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

    def edited(self, edits: Mapping[tuple[int, int], str]) -> bytes:
        """Return the file's bytes with each span replaced by its text. No spans may overlap."""
        if not edits:
            return self.data
        text = self.text
        if text.encode(self._encoding) != self.data:
            raise UsageError(f"writing it as {self._encoding} would change it. Save it as UTF-8.")
        for (start, end), replacement in sorted(edits.items(), reverse=True):
            text = text[:start] + replacement + text[end:]
        return text.encode(self._encoding)

    def _offset(self, line: int, utf8_column: int) -> int:
        before = self._lines[line - 1].encode()[:utf8_column]
        return self._starts[line - 1] + len(before.decode(errors="ignore"))


class ImportEntry:
    """One of the names in an import statement."""

    def __init__(self, statement: Import, alias: ast.alias) -> None:
        self.statement, self.alias = statement, alias
        self.is_plain = isinstance(statement, ast.Import) and not alias.asname
        """Whether it is like ``import a.b``, which binds ``a``."""
        self.bound = alias.asname or alias.name.partition(".")[0]
        """The name that it binds."""
        self.dotted = alias.name
        """The full dotted name of what it imports. A relative one starts with dots."""
        if isinstance(statement, ast.ImportFrom):
            package = f"{statement.module}." if statement.module else ""
            self.dotted = "." * statement.level + package + alias.name


class ParsedModule:
    """An index of a file's nodes, imports and assignments.

    Scopes are ignored: a name may refer to anything that it is bound to anywhere in the file.
    """

    def __init__(self, path: Path, source: SourceText) -> None:
        self.path, self.source = path, source
        self.parents: dict[ast.AST, ast.AST] = {}
        for node in ast.walk(source.tree):
            self.parents.update(dict.fromkeys(ast.iter_child_nodes(node), node))
        statements = sorted((n for n in self.parents if isinstance(n, Import)), key=source.span)
        self.imports = [ImportEntry(node, alias) for node in statements for alias in node.names]
        self.origins: dict[str, set[str]] = defaultdict(set)
        """The dotted names that imports bind to each name. A relative one starts with dots."""
        self.star_imports: list[str] = []
        for entry in self.imports:
            if entry.alias.name == "*":
                self.star_imports.append(entry.dotted.removesuffix("*"))
            else:
                self.origins[entry.bound].add(entry.bound if entry.is_plain else entry.dotted)
        # Unbound names matter only if a star import may supply them.
        symbols = _global_symbols(source) if self.star_imports else []
        self.global_names = {s.get_name() for s in symbols if s.is_assigned() or s.is_imported()}
        used = {symbol.get_name() for symbol in symbols if symbol.is_referenced()}
        self.free_names = {n for n in used - self.global_names - _BUILTINS if not n.startswith("_")}
        """The names that only a star import can supply."""

    def nodes_of(self, kind: type[N]) -> list[N]:
        return [node for node in self.parents if isinstance(node, kind)]

    def ancestors(self, node: ast.AST) -> Iterator[ast.AST]:
        """Yield the nodes that contain ``node``, innermost first."""
        while node in self.parents:
            node = self.parents[node]
            yield node

    def scope_of(self, node: ast.AST) -> ast.AST:
        return next(n for n in self.ancestors(node) if isinstance(n, ast.Module | Definition))

    def origins_of(self, name: str) -> set[str]:
        """Return the dotted names that imports may have bound to ``name``."""
        if name in self.free_names:
            return {star + name for star in self.star_imports}
        return self.origins.get(name, set())

    def definitions(self) -> Iterator[tuple[int, str]]:
        """Yield the line and the name of each assignment, function and class."""
        for node in self.parents:
            if isinstance(node, Definition):
                yield node.lineno, node.name
            elif isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
                yield node.lineno, node.id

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


def dotted_names(expression: ast.expr) -> Iterator[str]:
    """Yield the dotted names that an expression may refer to. For ``a.b[0]``, yield ``a.b``."""
    match expression:
        case ast.Name(name):
            yield name
        case ast.Attribute(value, name):
            yield from (f"{reference}.{name}" for reference in dotted_names(value))
        case ast.IfExp(_, first, second):
            yield from (*dotted_names(first), *dotted_names(second))
        case ast.Subscript(value):
            yield from dotted_names(value)


def is_patched(outer: ast.AST, target: ast.expr) -> bool:
    """Return whether ``outer`` sets or patches an attribute or an item of its child ``target``."""
    match outer:
        case ast.Attribute(value, ctx=context) | ast.Subscript(value, ctx=context):
            return value is target and not isinstance(context, ast.Load)
        case ast.Call(ast.Name(name) | ast.Attribute(attr=name), [first, *_]):
            return first is target and name in ("setattr", "object", "multiple", "dict")
    return False


class FrameworkName(NamedTuple):
    """A name that a file uses from the framework. For a module, ``name`` is its dotted name."""

    name: str
    dotted: str
    line: int

    @property
    def has_counterpart(self) -> bool:
        if self.dotted in names.MOVABLE_MODULES:
            return True
        if self.dotted in names.HOMONYMS:
            return False
        return self.name in names.COUNTERPARTS and self.dotted.rpartition(".")[0] in REPLACED


class DottedModuleUse(NamedTuple):
    """A use of a replaced module by its full dotted path, starting from ``torch``."""

    module: str
    node: ast.expr
    imports: list[Import]
    """The imports that it relies on. If it is rewritten, one of them must bind ``devtest``."""


class Patch(NamedTuple):
    """A line that changes the framework, and so may affect the other files in its process."""

    line: int
    action: str
    is_certain: bool = True
    """False if the line only gives some other code the means to change it."""


class FrameworkUsage:
    """The names that a file uses from the framework, and anything that prevents its migration."""

    def __init__(self, module: ParsedModule) -> None:
        self.module = module
        self.used_names: list[FrameworkName] = []
        self.dotted_uses: list[DottedModuleUse] = []
        self.names_by_module: dict[str, set[str]] = defaultdict(set)
        """The names that are used as attributes of each module, and so migrate only with it."""
        self.mentions: dict[str, list[ast.expr]] = defaultdict(list)
        """Where each name is used."""
        self.blockers: list[tuple[int, str]] = []
        """Each line that keeps the whole file on torch's framework, and what it does."""
        self.patches: list[Patch] = []
        self.string_import_lines: list[int] = []
        """The lines of strings that import the framework, such as a script for a subprocess."""
        self.parts_of_torch: set[str] = set()
        """The modules of ``LOADED_BY_FRAMEWORK`` that the file uses."""
        self.quoted_names: set[str] = set()
        """The names that a longer string spells out with their module, as expected output does."""
        self.framework_imports = [
            each for each in module.imports if is_within(each.dotted, FRAMEWORK)
        ]
        for entry in self.framework_imports:
            self._record(entry.dotted, entry.alias.lineno)
            if entry.alias.name == "*":
                self._read_star(entry.dotted.removesuffix(".*"), entry.statement.lineno)
            elif entry.is_plain and entry.dotted in REPLACED:
                self._require_devtest_name(entry.alias.lineno)
        for root in module.nodes_of(ast.Name):
            for origin in sorted(module.origins_of(root.id)):
                if origin.startswith("torch"):
                    self._read_use(root, origin)
        for constant in module.nodes_of(ast.Constant):
            if isinstance(constant.value, str) and FRAMEWORK in constant.value:
                self._read_string(constant, constant.value)
        self.used_names.sort(key=lambda used: used.line)

    def _record(self, dotted: str, line: int, via: str | None = None) -> None:
        """Record a use of a name. ``via`` is the module or star import that it is reached by."""
        is_module = dotted in names.MOVABLE_MODULES or dotted.endswith(".*")
        dotted = dotted.removesuffix(".*")
        name = dotted if is_module else dotted.rpartition(".")[2]
        self.used_names.append(FrameworkName(name, dotted, line))
        if via:
            self.names_by_module[via].add(name)
        if name in names.RUNNER_SETTINGS:
            self._block_for(Patch(line, f"uses {name}, which configures torch's framework", False))

    def _block(self, line: int, action: str) -> None:
        self.blockers.append((line, action))

    def _block_for(self, patch: Patch) -> None:
        self._block(patch.line, patch.action)
        self.patches.append(patch)

    def _read_star(self, star: str, line: int) -> None:
        """Record the names that a star import may supply.

        ``from devtest import *`` binds other names too, so check that they would hide nothing.
        """
        module = self.module
        others = [s for s in module.star_imports if s[:-1] not in REPLACED and s != "devtest."]
        is_certain = star in REPLACED and not others
        for name in sorted(module.free_names):
            if is_certain or name in names.COUNTERPARTS:
                self._record(f"{star}.{name}", line, via=star)
        # The star import rebinds these names.
        for earlier in self.framework_imports:
            if earlier.statement.lineno <= line and earlier.bound in names.EXPORTED:
                self.names_by_module[star].add(earlier.dotted.rpartition(".")[2])
        if star not in REPLACED:
            return
        if others:
            other = others[0].rstrip(".") or "."
            self._block(line, f"imports *, and so does a line that names {other}")
        elif shadowed := self._shadowed_by_star(line):
            self._block(line, f"imports *, where devtest's would hide {shadowed[0]}")

    def _shadowed_by_star(self, star_line: int) -> list[str]:
        """Return the file's own names, bound before a star import, that devtest exports too."""
        clashing = self.module.global_names & names.EXPORTED
        bindings = list(self.module.definitions())
        for entry in self.module.imports:
            if entry.alias.asname or not is_within(entry.dotted, "devtest", *REPLACED):
                bindings.append((entry.statement.lineno, entry.bound))
        return sorted(name for line, name in bindings if name in clashing and line <= star_line)

    def _read_use(self, root: ast.Name, origin: str) -> None:
        """Record a use of ``root``, which an import has bound to ``origin``."""
        links, tail = self.module.attribute_chain(root)
        dotted, line = origin + tail, root.lineno
        replaced = names.replaced_module(dotted)
        if is_within(dotted, FRAMEWORK):
            self._read_change(links, dotted)
        elif tail:
            prefixes = itertools.accumulate(dotted.split("."), "{}.{}".format)
            self.parts_of_torch |= names.LOADED_BY_FRAMEWORK.intersection(prefixes)
        if replaced is None:
            if dotted in PACKAGES:
                self._block_for(Patch(line, f"passes {dotted} around", False))
            elif is_within(dotted, FRAMEWORK) and tail:
                # Its import is recorded already, but it may re-export a name such as parametrize.
                is_reexported = tail.rpartition(".")[2] in names.EXPORTED
                if is_reexported or not is_within(origin, FRAMEWORK):
                    self._record(dotted, line)
            return
        path = dotted.removeprefix(replaced).split(".")[1:]
        if len(origin) > len(replaced):
            self.mentions[path[0]].append(root)
            return
        module_node = links[-1 - len(path)]
        if origin != replaced:
            self._read_dotted_use(replaced, module_node)
        name = path[0] if path else self._getattr_name(module_node)
        if name is None:
            action = f"patches {short_name(replaced)}, or passes it around"
            self._block_for(Patch(line, action, False))
            return
        self._record(f"{replaced}.{name}", line, via=replaced)
        self.mentions[name].append(links[-len(path)] if path else module_node)
        if len(path) == 1 and self._is_assigned(links[-1], name):
            self._block(line, f"sets {short_name(replaced)}.{name}")

    def _read_change(self, links: list[ast.expr], dotted: str) -> None:
        """Record a use that changes part of the framework, unless it runs only in a script."""
        module, last = self.module, links[-1]
        owner, _, name = dotted.rpartition(".")
        if len(links) > 1 and self._is_assigned(last, name):
            action = f"sets {short_name(dotted)}"
        elif len(links) > 1 and name in _MUTATING_METHODS:
            action = f"changes {short_name(owner)}"
        elif is_patched(module.parents[last], last):
            action = f"patches {short_name(dotted)}"
        else:
            return
        if not any(isinstance(x, ast.If) and is_main_block(x) for x in module.ancestors(last)):
            self.patches.append(Patch(last.lineno, action))

    def _getattr_name(self, module_node: ast.expr) -> str | None:
        """Return the name that a call of ``getattr`` or ``hasattr`` looks up in the module."""
        match self.module.parents[module_node]:
            case ast.Call(ast.Name("getattr" | "hasattr"), [first, ast.Constant(str(name)), *_]):
                return name if first is module_node and name.isidentifier() else None
        return None

    def _is_assigned(self, attribute: ast.expr, name: str) -> bool:
        match self.module.parents[attribute]:
            case ast.Assign(value=ast.Constant(settings.SEED)) if name == "SEED":
                return False  # Harmless, and common since some releases of torch leave it None.
        return not isinstance(getattr(attribute, "ctx", None), ast.Load)

    def _read_dotted_use(self, replaced: str, node: ast.expr) -> None:
        module = self.module
        scopes = [outer for outer in module.ancestors(node) if not isinstance(outer, ast.ClassDef)]
        imports = [
            entry
            for entry in self.framework_imports
            if module.scope_of(entry.statement) in scopes
            and (is_within(entry.dotted, replaced) or is_within(replaced, entry.dotted))
        ]
        if not imports:
            self._block(node.lineno, f"uses {short_name(replaced)} without importing it")
        elif not _DOTTED.fullmatch(module.source.text_of(node)):
            self._block(node.lineno, f"has a comment or brackets inside {short_name(replaced)}")
        self._require_devtest_name(node.lineno)
        self._record(replaced, node.lineno)
        statements = [entry.statement for entry in imports]
        self.dotted_uses.append(DottedModuleUse(replaced, node, statements))
        # If this use is kept on torch, the imports that load its module must be kept too.
        inner_names = (entry.dotted for entry in imports if len(entry.dotted) > len(replaced))
        self.names_by_module[replaced].update(dotted.rpartition(".")[2] for dotted in inner_names)

    def _require_devtest_name(self, line: int) -> None:
        """Block the migration if the file uses the name ``devtest`` for something else."""
        module = self.module
        defined = {name for _, name in module.definitions()}
        defined |= {parameter.arg for parameter in module.nodes_of(ast.arg)}
        if "devtest" in defined or module.origins.get("devtest", set()) - {"devtest"}:
            self._block(line, "needs the name `devtest`, which the file uses for something else")

    def _read_string(self, node: ast.Constant, text: str) -> None:
        is_prefix = text.endswith(".") and text[:-1] in PACKAGES  # A module's name is added to it.
        if is_prefix or (names.replaced_module(text) and _DOTTED.fullmatch(text.rstrip("."))):
            action = f"patches or loads {short_name(text) or 'a module'} by its name"
            self._block_for(Patch(node.lineno, action, False))
        elif _EMBEDDED_IMPORT.search(text) and not isinstance(self.module.parents[node], ast.Expr):
            self.string_import_lines.append(node.lineno)
        elif not isinstance(self.module.parents[node], ast.Expr):
            self.quoted_names.update(_QUOTED_NAME.findall(text))
