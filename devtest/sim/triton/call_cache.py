"""Calling Triton's built-in functions, and repeating the calls without their type checking.

A function such as ``tl.load`` or ``+`` is part of a compiler. So the operations that it asks the
builder for depend only on its arguments' types and constants. They are recorded in the first call
with each signature, and later calls replay them, which is many times faster.

A kernel's code sees constants as plain Python values. A built-in gets and returns them as it does
in the compiler, as ``tl.constexpr`` and ``tl.tuple``.
"""

import copy
import functools
import operator
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import numpy as np
import triton.language as tl
from triton.language.semantic import TritonSemantic

from devtest.sim.triton.builder import builder, numbers_of

Function = Callable[..., Any]

_MAX_SIGNATURES = 2048
_BROADCASTS = ("create_splat", "create_broadcast")
_FOLDED_IF_CONSTANT = (
    *("get_", "create_make_range", "create_expand_dims", "create_reshape", "create_fp_"),
    *("create_si_to_fp", "create_ui_to_fp", "create_int_cast", *_BROADCASTS),
)
# NumPy broadcasts the operands of these by itself.
_ELEMENTWISE = (
    *("create_add", "create_sub", "create_mul", "create_sdiv", "create_srem", "create_select"),
    *("create_fadd", "create_fsub", "create_fmul", "create_fdiv", "create_fcmp", "create_icmp"),
    *("create_and", "create_or", "create_xor", "create_min", "create_max"),
)


class KernelTensor(tl.tensor):  # type: ignore[misc]
    """A tensor that shows its values, in ``print`` and in a debugger."""

    def __repr__(self) -> str:
        is_block_pointer = not hasattr(self.handle, "data")
        return str(self.type if is_block_pointer else numbers_of(self.handle))

    __str__ = __repr__


def like(template: tl.tensor, handle: Any) -> KernelTensor:
    """Return a tensor of the same type. This is far faster than the constructor."""
    tensor: KernelTensor = object.__new__(KernelTensor)
    tensor.__dict__ = {**template.__dict__, "handle": handle}
    return tensor


def unwrap(value: Any) -> Any:
    """Return a value of the compiler's as a kernel's code sees it."""
    if isinstance(value, tl.constexpr):
        value = value.value
    if isinstance(value, tl.tuple | list) or type(value) is tuple:
        return tuple(map(unwrap, value))
    return value


def wrap(value: Any) -> Any:
    """Return a value as the compiler would pass it to a built-in."""
    if isinstance(value, tuple | list):
        items = [wrap(item) for item in value]
        if fields := getattr(value, "_fields", None):
            return tl.tuple(items, tl.tuple_type([getattr(x, "type", x) for x in items], fields))
        return tl.tuple(items)
    if isinstance(value, slice):
        return tl.core.slice(value.start, value.stop, value.step)
    return value if isinstance(value, tl.core.base_value | tl.dtype) else tl.constexpr(value)


class _Step(NamedTuple):
    """One operation. Its arguments and its result are positions in a list of values."""

    function: Function
    arguments: list[int]
    result: int


class _CallTrace:
    """Stands in for the builder during the first call, and notes the operations."""

    active: "_CallTrace | None" = None

    def __init__(self, inputs: list[Any]) -> None:
        self.values = list(inputs)
        self.steps: list[_Step] = []
        self.is_repeatable = True
        self.semantic = TritonSemantic(self)
        self._input_count = len(inputs)
        self._variables = {id(value): position for position, value in enumerate(inputs)}
        self._before_broadcast: dict[int, Any] = {}
        self._optional: set[int] = set()

    def __getattr__(self, name: str) -> Any:
        member = getattr(builder, name)
        return functools.partial(self._call, name, member) if callable(member) else member

    def _call(self, name: str, function: Function, *args: Any) -> Any:
        _CallTrace.active = None  # A reduction calls built-ins of its own.
        try:
            result = function(*args)
        finally:
            _CallTrace.active = self
        if name.startswith(_ELEMENTWISE):
            narrow = [self._before_broadcast.get(id(each), each) for each in args]
            if np.broadcast_shapes(*(each.data.shape for each in narrow)) == result.data.shape:
                args = tuple(narrow)
        if name.startswith(_FOLDED_IF_CONSTANT) and not any(id(a) in self._variables for a in args):
            self.values.append(result)  # It stays alive, so that its id is not reused.
        else:
            self._add_step(function, args, result)
        if name in _BROADCASTS:
            source = args[1] if name == "create_splat" else args[0]
            self._before_broadcast[id(result)] = self._before_broadcast.get(id(source), source)
            self._optional.add(len(self.values) - 1)
        return result

    def _add_step(self, function: Function, args: Any, result: Any) -> int:
        arguments, position = list(map(self._position_of, args)), len(self.values)
        self.values.append(result)
        self.steps.append(_Step(function, arguments, position))
        if result is not None:
            self._variables[id(result)] = position
        if isinstance(result, tuple):
            for number, item in enumerate(result):
                self._add_step(operator.itemgetter(number), [result], item)
        return position

    def _position_of(self, value: Any) -> int:
        if (position := self._variables.get(id(value))) is not None:
            return position
        if isinstance(value, list) and any(id(item) in self._variables for item in value):
            return self._add_step(lambda *items: list(items), value, value)
        self.values.append(value)
        return len(self.values) - 1

    def _position_of_result(self, result: Any) -> int:
        """Add the steps that make the caller's result from the builder's values."""
        if isinstance(result, tl.tensor):
            template = like(result, None)
            return self._add_step(like, [template, result.handle], copy.copy(result))
        if isinstance(result, tuple):
            items = [self.values[self._position_of_result(item)] for item in result]
            return self._add_step(lambda *items: items, items, object())
        if isinstance(result, tl.core.base_value):
            return self._add_step(_rebuild, [result.type, _handles_of(result)], object())
        self.is_repeatable &= result is None  # A constant may depend on the launch's options.
        return self._position_of(result)

    def replayer(self, result: Any) -> Function:
        """Return a function from the handles of a call's arguments to its result."""
        last = self._position_of_result(result)
        needed, steps = {last}, list[_Step]()
        for step in reversed(self.steps):
            if step.result in needed or step.result not in self._optional:
                needed.update(step.arguments)
                steps.insert(0, step)
        constants = needed - {step.result for step in self.steps}
        rest = [value if n in constants else None for n, value in enumerate(self.values)]
        del rest[: self._input_count]

        def replay(values: list[Any]) -> Any:
            values += rest
            get = values.__getitem__
            for function, arguments, position in steps:
                values[position] = function(*map(get, arguments))
            return values[last]

        return replay


