"""A file of a problem, which can be run with other values in place of its integer constants.

The constants are replaced in the syntax tree. So whatever the file derives from them stays right,
such as a bias's shape or the bound of ``randint``, and nothing is allocated at the original size.
"""

import ast
import operator
import os
import sys
import types
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

_INPUT_FUNCTIONS = ("get_inputs", "get_init_inputs")
_OPERATORS: dict[type, Callable[[int, int], int]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
    ast.Pow: operator.pow,
    ast.LShift: operator.lshift,
}
_MAX_EXPONENT = 64


class ProblemFile:
    """A reference or a candidate. Making one parses the file, and runs none of it.

    Attributes:
        constants: The integer constants of the module's assignments, of ``get_inputs`` and of
            ``get_init_inputs``. One is named after its variable, as ``batch_size`` is, or else
            after its place, as ``input_shape[1]`` and ``get_inputs[0]`` are.
    """

    def __init__(self, path: str | os.PathLike[str], module_name: str) -> None:
        self.path, self._module_name = os.path.abspath(path), module_name
        self._source = Path(path).read_bytes()  # Python itself decodes it, as for an import.
        self.constants = {name: _value_of(node) or 0 for name, node in _constants_in(self._parse())}

    def run(self, values: Mapping[str, int]) -> types.ModuleType:
        """Run the file as a new module, with ``values`` for some of its constants."""
        tree = self._parse()
        changes = {node: values[name] for name, node in _constants_in(tree) if name in values}
        _Replacer(changes).visit(tree)
        code = compile(tree, self.path, "exec", dont_inherit=True)
        module = sys.modules[self._module_name] = types.ModuleType(self._module_name)
        module.__file__ = self.path
        if (folder := os.path.dirname(self.path)) not in sys.path:
            sys.path.append(folder)  # At the end, so that a neighbour cannot shadow a package.
        exec(code, vars(module))
        return module

    def _parse(self) -> ast.Module:
        # Unlike ast.parse, this adds no frame to the traceback of a syntax error.
        tree = compile(self._source, self.path, "exec", ast.PyCF_ONLY_AST, dont_inherit=True)
        assert isinstance(tree, ast.Module)
        return tree


class _Replacer(ast.NodeTransformer):
    def __init__(self, changes: Mapping[ast.expr, int]) -> None:
        self._changes = changes

    def visit(self, node: ast.AST) -> ast.AST:
        if isinstance(node, ast.expr) and node in self._changes:
            return ast.copy_location(ast.Constant(self._changes[node]), node)
        return self.generic_visit(node)


def _constants_in(tree: ast.Module) -> Iterator[tuple[str, ast.expr]]:
    """Yield each constant with a unique name. A name that is used again gets a suffix."""
    counts: Counter[str] = Counter()
    for statement in tree.body:
        for name, node in _constants_of_statement(statement):
            counts[name] += 1
            yield (name if counts[name] == 1 else f"{name}#{counts[name]}"), node


def _constants_of_statement(statement: ast.stmt) -> Iterator[tuple[str, ast.expr]]:
    match statement:
        case ast.Assign([target, *_], value) | ast.AnnAssign(target, _, ast.expr() as value):
            yield from _constants_of_assignment(target, value)
        case ast.FunctionDef(name) if name in _INPUT_FUNCTIONS:
            yield from _numbered(name, statement)


def _constants_of_assignment(target: ast.expr, value: ast.expr) -> Iterator[tuple[str, ast.expr]]:
    match target, value:
        case ast.Tuple(targets), ast.Tuple(values) if len(targets) == len(values):
            for pair in zip(targets, values, strict=True):
                yield from _constants_of_assignment(*pair)
        case _ if _value_of(value) is not None:
            yield ast.unparse(target), value
        case _:
            yield from _numbered(ast.unparse(target), value)


def _numbered(name: str, node: ast.AST) -> Iterator[tuple[str, ast.expr]]:
    return ((f"{name}[{index}]", found) for index, found in enumerate(_constants_under(node)))


def _constants_under(node: ast.AST) -> Iterator[ast.expr]:
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.expr) and _value_of(child) is not None:
            yield child
        else:
            yield from _constants_under(child)


def _value_of(node: ast.expr) -> int | None:
    """Return the value of an integer literal, or of arithmetic on them, such as ``1024 * 4``."""
    if isinstance(node, ast.Constant):
        return node.value if type(node.value) is int else None
    if not (isinstance(node, ast.BinOp) and type(node.op) in _OPERATORS):
        return None
    left, right = _value_of(node.left), _value_of(node.right)
    if left is None or right is None or right <= 0:
        return None
    if isinstance(node.op, ast.Pow | ast.LShift) and right > _MAX_EXPONENT:
        return None
    return _OPERATORS[type(node.op)](left, right)
