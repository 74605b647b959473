"""Which names have to stay with torch's framework, so that each test means what it did."""

import ast
import functools
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

from devtest._base import missing_names
from devtest.migrate import names
from devtest.migrate.names import DERIVED, FRAMEWORK, PACKAGES, is_within, short
from devtest.migrate.project import Class, Meaning, Outside, Project, spellings
from devtest.migrate.source import FUNCTIONS, Module
from devtest.migrate.usage import Taken, Usage

Held = tuple[Module, str]
"""One name from the framework, in the file that imports it."""


class Keep(NamedTuple):
    """``held`` stay: in any case, or once one of ``after`` does, which ``{}`` then stands for."""

    held: Collection[Held]
    reason: str
    after: Collection[Held] | None = None


def settle(project: Project) -> dict[Held, str]:
    """Return each name that stays, with the first reason found for it."""
    rules = [rule for usage in project.usages for rule in _Rules(project, usage)]
    waiting: dict[Held, list[Keep]] = defaultdict(list)
    for rule in rules:
        for held in rule.after or ():
            waiting[held].append(rule)
    kept: dict[Held, str] = {}
    due = [(rule.held, rule.reason) for rule in rules if rule.after is None]
    for group, reason in due:
        for held in sorted(set(group) - kept.keys(), key=lambda held: (held[0].path, held[1])):
            kept[held] = reason
            cause = short(held[1]) + ("" if held[0] in project else f" in {held[0].path.name}")
            due += [(rule.held, rule.reason.format(cause)) for rule in waiting.pop(held, ())]
    return kept


