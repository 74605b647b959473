"""The rules for which names must be kept on torch's framework, so that no test changes meaning."""

import ast
import functools
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

from devtest._base import missing_names
from devtest._base.introspection import FUNCTIONS, Definition
from devtest.migrate import names
from devtest.migrate.hidden_tests import hidden_tests, inherited_template, is_test
from devtest.migrate.names import DERIVED_MODULES, FRAMEWORK, PACKAGES, is_within, short_name
from devtest.migrate.patches import find_patched_files
from devtest.migrate.project import ExternalName, Project, ProjectClass, Resolved, comes_from
from devtest.migrate.source import FrameworkUsage, ParsedModule, dotted_names, is_patched

NameInFile = tuple[ParsedModule, str]
"""One name from the framework, in the file that imports it."""


class KeepRule(NamedTuple):
    """A reason to keep ``names`` on torch's framework.

    Without ``if_kept``, the rule always applies. With it, the rule applies only once one of those
    names is kept, and that name replaces the ``{}`` in ``reason``.
    """

    names: Collection[NameInFile]
    reason: str
    if_kept: Collection[NameInFile] | None = None


def find_kept_names(project: Project, *, replaces_databases: bool) -> dict[NameInFile, str]:
    """Apply all rules until nothing changes. Return each kept name, with its first reason."""
    rules = list(_patched_files(project))
    if not replaces_databases:
        rules += map(_databases, project.usages)
    rules += [rule for usage in project.usages for rule in _FileRules(project, usage)]
    waiting: dict[NameInFile, list[KeepRule]] = defaultdict(list)
    for rule in rules:
        for key in rule.if_kept or ():
            waiting[key].append(rule)
    kept: dict[NameInFile, str] = {}
    pending = [(rule.names, rule.reason) for rule in rules if rule.if_kept is None]
    for group, reason in pending:
        for key in sorted(set(group) - kept.keys(), key=lambda key: (key[0].path, key[1])):
            kept[key] = reason
            module, name = key
            cause = short_name(name) + ("" if module in project else f" in {module.path.name}")
            pending += [(rule.names, rule.reason.format(cause)) for rule in waiting.pop(key, ())]
    return kept


def _patched_files(project: Project) -> Iterator[KeepRule]:
    reasons = find_patched_files(project)
    for usage in project.usages:
        if reason := reasons.get(usage.module.path):
            yield KeepRule(_names_of([usage]), reason)


def _databases(usage: FrameworkUsage) -> KeepRule:
    reason = "devtest's has other entries and samples. To use it, pass --databases."
    return KeepRule(_names_of([usage], names.DATABASES & names.COUNTERPARTS), reason)


