"""Rewriting a kernel's source, so that Python runs it as the compiler would.

Each operator, call, assignment and condition becomes a call of a function in ``frontend``. Triton's
own rewriter handles only assignments, and patches ``triton.language`` around every call for the
rest. That is slow, and misses names that were imported from there. The code keeps its file and
line numbers.
"""

import ast
import builtins
import collections
import copy
import re
import types
from collections.abc import Iterator
from typing import Any

_FRONTEND = "_devtest_frontend"
_FUNCTION = "_devtest_function"
_CONDITION, _IS_DYNAMIC = "_devtest_condition", "_devtest_is_dynamic"
_ATOMIC = re.compile(r"(.*\.)?atomic_(add|and|cas|load|max|min|or|xchg|xor)")
_UNCHANGED_OPERATORS = (ast.Is, ast.IsNot, ast.In, ast.NotIn, ast.UAdd, ast.MatMult, ast.Pow)


def rewrite(kernel: Any, frontend: types.ModuleType) -> types.FunctionType:
    """Return a Python function that does what a ``JITFunction`` does."""
    original, definition = kernel.fn, kernel.parse().body[0]
    _move_to_its_place(definition, kernel)
    definition.name, definition.decorator_list, definition.returns = _FUNCTION, [], None
    arguments = definition.args
    parameters = [node for node in ast.walk(arguments) if isinstance(node, ast.arg)]
    for parameter in parameters:
        parameter.annotation = None
    names = [node for node in ast.walk(definition) if isinstance(node, ast.Name)]
    passed = {parameter.arg for parameter in parameters}
    assigned = {node.id for node in names if isinstance(node.ctx, ast.Store)} - passed
    # Until it is assigned, a variable has the value of the global, as in `max = max(a, b)`.
    outer = collections.ChainMap(original.__globals__, vars(builtins))
    initial = {name: outer[name] for name in assigned if name in outer} | {_IS_DYNAMIC: False}
    arguments.kwonlyargs += map(ast.arg, initial)
    arguments.defaults, arguments.kw_defaults = [], [None] * len(arguments.kwonlyargs)
    _KernelTransformer(passed | assigned).generic_visit(definition)

    # An enclosing function makes these names closure variables.
    cells = dict(zip(original.__code__.co_freevars, original.__closure__ or (), strict=True))
    cells[_FRONTEND] = types.CellType(frontend)
    module: Any = ast.parse(f"def enclosing({', '.join(cells)}): pass")
    module.body[0].body = [definition]
    compiled = compile(ast.fix_missing_locations(module), original.__code__.co_filename, "exec")
    code = next(code for code in nested_code(compiled) if code.co_name == _FUNCTION)
    code = code.replace(co_name=original.__name__, co_qualname=original.__qualname__)
    closure = tuple(cells[name] for name in code.co_freevars)
    function = types.FunctionType(code, original.__globals__, closure=closure)
    function.__defaults__ = frontend.unwrap(original.__defaults__)
    keywords = initial | (original.__kwdefaults__ or {})
    function.__kwdefaults__ = {name: frontend.unwrap(value) for name, value in keywords.items()}
    return function


def nested_code(code: types.CodeType) -> Iterator[types.CodeType]:
    """Yield a code object and all that are defined inside it."""
    yield code
    for value in code.co_consts:
        if isinstance(value, types.CodeType):
            yield from nested_code(value)


def definition_line(kernel: Any) -> int:
    """Return the line of the ``def``, at which ``kernel.src`` starts."""
    starts = (line.lstrip().startswith("def ") for line in kernel.raw_src)
    return int(kernel.starting_line_number) + list(starts).index(True)


def _move_to_its_place(definition: ast.AST, kernel: Any) -> None:
    ast.increment_lineno(definition, definition_line(kernel) - 1)
    indent = len(kernel.raw_src[0]) - len(kernel.raw_src[0].lstrip())
    for node in ast.walk(definition):
        for field in ("col_offset", "end_col_offset"):
            if hasattr(node, field):
                setattr(node, field, getattr(node, field) + indent)


def _call(place: ast.AST, name: str, *args: ast.expr) -> ast.expr:
    function = ast.Attribute(ast.Name(_FRONTEND, ast.Load()), name, ast.Load())
    call = ast.copy_location(ast.Call(function, list(args), []), place)
    # Python gives a method call the line on which its name ends.
    ast.copy_location(function, place)
    function.end_lineno, function.end_col_offset = function.lineno, function.col_offset
    return call


def _lazy(value: ast.expr) -> ast.expr:
    return ast.copy_location(
        ast.Lambda(ast.arguments([], [], None, [], [], None, []), value), value
    )


def _is_constexpr(annotation: ast.expr) -> bool:
    return ast.unparse(annotation).endswith("constexpr")


