"""What a kernel's expressions and statements mean. The code from ``rewriter`` calls these.

The rules are those of Triton's compiler. The operators have the names of their classes in ``ast``.
"""

import builtins
import functools
import inspect
import operator
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import triton
import triton.language as tl
from triton.language.extra import cuda as cuda_extra
from triton.runtime import interpreter
from triton.runtime.jit import BoundConstexprFunction, ConstexprFunction, JITFunction

from devtest.sim.triton import reductions, reports
from devtest.sim.triton.autotune import StaticAssertFailure
from devtest.sim.triton.builder import Value, builder
from devtest.sim.triton.call_cache import (
    Function,
    cached,
    like,
    note_data_dependence,
    unwrap,
    wrap,
)
from devtest.sim.triton.rewriter import nested_code, rewrite

_Tensor = tl.tensor
_KERNEL_TYPES = (JITFunction, interpreter.InterpretedFunction)
_PLACEHOLDER_MODULE = "triton.language.extra.libdevice"

make_slice = slice


def _undo_interpreter_patches() -> None:
    """Restore the built-ins that an earlier launch on the plain interpreter has left replaced."""
    for name, member in list(vars(tl.core).items()):
        patch = getattr(member, "func", member)
        if isinstance(patch, types.FunctionType) and patch.__module__ == interpreter.__name__:
            original = (patch.__kwdefaults__ or {}).get("member")
            setattr(tl.core, name, original or getattr(tl, name))


_undo_interpreter_patches()


# Functions


def jit_function(kernel: Any) -> Any:
    """Return a kernel as a ``JITFunction``, which has its source and its parameters."""
    if isinstance(kernel, JITFunction):
        return kernel
    if "_devtest_jit" not in vars(kernel):
        kernel._devtest_jit = JITFunction(kernel.fn, **kernel.kwargs)
    return kernel._devtest_jit


def resolve(callee: Any) -> Any:
    """Return the Python function that does the work of something that a kernel calls."""
    if isinstance(callee, _KERNEL_TYPES):
        return _resolve_kernel(jit_function(callee))
    if isinstance(callee, tl.constexpr):
        return resolve(callee.value)
    if (function := _functions.get(id(callee))) is None:
        if (function := _adapt(callee)) is callee or hasattr(callee, "__self__"):
            return function
        _functions[id(callee)] = function
        _kept_alive.append(callee)
    return function


def _resolve_kernel(kernel: Any) -> Any:
    source, function = vars(kernel).get("_devtest_rewritten", (None, None))
    if source is not kernel._src:
        function = rewrite(kernel, sys.modules[__name__])
        if kernel.fn.__module__.startswith("triton.language."):
            function = cached(function, is_builtin=False)
        else:
            reports.register_code(nested_code(function.__code__), kernel)
        kernel._devtest_rewritten = kernel._src, function
    return function


def _adapt(callee: Any) -> Any:
    if getattr(callee, "__module__", None) == _PLACEHOLDER_MODULE:
        return resolve(getattr(cuda_extra.libdevice, callee.__name__))
    if isinstance(callee, BoundConstexprFunction):
        return functools.partial(resolve(callee.__func__), callee.__self__)
    if isinstance(callee, ConstexprFunction):
        return lambda *args, **kwargs: unwrap(callee(*map(wrap, args), **kwargs))
    if not tl.core.is_builtin(callee):
        return callee
    if isinstance(callee, types.MethodType):
        return functools.partial(resolve(callee.__func__), callee.__self__)
    parameters = inspect.signature(callee).parameters
    if "_generator" in parameters:
        callee = functools.partial(callee, _generator=_GENERATOR)
    return cached(callee) if "_semantic" in parameters else callee