class _Rules:
    """The rules that one file gives rise to. They may concern the files that it imports."""

    def __init__(self, project: Project, usage: Usage) -> None:
        self._project, self._usage, self._module = project, usage, usage.module
        self._classes = [Class(usage.module, node) for node in usage.module.all(ast.ClassDef)]
        borrowed = sorted(usage.module.borrowed())
        familiar = [name for name in borrowed if name.rpartition(".")[2] in names.COUNTERPARTS]
        self._imported = project.named(usage.module, *borrowed)
        self._imported += project.named(usage.module, *familiar, everywhere=True)
        self._names = {*self._own(usage.taken), *_held(self._imported)}

    def __iter__(self) -> Iterator[Keep]:
        yield from self._missing()
        yield from self._obstacles()
        yield from self._out_of_reach()
        yield from self._whole_modules()
        yield from self._passed_on()
        yield from self._altered()
        yield from self._generation()
        yield from self._operators()
        yield from self._runner()
        for cls in self._classes:
            yield from self._bases(cls)
        yield from self._conditions()

    def _among(self, family: Collection[str]) -> list[Held]:
        return [held for held in self._names if held[1] in family]

    def _own(self, taken: Iterable[Taken]) -> list[Held]:
        return [(self._module, each.name) for each in taken]

    def _missing(self) -> Iterator[Keep]:
        for taken in self._usage.taken:
            if not taken.has_counterpart:
                yield Keep(self._own([taken]), f"no counterpart{self._advice(taken)}")

    def _advice(self, taken: Taken) -> str:
        if not names.replaced_module(taken.dotted):
            return ""
        if advice := missing_names.advice_for(taken.name):
            return f". {advice}"
        is_starred = taken.name in self._module.free_names
        return ". Import it by name, not by a star, and migrate again." if is_starred else ""

    def _obstacles(self) -> Iterator[Keep]:
        """devtest would never see a patch, and what a patch reaches cannot be told from here."""
        for line, deed in sorted(self._usage.obstacles):
            yield Keep(self._own(self._usage.taken), f"line {line} {deed}")

    def _out_of_reach(self) -> Iterator[Keep]:
        bases = (held for cls in self._classes for held in self._bases_of(cls))
        beyond = [held for held in (*self._names, *bases) if held[0] not in self._project]
        yield Keep(beyond, "its file is not being migrated")

    def _whole_modules(self) -> Iterator[Keep]:
        for home, reached in self._usage.through.items():
            group = [(self._module, name) for name in (home, *reached)]
            yield Keep(group, f"one import of {short(home)} gives both this and {{}}", group)
        packages = [taken for taken in self._usage.taken if taken.name in PACKAGES]
        yield Keep(self._own(packages), "the file still uses {}", self._own(self._usage.taken))

    def _passed_on(self) -> Iterator[Keep]:
        """A helper file may hand on a whole module, of which this one uses other names."""
        for meaning in self._imported:
            if isinstance(meaning, Outside) and meaning.module is not self._module:
                home, name = names.replaced_module(meaning.dotted), _name(meaning)
                if home and name != home:
                    group = [(meaning.module, home), (meaning.module, name)]
                    yield Keep(group, f"{self._module.path.name} takes {{}} too", group)
                    if name not in names.COUNTERPARTS:
                        yield Keep(group, f"{self._module.path.name} takes {name} through it")

    def _altered(self) -> Iterator[Keep]:
        """``TestCase.precision = 0.1`` also reaches the bases that stay with torch."""
        bases = [held for cls in self._classes for held in self._bases_of(cls)]
        for name, mentions in self._usage.mentions.items():
            if any(_alters(self._module.parents[node], node) for node in mentions):
                yield Keep([(self._module, name)], "it is patched, and {} would not notice", bases)

    def _generation(self) -> Iterator[Keep]:
        """torch's generator reads none of devtest's marks."""
        family, marks = self._among(names.GENERATION), self._among(names.CONDITIONS)
        yield Keep(family + marks, "tests are generated by torch, for the sake of {}", family)
        if member := _first_member(self._module.source.tree, names.GENERATOR_MEMBERS, family):
            yield Keep(family, f"the file uses {member}, which is of torch's generator")

    def _operators(self) -> Iterator[Keep]:
        family = self._among(names.OPERATORS)
        theirs = [
            taken
            for taken in self._usage.taken
            if is_within(taken.dotted, *names.OPERATOR_MODULES) and taken.name not in names.SIZES
        ]
        reason = "it may meet {}, and so torch's classes for operators"
        yield Keep(family, reason, self._own(theirs))

    def _runner(self) -> Iterator[Keep]:
        """torch's ``run_tests`` refuses a class that does not derive from its ``TestCase``."""
        run_tests = self._among({"run_tests"})
        for taken in self._usage.taken:
            if is_within(taken.dotted, *names.PREPARED_BY_RUN_TESTS):
                yield Keep(run_tests, f"only torch's run_tests prepares {short(taken.dotted)}")
        classes = [*self._classes, *(m for m in self._imported if isinstance(m, Class))]
        bases = [held for cls in classes for held in self._bases_of(cls)]
        reason = "torch's run_tests accepts only torch's classes"
        yield Keep(bases, reason, run_tests)
        if any(_is_derived(meaning, "run_tests") for meaning in self._imported):
            yield Keep(bases, reason)

    def _bases_of(self, cls: Class) -> list[Held]:
        return _held(self._project.lineage(cls))

    def _bases(self, cls: Class) -> Iterator[Keep]:
        """Two ``TestCase``s in one class hide each other's ``setUp``, and what lies between."""
        lineage, name = self._project.lineage(cls), cls.node.name
        bases = _held(lineage)
        yield Keep(bases, f"{name} also derives from torch's {{}}", bases)
        if any(_is_derived(meaning, "TestCase") for meaning in lineage):
            yield Keep(bases, f"{name} also derives from the TestCase of dynamo or inductor")
        for ancestor in (meaning.node for meaning in lineage if isinstance(meaning, Class)):
            if member := _first_member(ancestor, names.BASE_MEMBERS, bases):
                yield Keep(bases, f"{name} uses {member}, which devtest's classes lack")

    def _conditions(self) -> Iterator[Keep]:
        """A mark does nothing unless devtest generates or runs the test. torch's skips wrap it."""
        for name in sorted(names.CONDITIONS & self._usage.mentions.keys()):
            held = [(self._module, name)]
            places = (p for node in self._usage.mentions[name] for p in self._places_of(node))
            for place in dict.fromkeys(places):
                readers = self._readers(place) if isinstance(place, ast.ClassDef) else None
                reason = f"devtest neither generates nor runs {place.name}, so would not skip it"
                yield Keep(held, reason, readers)

    def _places_of(
        self, mention: ast.expr
    ) -> Iterator[ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef]:
        """Yield each class on whose tests a condition may land, or else the function under it."""
        module = self._module
        inner: ast.AST = mention
        for outer in module.around(mention):
            if isinstance(outer, ast.keyword) and outer.arg in ("decorators", "skips"):
                return  # Whoever generates the test applies these.
            if isinstance(outer, ast.ClassDef):
                yield outer
                return
            if isinstance(outer, FUNCTIONS):
                scope = module.scope_of(outer)
                is_read = inner in outer.decorator_list and isinstance(scope, ast.ClassDef)
                if is_read and (outer.name.startswith("test") or self._generators(scope)):
                    yield scope  # type: ignore[misc]
                else:
                    yield outer
                return
            inner = outer
        # It is kept in a variable, for use on any test of the file.
        yield from (cls.node for cls in self._classes if any(map(_is_test, cls.node.body)))
        yield from filter(_is_test, module.source.tree.body)

    def _readers(self, node: ast.ClassDef) -> list[Held] | None:
        """Return the names that must move for a class's marks to be read, or None if none do."""
        cls = Class(self._module, node)
        if generators := self._generators(node):
            return _held(generators)
        lineage = self._project.lineage(cls)
        if any(_name(meaning) in names.BASES and _can_be_ours(meaning) for meaning in lineage):
            return _held(lineage)
        heirs = [c for c in self._classes if c != cls and cls in self._project.lineage(c)]
        readers = [self._readers(heir.node) for heir in heirs if not node.bases]
        if not readers or None in readers:
            return None
        return [held for group in readers for held in group or ()]

    def _generators(self, node: ast.AST) -> list[Meaning]:
        """Return each ``instantiate_device_type_tests`` that is called on a class."""
        return self._instantiated.get(getattr(node, "name", ""), [])

    @functools.cached_property
    def _instantiated(self) -> dict[str, list[Meaning]]:
        found: dict[str, list[Meaning]] = defaultdict(list)
        for call in self._module.all(ast.Call):
            if call.args and isinstance(first := call.args[0], ast.Name):
                for meaning in self._project.named(self._module, *spellings(call.func)):
                    if _name(meaning) == "instantiate_device_type_tests" and _can_be_ours(meaning):
                        found[first.id].append(meaning)
        return found