def note_data_dependence() -> None:
    """Say that the code which is running has looked at a tensor's values."""
    if _CallTrace.active:
        _CallTrace.active.is_repeatable = False


def cached(function: Function, is_builtin: bool = True) -> Function:
    """Wrap a built-in, or else a function that consists of calls of built-ins."""
    replayers: dict[Hashable, Function] = {}

    def run(recording: _CallTrace, args: Any, kwargs: dict[str, Any]) -> Any:
        if not is_builtin:
            return function(*args, **kwargs)
        keywords = {name: wrap(value) for name, value in kwargs.items()}
        return unwrap(function(*map(wrap, args), **keywords, _semantic=recording.semantic))

    def call(*args: Any, **kwargs: Any) -> Any:
        if _CallTrace.active:
            return run(_CallTrace.active, args, kwargs)
        handles: list[Any] = []
        parts = [builder.options.debug, *kwargs]
        for value in (*args, *kwargs.values()) if kwargs else args:
            if type(value) is KernelTensor:
                parts.append(value.type.name)
                handles.append(value.handle)
            else:
                parts.append(_signature_of(value, handles))
        if replay := replayers.get(signature := tuple(parts)):
            return replay(handles)
        # The recording tells its inputs apart by identity, even in `x * x`.
        args, values = _with_own_handles((args, tuple(kwargs.values())))
        recording = _CallTrace.active = _CallTrace(_handles_of((args, values)))
        try:
            result = run(recording, args, dict(zip(kwargs, values, strict=True)))
        finally:
            _CallTrace.active = None
        replay = recording.replayer(result)
        if recording.is_repeatable:
            if len(replayers) >= _MAX_SIGNATURES:
                replayers.clear()
            replayers[signature] = replay
        return _with_own_handles(result)

    return call


class _Identity:
    """Compares by identity, and keeps its object alive. Hashing a kernel would parse it."""

    def __init__(self, value: object) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and self.value is other.value


def _signature_of(value: Any, handles: list[Any]) -> Hashable:
    """Return all that the front end can know of a value, and add its handles to ``handles``."""
    if value is None or type(value) is int:
        return value
    if isinstance(value, tl.dtype):
        return "type", value.name
    if isinstance(value, tuple | list):
        return "tuple", *(_signature_of(item, handles) for item in value)
    if isinstance(value, tl.core.base_value):
        value._flatten_ir(handles)
        return str(value.type.name if isinstance(value, tl.tensor) else value.type.mangle())
    if isinstance(value, float | int | str | slice | tl.PropagateNan):
        return repr(value)  # 1, 1.0 and True are equal, and so are 0.0 and -0.0.
    return _Identity(value)


def _handles_of(value: Any) -> list[Any]:
    handles: list[Any] = []
    _signature_of(value, handles)
    return handles


def _rebuild(value_type: Any, handles: list[Any]) -> Any:
    return value_type._unflatten_ir(handles, 0)[0]


def _with_own_handles(value: Any) -> Any:
    if isinstance(value, tl.tensor):
        return like(value, copy.copy(value.handle))
    if isinstance(value, tuple | list):
        return tuple(map(_with_own_handles, value))
    if isinstance(value, tl.core.base_value):
        return _rebuild(value.type, list(map(copy.copy, _handles_of(value))))
    return value