class _FileRules:
    """The rules that follow from one file. They may also keep names in files that it imports."""

    def __init__(self, project: Project, usage: FrameworkUsage) -> None:
        self._project, self._usage = project, usage
        self._module = module = usage.module
        self._classes = [ProjectClass(module, node) for node in module.nodes_of(ast.ClassDef)]
        references = sorted(module.imported_references())
        known = [name for name in references if name.rpartition(".")[2] in names.COUNTERPARTS]
        self._imported = project.resolve(module, *references)
        self._imported += project.resolve(module, *known, follow_all=True)
        self._own_names = _names_of([usage])
        loaded = map(project.usage_at, project.graph.loaded_by([module.path]))
        self._helpers = [each for each in loaded if each and each is not usage]
        """The files that use the framework, and that this one imports directly or not."""
        self._names = {*self._own_names, *_framework_names(self._imported)}
        self._all_bases = self._bases_of(self._classes)

    def __iter__(self) -> Iterator[KeepRule]:
        yield from self._no_counterpart()
        yield from self._blocked_file()
        yield from self._outside_project()
        yield from self._whole_modules()
        yield from self._indivisible_modules()
        yield from self._modules_that_matter()
        yield from self._reexported_modules()
        yield from self._patched_names()
        yield from self._test_generation()
        yield from self._operators()
        yield from self._run_tests()
        for cls in self._classes:
            yield from self._base_classes(cls)
        yield from self._same_tests()
        yield from self._skip_marks()

    def _names_in(self, family: Collection[str]) -> list[NameInFile]:
        return [key for key in self._names if key[1] in family]

    def _no_counterpart(self) -> Iterator[KeepRule]:
        for used in self._usage.used_names:
            if used.has_counterpart:
                continue
            reason = "no counterpart"
            if names.replaced_module(used.dotted):
                if advice := missing_names.advice_for(used.name):
                    reason += f". {advice}"
                elif used.name in self._module.free_names:
                    reason += ". Import it by name, not by a star, and migrate again."
            yield KeepRule([(self._module, used.name)], reason)

    def _blocked_file(self) -> Iterator[KeepRule]:
        """Keep the whole file if it patches the framework, since the effects cannot be known."""
        for line, action in sorted(self._usage.blockers):
            yield KeepRule(self._own_names, f"line {line} {action}")

    def _outside_project(self) -> Iterator[KeepRule]:
        reached = (*self._names, *self._all_bases, *_names_of(self._helpers))
        outside = [key for key in reached if key[0] not in self._project]
        yield KeepRule(outside, "its file is not being migrated")

    def _whole_modules(self) -> Iterator[KeepRule]:
        """Keep a module together with the names that are used through it: they share an import."""
        for replaced, reached in self._usage.names_by_module.items():
            group = [(self._module, name) for name in (replaced, *reached)]
            reason = f"one import of {short_name(replaced)} gives both this and {{}}"
            yield KeepRule(group, reason, group)
        packages = [key for key in self._own_names if key[1] in PACKAGES]
        yield KeepRule(packages, "the file still uses {}", self._own_names)

    def _indivisible_modules(self) -> Iterator[KeepRule]:
        """Keep the names of a module together where they depend on each other."""
        usages = (self._usage, *self._helpers)
        origins = {(u.module, used.name): used.dotted for u in usages for used in u.used_names}
        for modules in names.INDIVISIBLE_GROUPS:
            group = [key for key, dotted in origins.items() if is_within(dotted, *modules)]
            yield KeepRule(group, "it belongs with {}", group)

    def _modules_that_matter(self) -> Iterator[KeepRule]:
        """Keep a name if the file depends on which module it comes from."""
        quoted = self._names_in(self._usage.quoted_names)
        yield KeepRule(quoted, "a string in the file names it with torch's module")
        for module in names.REGISTERING_MODULES - self._usage.names_by_module.keys():
            yield KeepRule([(self._module, module)], "the import itself registers a back end")

    def _reexported_modules(self) -> Iterator[KeepRule]:
        """Keep a module with the names that this file uses through another file's import of it."""
        for definition in self._imported:
            if isinstance(definition, ExternalName) and definition.module is not self._module:
                replaced, name = names.replaced_module(definition.dotted), definition.name
                if replaced and name != replaced:
                    group = [(definition.module, replaced), (definition.module, name)]
                    yield KeepRule(group, f"{self._module.path.name} also uses {{}}", group)
                    if name not in names.COUNTERPARTS:
                        yield KeepRule(group, f"{self._module.path.name} takes {name} through it")

    def _patched_names(self) -> Iterator[KeepRule]:
        """Keep a patched name, as in ``TestCase.precision = 0.1``, if a base class is kept."""
        for name, mentions in self._usage.mentions.items():
            if any(is_patched(self._module.parents[node], node) for node in mentions):
                reason = "it is patched, and {} would not notice"
                yield KeepRule([(self._module, name)], reason, self._all_bases)

    def _test_generation(self) -> Iterator[KeepRule]:
        """Keep all the decorators if a generator is kept, since torch's ignore devtest's."""
        generators, decorators = self._names_in(names.GENERATORS), self._names_in(names.DECORATORS)
        marks = names.DECORATORS | names.SKIPS
        needed = generators + self._names_in(marks) + _names_of(self._helpers, marks)
        in_helpers = [key for helper in self._helpers for key in _generators_in_functions(helper)]
        reason = "torch must generate the tests, since {} is kept"
        yield KeepRule(needed, reason, generators + in_helpers)
        # They take each other's arguments, and their order decides the names of the tests.
        yield KeepRule(decorators, "it may be combined with {}", decorators)
        family = generators + decorators
        if family and (member := _first_member(self._module.source.tree, names.GENERATOR_MEMBERS)):
            yield KeepRule(family, f"the file uses {member}, which only torch's generator has")

    def _operators(self) -> Iterator[KeepRule]:
        """Keep the parts of an ``OpInfo`` if any is torch's, since torch checks their types."""
        from_torch = [
            (usage.module, used.name)
            for usage in (self._usage, *self._helpers)
            for used in usage.used_names
            if is_within(used.dotted, *names.OPERATOR_MODULES)
            and used.name not in names.PLAIN_VALUES
        ]
        parts = self._names_in(names.OPINFO_PARTS | names.OPERATOR_DECORATORS)
        reason = "it may be used with {}, which needs torch's operator classes"
        yield KeepRule(parts, reason, from_torch + self._names_in({"ops"}))

    def _run_tests(self) -> Iterator[KeepRule]:
        """Keep the base classes if ``run_tests`` is kept, whose options reach only them."""
        run_tests = self._names_in({"run_tests"})
        for used in self._usage.used_names:
            if is_within(used.dotted, *names.PREPARED_BY_RUN_TESTS):
                reason = f"only torch's run_tests prepares {short_name(used.dotted)}"
                yield KeepRule(run_tests, reason)
        imported_classes = (each for each in self._imported if isinstance(each, ProjectClass))
        bases = self._all_bases + self._bases_of(imported_classes)
        reason = "the options of torch's run_tests reach only torch's classes"
        yield KeepRule(bases, reason, run_tests)
        if _uses_derived(self._imported, "run_tests"):
            yield KeepRule(bases, reason)

    def _bases_of(self, classes: Iterable[ProjectClass]) -> list[NameInFile]:
        return [key for cls in classes for key in _framework_names(self._project.ancestry(cls))]

    def _base_classes(self, cls: ProjectClass) -> Iterator[KeepRule]:
        """Keep all of a class's bases or none, or one ``TestCase`` would override the other."""
        ancestry, name = self._project.ancestry(cls), cls.node.name
        bases = _framework_names(ancestry)
        yield KeepRule(bases, f"{name} also derives from torch's {{}}", bases)
        if _uses_derived(ancestry, "TestCase"):
            yield KeepRule(bases, f"{name} also derives from the TestCase of dynamo or inductor")
        if not bases:
            return
        for node in (each.node for each in ancestry if isinstance(each, ProjectClass)):
            if member := _first_member(node, names.BASE_MEMBERS):
                yield KeepRule(bases, f"{name} uses {member}, which devtest's classes lack")

    def _same_tests(self) -> Iterator[KeepRule]:
        """Keep whatever would make tests appear that torch's framework leaves out."""
        for cause in hidden_tests(self._project, self._usage):
            reason = (
                f"devtest would report tests that are now left out: {cause}, and migrate again."
            )
            yield KeepRule(self._own_names, reason)
        instantiated = {name for name, generators in self._generators.items() if generators}
        for name in sorted(instantiated):
            for cls in self._project.resolve(self._module, name):
                if not isinstance(cls, ProjectClass):
                    continue
                if template := inherited_template(self._project, cls, instantiated):
                    reason = f"{name} inherits {template}, from which only devtest makes tests"
                    yield KeepRule(_framework_names(self._generators[name]), reason)

    def _skip_marks(self) -> Iterator[KeepRule]:
        """Keep a skip unless devtest generates or runs the test. Nothing else reads its marks."""
        for name in sorted(names.SKIPS & self._usage.mentions.keys()):
            targets = (p for node in self._usage.mentions[name] for p in self._targets_of(node))
            for target in dict.fromkeys(targets):
                readers = self._mark_readers(target) if isinstance(target, ast.ClassDef) else None
                reason = f"devtest neither generates nor runs {target.name}, so it cannot skip it"
                yield KeepRule([(self._module, name)], reason, readers)

    def _targets_of(self, mention: ast.expr) -> Iterator[Definition]:
        """Yield each class whose tests a skip may apply to. Outside a test, yield the function."""
        module = self._module
        inner: ast.AST = mention
        for outer in module.ancestors(mention):
            if isinstance(outer, ast.keyword) and outer.arg in ("decorators", "skips"):
                return  # Whoever generates the test applies these.
            if isinstance(outer, ast.ClassDef):
                yield outer
                return
            if isinstance(outer, FUNCTIONS):
                scope = module.scope_of(outer)
                if inner in outer.decorator_list and isinstance(scope, ast.ClassDef):
                    yield scope if is_test(outer) or self._generators[scope.name] else outer
                else:
                    yield outer
                return
            inner = outer
        # The skip is stored in a variable, so any test of the file may use it.
        yield from (cls.node for cls in self._classes if any(map(is_test, cls.node.body)))
        yield from filter(is_test, module.source.tree.body)

    def _mark_readers(self, node: ast.ClassDef) -> list[NameInFile] | None:
        """Return the names that must migrate for a class's marks to work.

        Return None if the marks would not work whatever is migrated.
        """
        cls = ProjectClass(self._module, node)
        if generators := self._generators[node.name]:
            return _framework_names(generators)
        ancestry = self._project.ancestry(cls)
        if any(_can_be_devtest(base, names.BASE_CLASSES) for base in ancestry):
            return _framework_names(ancestry)
        subclasses = [c for c in self._classes if c != cls and cls in self._project.ancestry(c)]
        readers = [self._mark_readers(subclass.node) for subclass in subclasses if not node.bases]
        if not readers or None in readers:
            return None
        return [key for group in readers for key in group or ()]

    @functools.cached_property
    def _generators(self) -> dict[str, list[Resolved]]:
        """Each ``instantiate_device_type_tests`` that is called on a class, by the class's name."""
        found: dict[str, list[Resolved]] = defaultdict(list)
        for call in self._module.nodes_of(ast.Call):
            if call.args and isinstance(first := call.args[0], ast.Name):
                for definition in self._project.resolve(self._module, *dotted_names(call.func)):
                    if _can_be_devtest(definition, {"instantiate_device_type_tests"}):
                        found[first.id].append(definition)
        return found


