"""Finding tests that torch's framework silently leaves out, and that devtest would run or report.

Migrating such a file would change which tests it has, so it stays until the cause is removed.
"""

import ast
from collections.abc import Iterator

from devtest._base.introspection import FUNCTIONS, names_read_in
from devtest.migrate import names
from devtest.migrate.project import Project, ProjectClass, comes_from
from devtest.migrate.source import FrameworkUsage, ParsedModule, dotted_names

_TEMPLATE_PARAMETERS = frozenset({"device", "devices", "dtype", "op"})


def hidden_tests(project: Project, usage: FrameworkUsage) -> Iterator[str]:
    """Yield a description of each cause in a file, with its remedy."""
    module = usage.module
    for mention in usage.mentions.get("NoTest", ()):
        yield f"line {mention.lineno} uses NoTest. Use unittest.skipIf on the classes"
    classes = [node for node in module.source.tree.body if isinstance(node, ast.ClassDef)]
    yield from _replaced(module.source.tree.body)
    for node in classes:
        yield from _replaced(node.body)
        yield from _nested(node)
        factories = (x.func if isinstance(x, ast.Call) else x for x in node.decorator_list)
        for name in (name for factory in factories for name in dotted_names(factory)):
            if _wraps_only_functions(project, module, name):
                yield f"@{name} turns {node.name} into a function. Put it on each test"


def _wraps_only_functions(project: Project, module: ParsedModule, decorator: str) -> bool:
    """Return whether a decorator, torch's or the project's, makes a function of what it gets."""
    for each in project.resolve(module, decorator):
        if comes_from(each, names.FRAMEWORK):
            return each.name in names.FUNCTION_WRAPPERS
    name, graph = decorator.rpartition(".")[2], project.graph
    for path in (module.path, *graph.imports_of(module.path)):
        home = project.module_at(path) if f"def {name}(".encode() in graph.content(path) else None
        for function in home.source.tree.body if home else ():
            if isinstance(function, ast.FunctionDef) and function.name == name:
                return _makes_a_wrapper(function)
    return False


def _makes_a_wrapper(decorator: ast.FunctionDef) -> bool:
    """Return whether a decorator uses ``functools.wraps``, with no sign of handling a class."""
    nodes = list(ast.walk(decorator))
    words = names_read_in([decorator]) | {x.attr for x in nodes if isinstance(x, ast.Attribute)}
    makes_a_class = any(isinstance(node, ast.ClassDef) for node in nodes)
    return "wraps" in words and not (makes_a_class or words & {"isclass", "setattr", "type"})


def _replaced(body: list[ast.stmt]) -> Iterator[str]:
    """Find a test, or a class with tests, whose name is used again before anything reads it."""
    last: dict[str, int] = {}
    for index, node in enumerate(body):
        if isinstance(node, (ast.ClassDef, *FUNCTIONS)):
            earlier = last.pop(node.name, None)
            if earlier is not None and node.name not in names_read_in(body[earlier : index + 1]):
                yield f"line {node.lineno} defines {node.name} again. Rename one of the two"
            if tests_in(node) if isinstance(node, ast.ClassDef) else is_test(node):
                last[node.name] = index


def _nested(cls: ast.ClassDef) -> Iterator[str]:
    for method in tests_in(cls).values():
        for name, inner in tests_in(method).items():
            takes_self = [each.arg for each in inner.args.args[:1]] == ["self"]
            if takes_self and not inner.decorator_list and name not in names_read_in([method]):
                yield f"line {inner.lineno} defines {name} inside another test. Unindent it"


def inherited_template(project: Project, cls: ProjectClass, instantiated: set[str]) -> str | None:
    """Name a template that a class inherits. torch's generator expands only a class's own."""
    own = tests_in(cls.node)
    if own and _is_replaced_by_subclass(cls):
        return f"{min(own)} through its decorator"
    for base in project.ancestry(cls)[1:]:
        if isinstance(base, ProjectClass) and base.node.name != cls.node.name:
            for name, test in tests_in(base.node).items():
                has_parameters = _TEMPLATE_PARAMETERS.intersection(x.arg for x in test.args.args)
                if name not in own and (has_parameters or base.node.name in instantiated):
                    return name
    return None


def _is_replaced_by_subclass(cls: ProjectClass) -> bool:
    """Return whether a decorator from the same file may return a subclass of the class."""
    decorators = {name for each in cls.node.decorator_list for name in dotted_names(each)}
    for function in cls.module.source.tree.body:
        if isinstance(function, ast.FunctionDef) and function.name in decorators:
            classes = (node for node in ast.walk(function) if isinstance(node, ast.ClassDef))
            bases = {name for node in classes for base in node.bases for name in dotted_names(base)}
            return any(parameter.arg in bases for parameter in function.args.args)
    return False


def tests_in(owner: ast.ClassDef | ast.FunctionDef) -> dict[str, ast.FunctionDef]:
    return {x.name: x for x in owner.body if isinstance(x, ast.FunctionDef) and is_test(x)}


def is_test(node: ast.AST) -> bool:
    return isinstance(node, FUNCTIONS) and node.name.startswith("test")
