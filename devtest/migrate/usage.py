"""What one file takes from torch's framework, in whichever spelling."""

import ast
import re
from collections import defaultdict
from typing import NamedTuple

from devtest._base import settings
from devtest.migrate import names
from devtest.migrate.names import FRAMEWORK, PACKAGES, REPLACED, is_within, short
from devtest.migrate.source import FUNCTIONS, Import, Module, bound, imported

_DOTTED = re.compile(r"\w+(?:[\s\\]*\.[\s\\]*\w+)*")
_EMBEDDED_IMPORT = re.compile(rf"\b(?:from|import)\s+{re.escape(FRAMEWORK)}\b")


class Taken(NamedTuple):
    """A name from the framework, or a whole module, whose ``name`` is then its dotted name."""

    name: str
    dotted: str
    line: int

    @property
    def has_counterpart(self) -> bool:
        if self.dotted in REPLACED or self.dotted in PACKAGES:
            return True
        return self.name in names.COUNTERPARTS and self.dotted.rpartition(".")[0] in REPLACED


class Chain(NamedTuple):
    """A replaced module, spelt out through its packages where it is used."""

    module: str
    node: ast.expr
    loaders: list[Import]
    """The imports that it relies on, which can bind ``devtest`` in its place."""


class Usage:
    def __init__(self, module: Module) -> None:
        self.module = module
        self.taken: list[Taken] = []
        self.chains: list[Chain] = []
        self.through: dict[str, set[str]] = defaultdict(set)
        """The names that are reached through each module as a whole, and so move only with it."""
        self.mentions: dict[str, list[ast.expr]] = defaultdict(list)
        """Where each name is used."""
        self.obstacles: list[tuple[int, str]] = []
        """Each line that keeps the whole file on torch's framework, and what it does."""
        self.embedded: list[int] = []
        """The lines of strings that import the framework, such as a script for a subprocess."""
        self.entries = [
            (statement, alias, dotted)
            for statement in module.imports
            for alias in statement.names
            if is_within(dotted := imported(statement, alias), FRAMEWORK)
        ]
        for statement, alias, dotted in self.entries:
            self._read_import(statement, alias, dotted)
        for root in module.all(ast.Name):
            for origin in sorted(module.origins_of(root.id)):
                if origin.startswith("torch"):
                    self._read_use(root, origin)
        for constant in module.all(ast.Constant):
            if isinstance(constant.value, str) and FRAMEWORK in constant.value:
                self._read_string(constant, constant.value)
        self.taken.sort(key=lambda taken: taken.line)

    def _take(self, dotted: str, line: int, through: str | None = None) -> None:
        is_module = dotted in REPLACED or dotted in PACKAGES or dotted.endswith(".*")
        dotted = dotted.removesuffix(".*")
        name = dotted if is_module else dotted.rpartition(".")[2]
        self.taken.append(Taken(name, dotted, line))
        if through:
            self.through[through].add(name)
        if name in names.CONTROLS:
            self.obstacles.append((line, f"uses {name}, which steers torch's framework"))

    def _read_import(self, statement: Import, alias: ast.alias, dotted: str) -> None:
        self._take(dotted, alias.lineno)
        if alias.name == "*":
            self._read_star(statement, dotted.removesuffix(".*"))
        elif dotted in REPLACED and not alias.asname and isinstance(statement, ast.Import):
            self._need_own_name(alias.lineno)

    def _read_star(self, statement: Import, star: str) -> None:
        """Two stars bring different names, so what this one may supply or hide must be known."""
        module, line = self.module, statement.lineno
        others = [s for s in module.stars if s[:-1] not in REPLACED and s != "devtest."]
        is_certain = star in REPLACED and not others
        for name in sorted(module.free_names):
            if is_certain or name in names.COUNTERPARTS:
                self._take(f"{star}.{name}", line, through=star)
        # The star overrides these.
        for earlier, alias, dotted in self.entries:
            if earlier.lineno <= line and bound(alias) in names.EXPORTED:
                self.through[star].add(dotted.rpartition(".")[2])
        if star not in REPLACED:
            return
        if others:
            other = others[0].rstrip(".") or "."
            self.obstacles.append((line, f"imports *, and so does a line that names {other}"))
        elif hidden := self._hidden_by(statement):
            self.obstacles.append((line, f"imports *, where devtest's would hide {hidden[0]}"))

    def _hidden_by(self, star: Import) -> list[str]:
        """Return the file's own names, bound before a star import, that devtest exports too."""
        module = self.module
        clashing = module.global_names & names.EXPORTED
        imports = (
            (statement.lineno, bound(alias))
            for statement in module.imports
            for alias in statement.names
            if alias.asname or not is_within(imported(statement, alias), "devtest", *REPLACED)
        )
        bindings = (*module.definitions(), *imports)
        return sorted(name for line, name in bindings if name in clashing and line <= star.lineno)

    def _read_use(self, root: ast.Name, origin: str) -> None:
        links, tail = self.module.chain_from(root)
        dotted, line = origin + tail, root.lineno
        home = names.replaced_module(dotted)
        if home is None:
            if dotted in PACKAGES:
                self.obstacles.append((line, f"passes {dotted} around"))
            elif is_within(dotted, FRAMEWORK) and tail:
                # The import says the rest, but such a module may pass on the likes of parametrize.
                is_passed_on = tail.rpartition(".")[2] in names.EXPORTED
                if is_passed_on or not is_within(origin, FRAMEWORK):
                    self._take(dotted, line)
            return
        path = dotted.removeprefix(home).split(".")[1:]
        if len(origin) > len(home):
            self.mentions[path[0]].append(root)
            return
        holder = links[-1 - len(path)]
        if origin != home:
            self._read_chain(home, holder)
        name = path[0] if path else self._probed_name(holder)
        if name is None:
            self.obstacles.append((line, f"patches {short(home)}, or passes it around"))
            return
        self._take(f"{home}.{name}", line, through=home)
        self.mentions[name].append(links[-len(path)] if path else holder)
        if len(path) == 1 and self._changes(links[-1], name):
            self.obstacles.append((line, f"sets {short(home)}.{name}"))

    def _probed_name(self, holder: ast.expr) -> str | None:
        match self.module.parents[holder]:
            case ast.Call(ast.Name("getattr" | "hasattr"), [first, ast.Constant(str(name)), *_]):
                return name if first is holder and name.isidentifier() else None
        return None

    def _changes(self, attribute: ast.expr, name: str) -> bool:
        match self.module.parents[attribute]:
            case ast.Assign(value=ast.Constant(settings.SEED)) if name == "SEED":
                return False  # A common line, for the releases of torch that began with None.
        return not isinstance(getattr(attribute, "ctx", None), ast.Load)

    def _read_chain(self, home: str, node: ast.expr) -> None:
        module = self.module
        scopes = {
            outer for outer in module.around(node) if isinstance(outer, (ast.Module, *FUNCTIONS))
        }
        loaders = [
            (statement, dotted)
            for statement, _, dotted in self.entries
            if module.scope_of(statement) in scopes
            and (is_within(dotted, home) or is_within(home, dotted))
        ]
        if not loaders:
            self.obstacles.append((node.lineno, f"uses {short(home)} without importing it"))
        elif not _DOTTED.fullmatch(module.source.text_of(node)):
            self.obstacles.append((node.lineno, f"spells {short(home)} with more than dots"))
        self._need_own_name(node.lineno)
        self._take(home, node.lineno)
        self.chains.append(Chain(home, node, [statement for statement, _ in loaders]))
        # If the chain stays, so must what loads its module.
        self.through[home].update(d.rpartition(".")[2] for _, d in loaders if len(d) > len(home))

    def _need_own_name(self, line: int) -> None:
        module = self.module
        taken = {name for _, name in module.definitions()} | {a.arg for a in module.all(ast.arg)}
        if "devtest" in taken or module.origins.get("devtest", set()) - {"devtest"}:
            self.obstacles.append((line, "needs the name `devtest`, which the file has given away"))

    def _read_string(self, node: ast.Constant, text: str) -> None:
        if names.replaced_module(text) and _DOTTED.fullmatch(text.rstrip(".")):
            self.obstacles.append((node.lineno, f"patches or loads {short(text)} by its name"))
        elif _EMBEDDED_IMPORT.search(text) and not isinstance(self.module.parents[node], ast.Expr):
            self.embedded.append(node.lineno)
