"""The values that a parameter is meant to take, from its annotation or from the reference's code.

No rule derives ``"reflect"`` from ``"zeros"``, or a norm's order of infinity from 2. But code that
handles such a value compares the parameter with it.
"""

import ast
import contextlib
import functools
import inspect
import linecache
import types
import typing
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from devtest.opcheck.refusals import is_library

Choice = str | int | float

USUAL_CHOICES = {"reduction": ("none", "sum", "mean"), "approximate": ("none", "tanh")}
"""The strings that torch's functions take for the parameters of these names."""

_IN_PLACE_OF_NONE = {float: (0.5, 3.0), int: (2, 5)}
_MAX_FUNCTIONS = 20
_MAX_CHOICES = 8
_EQUALITIES = (ast.Eq, ast.NotEq, ast.In, ast.NotIn)


def annotated_choices(parameter: inspect.Parameter) -> tuple[Choice, ...]:
    """Return the members of a ``Literal``, or some numbers for an optional one that is None."""
    annotation = parameter.annotation
    members = typing.get_args(annotation)
    if typing.get_origin(annotation) is typing.Literal:
        return members
    if parameter.default is not None:
        return ()
    for kind, values in _IN_PLACE_OF_NONE.items():
        name = kind.__name__
        if annotation in (kind, kind | None, f"{name} | None", f"Optional[{name}]"):
            return values
    return ()


def compared_constants(functions: Iterable[Any]) -> dict[str, tuple[Choice, ...]]:
    """Return, by name, what these functions and those that they use compare a variable with."""
    found: dict[str, dict[Choice, None]] = defaultdict(dict)
    pending = [getattr(each, "forward", each) for each in functions]
    seen: set[types.FunctionType] = set()
    while pending and len(seen) < _MAX_FUNCTIONS:
        function = getattr(pending[0], "__func__", pending[0])
        del pending[0]
        if not isinstance(function, types.FunctionType) or function in seen:
            continue
        seen.add(function)
        pending.append(getattr(function, "__wrapped__", None))
        if is_library(function.__globals__.get("__name__", "")):
            continue
        scope = _variables_used_by(function)
        pending += scope.values()
        for name, node in _comparisons(function.__code__):
            found[name] |= dict.fromkeys(_constants(node, scope))
    return {name: tuple(values)[:_MAX_CHOICES] for name, values in found.items() if values}


def _variables_used_by(function: types.FunctionType) -> dict[str, Any]:
    with contextlib.suppress(ValueError):  # A variable of an enclosing function has no value yet.
        used = inspect.getclosurevars(function)
        return {**used.globals, **used.nonlocals}
    return {}


def _comparisons(code: types.CodeType) -> Iterator[tuple[str, ast.expr]]:
    """Yield the name and the other side of each ``==``, ``in``, ``case`` and lookup by key."""
    lines = {line for _, _, line in code.co_lines()}
    for node in _nodes_of("".join(linecache.getlines(code.co_filename))):
        if getattr(node, "lineno", 0) not in lines:
            continue
        match node:
            case ast.Compare(ast.Name(name), [test], [other]) if isinstance(test, _EQUALITIES):
                yield name, other
            case ast.Subscript(ast.Dict() | ast.Name() as table, ast.Name(name)):
                yield name, ast.Starred(table)
            case ast.Match(ast.Name(name), cases):
                patterns = (each for case in cases for each in ast.walk(case.pattern))
                yield from ((name, x.value) for x in patterns if isinstance(x, ast.MatchValue))


@functools.lru_cache(maxsize=8)
def _nodes_of(source: str) -> list[ast.AST]:
    try:
        nodes = ast.walk(ast.parse(source))
    except SyntaxError:  # The file has changed since it was imported.
        return []
    return [node for node in nodes if isinstance(node, ast.Compare | ast.Subscript | ast.Match)]


def _constants(node: ast.expr | None, scope: Mapping[str, Any]) -> Iterator[Choice]:
    """Yield the numbers and strings that an expression names. A starred one is a table."""
    value: Any = None
    match node:
        case ast.Tuple(items) | ast.List(items) | ast.Set(items):
            yield from (x for item in items for x in _constants(item, scope))
        case ast.Starred(ast.Dict(keys)):
            yield from (x for key in keys for x in _constants(key, scope))
        case ast.Starred(ast.Name(name)) if isinstance(scope.get(name), dict):
            value = scope[name]
        case ast.UnaryOp(ast.USub(), operand):
            yield from (-x for x in _constants(operand, scope) if not isinstance(x, str))
        case ast.Attribute(attr="inf") | ast.Call(ast.Name("float"), [ast.Constant("inf")]):
            value = float("inf")
        case ast.Constant(constant):
            value = constant
        case ast.Name(name):
            value = scope.get(name)
    values = value if isinstance(value, tuple | list | dict) else [value]
    if isinstance(value, set | frozenset):
        values = sorted(value, key=repr)  # The order of a set of strings differs between runs.
    yield from (each for each in values if type(each) in (str, int, float))