class _KernelTransformer(ast.NodeTransformer):
    def __init__(self, local_names: set[str]) -> None:
        self._local_names = local_names
        self._declared_constexpr: set[str] = set()

    # Expressions

    def visit_Name(self, node: ast.Name) -> ast.expr:
        return node if node.id in self._local_names else _call(node, "unwrap", node)

    def visit_List(self, node: ast.List) -> ast.expr:
        return ast.copy_location(ast.Tuple(list(map(self.visit, node.elts)), node.ctx), node)

    def visit_ListComp(self, node: ast.ListComp) -> ast.expr:
        self.generic_visit(node)
        return _call(node, "unwrap", node)

    def _owner(self, node: ast.expr) -> ast.expr:
        """Visit an expression whose consumer unwraps it anyway."""
        return node if isinstance(node, ast.Name) else self.visit(node)

    def visit_Attribute(self, node: ast.Attribute) -> ast.expr:
        if not isinstance(node.ctx, ast.Load):
            return node
        return _call(node, "attribute", self._owner(node.value), ast.Constant(node.attr))

    def visit_Subscript(self, node: ast.Subscript) -> ast.expr:
        if not isinstance(node.ctx, ast.Load):
            return node
        return _call(node, "subscript", self.visit(node.value), self.visit(node.slice))

    def visit_Slice(self, node: ast.Slice) -> ast.expr:
        parts = (node.lower, node.upper, node.step)
        return _call(node, "make_slice", *(self.visit(p or ast.Constant(None)) for p in parts))

    def visit_Call(self, node: ast.Call) -> ast.expr:
        callee = node.func
        if isinstance(callee, ast.Attribute):
            name = ast.Constant(callee.attr)
            node.func = _call(callee, "method", self._owner(callee.value), name)
        else:
            node.func = _call(callee, "resolve", self._owner(callee))
        node.args = list(map(self.visit, node.args))
        node.keywords = list(map(self.visit, node.keywords))
        return node

    def visit_BinOp(self, node: ast.BinOp) -> ast.expr:
        self.generic_visit(node)
        if isinstance(node.op, _UNCHANGED_OPERATORS):
            return node
        return _call(node, type(node.op).__name__, node.left, node.right)

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.expr:
        self.generic_visit(node)
        if isinstance(node.op, _UNCHANGED_OPERATORS):
            return node
        return _call(node, type(node.op).__name__, node.operand)

    def visit_Compare(self, node: ast.Compare) -> ast.expr:
        self.generic_visit(node)
        operands = [node.left, *node.comparators]
        comparisons = [
            ast.copy_location(ast.Compare(lhs, [op], [rhs]), node)
            if isinstance(op, _UNCHANGED_OPERATORS)
            else _call(node, type(op).__name__, lhs, rhs)
            for lhs, op, rhs in zip(operands, node.ops, node.comparators, strict=False)
        ]
        if len(comparisons) == 1:
            return comparisons[0]
        return _call(node, "And", *map(_lazy, comparisons))

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.expr:
        self.generic_visit(node)
        return _call(node, type(node.op).__name__, *map(_lazy, node.values))

    def visit_IfExp(self, node: ast.IfExp) -> ast.expr:
        self.generic_visit(node)
        return _call(node, "choose", node.test, _lazy(node.body), _lazy(node.orelse))

    def visit_NamedExpr(self, node: ast.NamedExpr) -> ast.expr:
        node.value = _call(node.value, "assign", self.visit(node.value))
        return node

    # Statements

    def visit_If(self, node: ast.If) -> ast.stmt | list[ast.stmt]:
        self.generic_visit(node)
        if any(isinstance(each, ast.Return) and each.value for each in ast.walk(node)):
            node.test = ast.NamedExpr(ast.Name(_CONDITION, ast.Store()), node.test)
            so_far = ast.Name(_IS_DYNAMIC, ast.Load())
            is_dynamic = _call(node, "is_dynamic", node.test, so_far)
            note = ast.copy_location(
                ast.Assign([ast.Name(_IS_DYNAMIC, ast.Store())], is_dynamic), node
            )
            node.test = _call(node, "truth", ast.Name(_CONDITION, ast.Load()))
            return [note, node]
        node.test = _call(node.test, "truth", node.test)
        return node

    def visit_Return(self, node: ast.Return) -> ast.stmt:
        """A constant becomes a tensor if a tensor has decided which ``return`` is reached."""
        if node.value:
            is_dynamic = ast.Name(_IS_DYNAMIC, ast.Load())
            node.value = _call(node.value, "returned", self.visit(node.value), is_dynamic)
        return node

    def visit_While(self, node: ast.While) -> ast.AST:
        self.generic_visit(node)
        node.test = _call(node.test, "loop_condition", node.test)
        return node

    def visit_Assign(self, node: ast.Assign) -> ast.stmt:
        node.value = self.visit(node.value)
        if getattr(node.targets[0], "id", None) not in self._declared_constexpr:
            node.value = _call(node.value, "assign", node.value)
        return node

    def visit_AugAssign(self, node: ast.AugAssign) -> ast.stmt:
        current = copy.copy(node.target)
        current.ctx = ast.Load()
        value = ast.copy_location(ast.BinOp(current, node.op, node.value), node)
        return self.visit_Assign(ast.copy_location(ast.Assign([node.target], value), node))

    def visit_AnnAssign(self, node: ast.AnnAssign) -> ast.stmt:
        if node.value is None:
            if _is_constexpr(node.annotation):
                self._declared_constexpr.add(ast.unparse(node.target))
            return ast.copy_location(ast.Pass(), node)
        assignment = ast.copy_location(ast.Assign([node.target], node.value), node)
        if not _is_constexpr(node.annotation):
            return self.visit_Assign(assignment)
        assignment.value = self.visit(node.value)
        return assignment

    def visit_Assert(self, node: ast.Assert) -> ast.stmt:
        self.generic_visit(node)
        call = _call(node, "device_assert", node.test, node.msg or ast.Constant(""))
        return ast.copy_location(ast.Expr(call), node)

    def visit_Expr(self, node: ast.Expr) -> ast.stmt:
        value = node.value
        is_atomic = isinstance(value, ast.Call) and _ATOMIC.fullmatch(ast.unparse(value.func))
        node.value = self.visit(value)
        if is_atomic:
            node.value = _call(node, "discard_atomic_result", node.value)
        return node