def _names_of(
    usages: Iterable[FrameworkUsage], family: Collection[str] | None = None
) -> list[NameInFile]:
    """Return the names that some files use, or only those in ``family``."""
    found = ((usage.module, used.name) for usage in usages for used in usage.used_names)
    return [key for key in found if family is None or key[1] in family]


def _generators_in_functions(usage: FrameworkUsage) -> Iterator[NameInFile]:
    """Yield the generators that a helper may apply to the classes of the files that import it."""
    module = usage.module
    for name in names.GENERATORS & usage.mentions.keys():
        if any(isinstance(module.scope_of(node), FUNCTIONS) for node in usage.mentions[name]):
            yield module, name


def _framework_names(definitions: Iterable[Resolved]) -> list[NameInFile]:
    return [(each.module, each.name) for each in definitions if comes_from(each, FRAMEWORK)]


def _can_be_devtest(definition: Resolved, among: Collection[str]) -> bool:
    """Return whether this comes from devtest or a replaced module, with a name in ``among``."""
    return comes_from(definition, "devtest", *names.REPLACED) and definition.name in among


def _uses_derived(definitions: Iterable[Resolved], name: str) -> bool:
    """Return whether one of ``definitions`` is ``name`` from dynamo's or inductor's test module."""
    derived = [f"{module}.{name}" for module in DERIVED_MODULES]
    return any(isinstance(each, ExternalName) and each.dotted in derived for each in definitions)


def _first_member(tree: ast.AST, members: Collection[str]) -> str | None:
    """Return the first of ``members`` that is used, overridden or set anywhere in ``tree``."""
    for node in ast.walk(tree):
        match node:
            case ast.Attribute(attr=name) | ast.FunctionDef(name) | ast.Assign([ast.Name(name)]):
                if name in members:
                    return name
    return None