def _call_from_builtin(kernel: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    return wrap(resolve(kernel)(*unwrap(args), **{k: unwrap(v) for k, v in kwargs.items()}))


_GENERATOR = types.SimpleNamespace(call_JitFunction=_call_from_builtin)


def attribute(owner: Any, name: str) -> Any:
    if isinstance(owner, tl.constexpr):
        owner = unwrap(owner)
    if name == "T" and isinstance(owner, _Tensor):
        return _permute(owner, 1, 0)
    if name in ("value", "type", "values") and not hasattr(owner, name):
        owner = wrap(owner) if isinstance(owner, tuple) else tl.constexpr(owner)
    return unwrap(getattr(owner, name))


def method(owner: Any, name: str) -> Any:
    if isinstance(owner, tl.constexpr):
        owner = unwrap(owner)
    if isinstance(owner, tl.core.base_value):
        member = getattr(type(owner), name, None)
        if tl.core.is_builtin(member) or isinstance(member, _KERNEL_TYPES):
            return functools.partial(resolve(member), owner)
    return resolve(getattr(owner, name))


# Operators


def _binary(name: str, reflected_name: str = "") -> Function:
    forward_name, reflected_name = f"__{name}__", f"__{reflected_name or 'r' + name}__"
    forward, reflected = (cached(getattr(_Tensor, n)) for n in (forward_name, reflected_name))
    on_constants = getattr(operator, forward_name)

    def apply(lhs: Any, rhs: Any) -> Any:
        if isinstance(lhs, _Tensor):
            return forward(lhs, rhs)
        if isinstance(lhs, tl.core.base_value):
            return method(lhs, forward_name)(rhs)
        return reflected(rhs, lhs) if isinstance(rhs, _Tensor) else on_constants(lhs, rhs)

    return apply


def _unary(name: str) -> Function:
    on_tensor, on_constant = cached(getattr(_Tensor, name)), getattr(operator, name)
    return lambda value: on_tensor(value) if isinstance(value, _Tensor) else on_constant(value)


def _logical(name: str, decisive: bool) -> Function:
    """``and`` or ``or``. They work on each element, and only a constant ends them early."""
    combine = cached(getattr(_Tensor, name))

    def apply(*operands: Callable[[], Any]) -> Any:
        tensors = []
        for operand in operands:
            if isinstance(value := operand(), _Tensor):
                tensors.append(value)
            elif bool(value) is decisive:
                return value
        return functools.reduce(combine, tensors) if tensors else value

    return apply


Add, Sub, Mult, Div = map(_binary, ("add", "sub", "mul", "truediv"))
FloorDiv, Mod, LShift, RShift = map(_binary, ("floordiv", "mod", "lshift", "rshift"))
BitAnd, BitOr, BitXor = map(_binary, ("and", "or", "xor"))
Lt, LtE, Gt, GtE = map(_binary, ("lt", "le", "gt", "ge"), ("gt", "ge", "lt", "le"))
Eq, NotEq = _binary("eq", "eq"), _binary("ne", "ne")
USub, Invert, Not = map(_unary, ("__neg__", "__invert__", "__not__"))
And, Or = _logical("logical_and", False), _logical("logical_or", True)

_to_tensor, _permute = cached(tl.core.to_tensor), cached(tl.core.permute)
_cast, _index = cached(tl.core.cast), cached(_Tensor.__getitem__)
_device_assert = cached(tl.core.device_assert)


def subscript(owner: Any, index: Any) -> Any:
    if isinstance(owner, _Tensor):
        return _index(owner, index)
    return unwrap(method(owner, "__getitem__")(index))


# Statements


def assign(value: Any) -> Any:
    """A number that is assigned to a variable becomes a tensor."""
    if isinstance(value, _Tensor):
        return value
    if isinstance(value, int | float):
        return _to_tensor(value)
    if isinstance(value, tuple):
        items = map(assign, value)
        return value._make(items) if hasattr(value, "_make") else tuple(items)
    return value


def truth(condition: Any) -> bool:
    if not isinstance(condition, _Tensor):
        return bool(condition)
    if condition.handle.data.size != 1:
        raise reductions.AmbiguousCondition(
            "Boolean value of Tensor with more than one value is ambiguous"
        )
    note_data_dependence()
    if condition.dtype.name != "int1":
        condition = _cast(condition, tl.int1)
    return bool(condition.handle.data.item())


def choose(condition: Any, if_true: Callable[[], Any], if_false: Callable[[], Any]) -> Any:
    value = if_true() if truth(condition) else if_false()
    return assign(value) if isinstance(condition, _Tensor) else value


def is_dynamic(condition: Any, was_dynamic: bool) -> bool:
    return was_dynamic or isinstance(condition, _Tensor)


def returned(value: Any, is_dynamic: bool) -> Any:
    return assign(value) if is_dynamic else value


def loop_condition(condition: Any) -> bool:
    """Evaluate the condition of a ``while``. A loop that waits for another program lets it run."""
    continues = truth(condition)
    builder.memory.watch_loop(sys._getframe(1), continues)
    return continues


def device_assert(condition: Any, message: str) -> None:
    if builder.options.debug:
        _device_assert(condition, message)


def discard_atomic_result(result: Any) -> None:
    builder.memory.discard_atomic_result()


# Functions that the compiler implements itself, or that need a compiler's builder


def _bounds(first: Any, second: Any, step: Any) -> tuple[Any, Any, Any]:
    start, end = (0, first) if second is None else (first, second)
    return start, end, 1 if step is None else step


def _static_range(arg1: Any, arg2: Any = None, step: Any = None) -> range:
    return range(*_bounds(arg1, arg2, step))


def _range(arg1: Any, arg2: Any = None, step: Any = None, *_: Any, **hints: Any) -> Iterator[Any]:
    """Return the values of a loop's variable, which is a tensor of the bounds' common type."""
    note_data_dependence()
    bounds = [_to_tensor(each) for each in _bounds(arg1, arg2, step)]
    if any(each.handle.data.size != 1 for each in bounds):
        raise reductions.AmbiguousCondition("For loop bounds and step must all be scalars")
    if not all(each.dtype.is_int() for each in bounds):
        found = ", ".join(str(each.dtype) for each in bounds)
        raise TypeError(f"For loop bounds and step must all be ints, are ({found})")
    template = _loop_variable(*bounds)
    start, end, stride = (int(each.handle.data.item()) for each in bounds)
    if stride < 0 and isinstance(step, _Tensor):
        return iter(())  # The compiler reverses a loop only for a constant step.
    dtype, numpy_dtype = template.dtype, template.handle.data.dtype
    numbers = range(start, end, stride)
    return (like(template, Value(np.array([n], numpy_dtype), dtype)) for n in numbers)


@cached
def _loop_variable(*bounds: Any, _semantic: Any) -> Any:
    dtype = functools.reduce(_semantic.integer_promote_impl, (each.dtype for each in bounds))
    return _semantic.scalar_constant(0, dtype)


def _static_assert(cond: Any, msg: str = "") -> None:
    if isinstance(cond, _Tensor):
        raise TypeError("Assertion condition could not be determined at compile-time.")
    if not cond:
        raise StaticAssertFailure(msg)


def _extremum(on_constants: Function, on_tensors: Function) -> Function:
    def apply(*values: Any, **options: Any) -> Any:
        if not any(isinstance(value, _Tensor) for value in values):
            return on_constants(*values)
        return functools.reduce(functools.partial(resolve(on_tensors), **options), values)

    return apply


def _getattr(owner: Any, name: str, *default: Any) -> Any:
    return unwrap(getattr(owner, name, *default))


def _isinstance(value: Any, kind: Any) -> bool:
    return isinstance(value, kind) or isinstance(wrap(value), kind)


def _print(*values: Any, **options: Any) -> None:
    if not builder.memory.is_repetition:
        print(*values, **options)


def _static_print(*values: Any, **options: Any) -> None:
    note_data_dependence()
    if not any(builder.memory.programs.current.ids):
        _print(*(v.type if isinstance(v, _Tensor) else v for v in values), **options)


def _dot(
    input: Any,
    other: Any,
    acc: Any = None,
    input_precision: Any = None,
    allow_tf32: Any = None,
    *args: Any,
    **options: Any,
) -> Any:
    """Use TF32 only on request, as the simulator does not round torch's products to it either."""
    is_chosen = unwrap(input_precision) is not None or unwrap(allow_tf32) is not None
    if not (is_chosen or triton.knobs.language.fp32_default):
        input_precision = "ieee"
    precision = unwrap(input_precision), unwrap(allow_tf32)
    return tl.core.dot(input, other, acc, *precision, *args, **options)


def _with_callback(function: Function) -> Function:
    return cached(functools.partial(function, resolve))


def _unchanged(input: Any, *hints: Any, **options: Any) -> Any:
    return input


_REPLACEMENTS: list[tuple[Any, Function]] = [
    *((loop, _range) for loop in (builtins.range, tl.range)),
    *((hint, _unchanged) for hint in (tl.multiple_of, tl.max_contiguous, tl.max_constancy)),
    *((each, _with_callback(reductions.reduce)) for each in (tl.reduce, _Tensor.reduce)),
    (tl.associative_scan, _with_callback(reductions.scan)),
    (_Tensor.associative_scan, _with_callback(reductions.scan)),
    (tl.core._reduce_with_indices, _with_callback(reductions.reduce_with_indices)),
    (tl.core.map_elementwise, _with_callback(reductions.map_elementwise)),
    (tl.condition, _unchanged),
    (tl.constexpr, unwrap),
    (tl.tuple, lambda args, type=None: tuple(args)),
    (tl.static_range, _static_range),
    (tl.static_assert, _static_assert),
    (tl.static_print, _static_print),
    (tl.dot, cached(_dot)),
    *((each, lambda: None) for each in (cuda_extra.gdc_wait, cuda_extra.gdc_launch_dependents)),
    (builtins.print, _print),
    (builtins.getattr, _getattr),
    (builtins.isinstance, _isinstance),
    (builtins.min, _extremum(min, tl.minimum)),
    (builtins.max, _extremum(max, tl.maximum)),
]
_functions = {id(callee): function for callee, function in _REPLACEMENTS}
_kept_alive: list[Any] = []
