"""Finding what one file uses from torch's framework, however it is imported."""

import ast
import re
from collections import defaultdict
from typing import NamedTuple

from devtest._base import settings
from devtest.migrate import names
from devtest.migrate.names import FRAMEWORK, PACKAGES, REPLACED, is_within, short_name
from devtest.migrate.source import FUNCTIONS, Import, ParsedModule, bound_name, qualified_name

_DOTTED = re.compile(r"\w+(?:[\s\\]*\.[\s\\]*\w+)*")
_EMBEDDED_IMPORT = re.compile(rf"\b(?:from|import)\s+{re.escape(FRAMEWORK)}\b")


class FrameworkName(NamedTuple):
    """A name that a file uses from the framework. For a module, ``name`` is its dotted name."""

    name: str
    dotted: str
    line: int

    @property
    def has_counterpart(self) -> bool:
        if self.dotted in REPLACED or self.dotted in PACKAGES:
            return True
        return self.name in names.COUNTERPARTS and self.dotted.rpartition(".")[0] in REPLACED


class DottedModuleUse(NamedTuple):
    """A use of a replaced module by its full dotted path, starting from ``torch``."""

    module: str
    node: ast.expr
    imports: list[Import]
    """The imports that it relies on, which can bind ``devtest`` in its place."""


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
        self.string_import_lines: list[int] = []
        """The lines of strings that import the framework, such as a script for a subprocess."""
        self.framework_imports = [
            (statement, alias, dotted)
            for statement in module.imports
            for alias in statement.names
            if is_within(dotted := qualified_name(statement, alias), FRAMEWORK)
        ]
        for statement, alias, dotted in self.framework_imports:
            self._read_import(statement, alias, dotted)
        for root in module.nodes_of(ast.Name):
            for origin in sorted(module.origins_of(root.id)):
                if origin.startswith("torch"):
                    self._read_use(root, origin)
        for constant in module.nodes_of(ast.Constant):
            if isinstance(constant.value, str) and FRAMEWORK in constant.value:
                self._read_string(constant, constant.value)
        self.used_names.sort(key=lambda used: used.line)

    def _record(self, dotted: str, line: int, via: str | None = None) -> None:
        is_module = dotted in REPLACED or dotted in PACKAGES or dotted.endswith(".*")
        dotted = dotted.removesuffix(".*")
        name = dotted if is_module else dotted.rpartition(".")[2]
        self.used_names.append(FrameworkName(name, dotted, line))
        if via:
            self.names_by_module[via].add(name)
        if name in names.CONTROLS:
            self._block(line, f"uses {name}, which configures torch's framework")

    def _block(self, line: int, action: str) -> None:
        self.blockers.append((line, action))

    def _read_import(self, statement: Import, alias: ast.alias, dotted: str) -> None:
        self._record(dotted, alias.lineno)
        if alias.name == "*":
            self._read_star(statement, dotted.removesuffix(".*"))
        elif dotted in REPLACED and not alias.asname and isinstance(statement, ast.Import):
            self._require_devtest_name(alias.lineno)

    def _read_star(self, statement: Import, star: str) -> None:
        """Record what a star import may supply or shadow. devtest's star has other names."""
        module, line = self.module, statement.lineno
        others = [s for s in module.star_imports if s[:-1] not in REPLACED and s != "devtest."]
        is_certain = star in REPLACED and not others
        for name in sorted(module.free_names):
            if is_certain or name in names.COUNTERPARTS:
                self._record(f"{star}.{name}", line, via=star)
        # The star import rebinds these names.
        for earlier, alias, dotted in self.framework_imports:
            if earlier.lineno <= line and bound_name(alias) in names.EXPORTED:
                self.names_by_module[star].add(dotted.rpartition(".")[2])
        if star not in REPLACED:
            return
        if others:
            other = others[0].rstrip(".") or "."
            self._block(line, f"imports *, and so does a line that names {other}")
        elif shadowed := self._shadowed_by(statement):
            self._block(line, f"imports *, where devtest's would hide {shadowed[0]}")

    def _shadowed_by(self, star: Import) -> list[str]:
        """Return the file's own names, bound before a star import, that devtest exports too."""
        module = self.module
        clashing = module.global_names & names.EXPORTED
        imports = (
            (statement.lineno, bound_name(alias))
            for statement in module.imports
            for alias in statement.names
            if alias.asname or not is_within(qualified_name(statement, alias), "devtest", *REPLACED)
        )
        bindings = (*module.definitions(), *imports)
        return sorted(name for line, name in bindings if name in clashing and line <= star.lineno)

    def _read_use(self, root: ast.Name, origin: str) -> None:
        """Record a use of ``root``, which an import has bound to ``origin``."""
        links, tail = self.module.attribute_chain(root)
        dotted, line = origin + tail, root.lineno
        replaced = names.replaced_module(dotted)
        if replaced is None:
            if dotted in PACKAGES:
                self._block(line, f"passes {dotted} around")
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
            self._block(line, f"patches {short_name(replaced)}, or passes it around")
            return
        self._record(f"{replaced}.{name}", line, via=replaced)
        self.mentions[name].append(links[-len(path)] if path else module_node)
        if len(path) == 1 and self._is_assigned(links[-1], name):
            self._block(line, f"sets {short_name(replaced)}.{name}")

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
        scopes = {
            outer for outer in module.ancestors(node) if isinstance(outer, (ast.Module, *FUNCTIONS))
        }
        imports = [
            (statement, dotted)
            for statement, _, dotted in self.framework_imports
            if module.scope_of(statement) in scopes
            and (is_within(dotted, replaced) or is_within(replaced, dotted))
        ]
        if not imports:
            self._block(node.lineno, f"uses {short_name(replaced)} without importing it")
        elif not _DOTTED.fullmatch(module.source.text_of(node)):
            self._block(node.lineno, f"spells {short_name(replaced)} with more than dots")
        self._require_devtest_name(node.lineno)
        self._record(replaced, node.lineno)
        self.dotted_uses.append(DottedModuleUse(replaced, node, [each for each, _ in imports]))
        # If this use is kept, so must be the imports that load its module.
        inner_names = (dotted for _, dotted in imports if len(dotted) > len(replaced))
        self.names_by_module[replaced].update(dotted.rpartition(".")[2] for dotted in inner_names)

    def _require_devtest_name(self, line: int) -> None:
        module = self.module
        defined = {name for _, name in module.definitions()}
        defined |= {parameter.arg for parameter in module.nodes_of(ast.arg)}
        if "devtest" in defined or module.origins.get("devtest", set()) - {"devtest"}:
            self._block(line, "needs the name `devtest`, which the file uses for something else")

    def _read_string(self, node: ast.Constant, text: str) -> None:
        if names.replaced_module(text) and _DOTTED.fullmatch(text.rstrip(".")):
            self._block(node.lineno, f"patches or loads {short_name(text)} by its name")
        elif _EMBEDDED_IMPORT.search(text) and not isinstance(self.module.parents[node], ast.Expr):
            self.string_import_lines.append(node.lineno)