def _name(meaning: Meaning) -> str:
    """Return the name as ``Taken`` has it: for ``common_utils.TestCase.run``, ``TestCase``."""
    if not isinstance(meaning, Outside):
        return ""
    if home := names.replaced_module(meaning.dotted):
        return (
            meaning.dotted.removeprefix(f"{home}.").partition(".")[0]
            if meaning.dotted != home
            else home
        )
    return meaning.dotted.rpartition(".")[2]


def _held(meanings: Iterable[Meaning]) -> list[Held]:
    return [
        (meaning.module, _name(meaning))
        for meaning in meanings
        if isinstance(meaning, Outside) and is_within(meaning.dotted, FRAMEWORK)
    ]


def _can_be_ours(meaning: Meaning) -> bool:
    return isinstance(meaning, Outside) and is_within(meaning.dotted, "devtest", *names.REPLACED)


def _is_derived(meaning: Meaning, name: str) -> bool:
    return isinstance(meaning, Outside) and meaning.dotted in [f"{m}.{name}" for m in DERIVED]


def _alters(outer: ast.AST, target: ast.expr) -> bool:
    match outer:
        case (
            ast.Attribute(ctx=ast.Store() | ast.Del()) | ast.Subscript(ctx=ast.Store() | ast.Del())
        ):
            return outer.value is target
        case ast.Call(ast.Name(name) | ast.Attribute(attr=name), [first, *_]):
            return first is target and name in ("setattr", "object", "multiple", "dict")
    return False


def _is_test(node: ast.AST) -> bool:
    return isinstance(node, FUNCTIONS) and node.name.startswith("test")


def _first_member(tree: ast.AST, members: Collection[str], at_stake: list[Held]) -> str | None:
    """Return the first of ``members`` that is used, overridden or set anywhere in ``tree``."""
    for node in ast.walk(tree) if at_stake else ():
        match node:
            case ast.Attribute(attr=name) | ast.FunctionDef(name) | ast.Assign([ast.Name(name)]):
                if name in members:
                    return name
    return None
