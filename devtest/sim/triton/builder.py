"""The operations that Triton's front end asks for, where its interpreter differs from a GPU.

The methods are named by Triton. Their trailing arguments, such as cache hints, vary between its
versions. No operation changes an array in place, so values may share their data.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import triton.language as tl
from triton._C.libtriton import ir
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

from devtest._base.simulation_errors import NeedsRealGpu
from devtest.sim.triton import libdevice, reports
from devtest.sim.triton.floats import (
    HELD_AS_BITS,
    decode,
    encode,
    encode_toward_zero,
    numpy_dtype,
    to_integer,
    truncate_to_tf32,
)
from devtest.sim.triton.memory import GlobalMemory, Mask
from devtest.sim.triton.ordering import ACQUIRE, RELEASE
from devtest.sim.triton.pointers import item_size, without_tags

_MEMORY_ORDERS = {
    ir.MEM_SEMANTIC.RELAXED: 0,
    ir.MEM_SEMANTIC.ACQUIRE: ACQUIRE,
    ir.MEM_SEMANTIC.RELEASE: RELEASE,
    ir.MEM_SEMANTIC.ACQUIRE_RELEASE: ACQUIRE | RELEASE,
}
_VOLATILE_MODIFIERS = ("cv", ir.CACHE_MODIFIER.CV)


class Value(TensorHandle):  # type: ignore[misc]
    """An array and its scalar type. It skips a check that takes longer than most operations."""

    def __init__(self, data: np.ndarray, dtype: tl.dtype) -> None:
        self.data, self.dtype = data, dtype


def numbers_of(value: Value) -> np.ndarray:
    return decode(value.data, value.dtype)


def constant(number: float, dtype: tl.dtype) -> Value:
    """Return a scalar of any type."""
    if dtype.is_floating():
        return Value(encode(np.array([number]), dtype), dtype)
    return Value(np.array([number], numpy_dtype(dtype)), dtype)


class ArithmeticBuilder(InterpreterBuilder):  # type: ignore[misc]
    """The operations that touch no memory."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("create_"):
            raise NeedsRealGpu.for_kernel(f"The operation {name.removeprefix('create_')}")
        raise AttributeError(name)

    def create_inline_asm(self, *args: Any) -> None:
        raise NeedsRealGpu.for_kernel("Inline assembly")

    def create_extern_elementwise(
        self, library: str, path: str, symbol: str, args: list[Value], result: Any, is_pure: bool
    ) -> Value:
        if (function := libdevice.find_function(symbol)) is None:
            raise NeedsRealGpu.for_kernel(f"The external function {symbol}")
        data = function(*(each.data for each in args))
        return Value(data.astype(numpy_dtype(result.scalar), copy=False), result.scalar)

    def apply(self, function: Callable[..., Any], *args: Any) -> Any:
        """Call a function that is not one of Triton's operations, as if it were one."""
        return function(*args)

    # Conversions

    def get_bf16(self, number: float) -> Value:
        return constant(np.float32(number).item(), tl.bfloat16)

    def get_all_ones_value(self, dtype: tl.dtype) -> Value:
        return Value(~np.zeros(1, numpy_dtype(dtype)), dtype)

    def cast_impl(self, source: Value, target: tl.dtype) -> Value:
        numbers, dtype = numbers_of(source), target.scalar
        if dtype.name in HELD_AS_BITS:
            return Value(encode(numbers, dtype), dtype)
        result = numpy_dtype(dtype)
        if numbers.dtype.kind == "f" and result.kind != "f":
            return Value(to_integer(numbers, result), dtype)
        return Value(numbers.astype(result, copy=False), dtype)

    def create_fp_to_fp(self, source: Value, target: tl.dtype, rounding: Any) -> Value:
        convert = encode_toward_zero if rounding == ir.ROUNDING_MODE.RTZ else encode
        return Value(convert(numbers_of(source), target.scalar), target.scalar)

    def create_bitcast(self, source: Value, target: tl.dtype) -> Value:
        return Value(source.data.view(numpy_dtype(target.scalar)), target.scalar)

    # Shapes

    def create_splat(self, target: tl.block_type, scalar: Value) -> Value:
        shape, data = tuple(target.shape), scalar.data.copy()
        return Value(np.ndarray(shape, data.dtype, data, 0, (0,) * len(shape)), scalar.dtype)

    def create_unsplat(self, block: Value) -> Value:
        return Value(block.data.reshape(1), block.dtype)

    def create_expand_dims(self, block: Value, axis: int) -> Value:
        return Value(block.data[(slice(None),) * axis + (None,)], block.dtype)

    def create_gather(self, source: Value, indices: Value, axis: int) -> Value:
        # A GPU gives some value for an index out of range, which kernels then mask.
        wrapped = indices.data.astype(np.int64) % source.data.shape[axis]
        return Value(np.take_along_axis(source.data, wrapped, axis), source.dtype)

    # Arithmetic

    def binary_op(self, lhs: Value, rhs: Value, op: Callable[..., np.ndarray]) -> Value:
        dtype = lhs.dtype
        if dtype.name in HELD_AS_BITS:
            data = op(numbers_of(lhs), numbers_of(rhs))
            if data.dtype != bool:
                return Value(encode(data, dtype), dtype)
        elif dtype.name == "int1" and op in (np.add, np.subtract):
            data = lhs.data ^ rhs.data  # One bit wraps around, while NumPy's bool saturates.
        else:
            data = op(lhs.data, rhs.data)
        return Value(data, tl.int1 if data.dtype == bool else dtype)

    def unary_op(self, value: Value, op: Callable[..., np.ndarray]) -> Value:
        data = op(numbers_of(value))
        return Value(encode(data, value.dtype) if data.dtype.kind == "f" else data, value.dtype)

    def create_select(self, condition: Value, lhs: Value, rhs: Value) -> Value:
        return Value(np.where(condition.data, lhs.data, rhs.data), rhs.dtype)

    def create_minnumf(self, lhs: Value, rhs: Value) -> Value:
        return self.binary_op(lhs, rhs, np.fmin)

    def create_maxnumf(self, lhs: Value, rhs: Value) -> Value:
        return self.binary_op(lhs, rhs, np.fmax)

    def create_clampf(self, value: Value, low: Value, high: Value, nan: Any) -> Value:
        ignores_nan = nan == ir.PROPAGATE_NAN.NONE
        larger, smaller = (np.fmax, np.fmin) if ignores_nan else (np.maximum, np.minimum)
        return self.binary_op(self.binary_op(value, low, larger), high, smaller)

    def create_fma(self, x: Value, y: Value, z: Value) -> Any:
        if z.dtype.is_fp64():
            return super().create_fma(x, y, z)
        exact_product = np.multiply(numbers_of(x), numbers_of(y), dtype=np.float64)
        return Value(encode(exact_product + numbers_of(z), z.dtype), z.dtype)

    def create_erf(self, value: Value) -> Value:
        return self.create_extern_elementwise("", "", "__nv_erf", [value], value.dtype, True)

    def create_ashr(self, lhs: Value, rhs: Value) -> Value:
        return self.binary_op(lhs, rhs, np.right_shift)

    def create_umulhi(self, lhs: Value, rhs: Value) -> Value:
        symbol = "__nv_umul64hi" if lhs.data.itemsize == 8 else "__nv_umulhi"
        unsigned = tl.core.get_int_dtype(8 * lhs.data.itemsize, signed=False)
        args = [self.create_bitcast(each, unsigned) for each in (lhs, rhs)]
        return self.create_extern_elementwise("", "", symbol, args, lhs.dtype, True)

    def create_dot(self, a: Value, b: Value, total: Value, precision: Any, *hints: Any) -> Value:
        # float64 holds any sum of int8 products exactly, and NumPy multiplies it with BLAS.
        is_narrow = total.dtype.is_floating() and not total.dtype.is_fp64()
        dtype = np.float32 if is_narrow else np.float64
        lhs, rhs = (numbers_of(each).astype(dtype, copy=False) for each in (a, b))
        if precision == ir.INPUT_PRECISION.TF32 and a.dtype.is_fp32():
            lhs, rhs = truncate_to_tf32(lhs), truncate_to_tf32(rhs)
        product: np.ndarray = np.matmul(lhs, rhs)
        if total.dtype.is_int():
            product = product.astype(total.data.dtype)
        product += total.data
        return Value(product.astype(total.data.dtype, copy=False), total.dtype)

    def create_histogram(self, values: Value, bins: int, mask: Value | None) -> Value:
        is_counted = (values.data >= 0) & (values.data < bins) & (mask is None or mask.data)
        counts = np.bincount(values.data[is_counted].astype(np.int64), minlength=bins)
        return Value(counts.astype(np.int32), tl.int32)


class KernelBuilder(ArithmeticBuilder):
    """Adds the operations that depend on the launch. Every access goes through its ``memory``."""

    memory: GlobalMemory

    def create_get_program_id(self, axis: int) -> Value:
        return Value(np.array([self.memory.programs.current.ids[axis]], np.int32), tl.int32)

    def create_get_num_programs(self, axis: int) -> Value:
        return Value(np.array([self.memory.programs.grid[axis]], np.int32), tl.int32)

    def create_print(self, prefix: str, as_hex: bool, values: list[Value], *signs: Any) -> None:
        self.grid_idx = self.memory.programs.current.ids
        if not self.memory.is_repetition:
            shown = [each if as_hex else Value(numbers_of(each), each.dtype) for each in values]
            super().create_print(prefix, as_hex, shown, *signs)

    def create_assert(self, condition: Value, message: str) -> None:
        if not condition.data.all():
            problem = f"device-side assert triggered: {message}"
            raise reports.program_error(self.memory.programs, problem)

    def create_assume(self, condition: Value) -> None:
        if not condition.data.all():
            problem = "tl.assume was given a false condition, so the result on a GPU is undefined."
            self.memory.report(reports.program_error(self.memory.programs, problem))

    def create_grid_dependency_wait(self) -> None:
        """Do nothing: the kernel before this one has finished."""

    create_grid_dependency_launch_dependents = create_grid_dependency_wait

    # Pointers

    def create_addptr(self, pointers: Value, offsets: Value) -> Value:
        size = item_size(pointers.dtype.element_ty)
        distance = np.multiply(offsets.data, size, dtype=np.int64, casting="unsafe")
        return Value(pointers.data + distance.view(np.uint64), pointers.dtype)

    def create_ptr_to_int(self, pointers: Value, target: tl.dtype) -> Value:
        addresses = without_tags(pointers.data).astype(numpy_dtype(target.scalar))
        return Value(addresses, target.scalar)

    def create_int_to_ptr(self, addresses: Value, target: tl.dtype) -> Value:
        return Value(self.memory.regions.with_tags(addresses.data), target.scalar)

    # Loads and stores

    def get_cache_policy(self, modifier: str, eviction: str) -> str:
        return modifier

    def create_load(self, pointers: Value, *hints: Any) -> Value:
        return self.create_masked_load(pointers, None, None, *hints)

    def create_masked_load(
        self, pointers: Value, mask: Any, other: Value | None, *hints: Any
    ) -> Value:
        is_volatile = hints and (hints[-1] or hints[0] in _VOLATILE_MODIFIERS)
        dtype, default = pointers.dtype.element_ty, 0 if other is None else other.data
        data = self.memory.load(pointers.data, _active(mask), default, dtype, bool(is_volatile))
        return Value(data, dtype)

    def create_store(self, pointers: Value, values: Value, *hints: Any) -> None:
        self.create_masked_store(pointers, values, None)

    def create_masked_store(self, pointers: Value, values: Value, mask: Any, *hints: Any) -> None:
        self.memory.store(pointers.data, _active(mask), values.data, pointers.dtype.element_ty)

    def create_tensor_pointer_load(self, block: Any, checked: Any, padding: Any, *_: Any) -> Value:
        return self._load_tile(block.materialize_pointers(checked), padding)

    def create_descriptor_load(self, descriptor: Any, indices: Any, *_: Any, **hints: Any) -> Value:
        return self._load_tile(descriptor.materialize_pointers(indices), descriptor.padding)

    def _load_tile(self, tile: tuple[Value, Any], padding: Any) -> Value:
        pointers, mask = tile
        number = np.nan if padding == ir.PADDING_OPTION.PAD_NAN else 0
        return self.create_masked_load(pointers, mask, constant(number, pointers.dtype.element_ty))

    # Atomics

    def create_atomic_rmw(
        self, op: Any, pointers: Value, values: Value, mask: Value, order: Any, scope: Any
    ) -> Value:
        operation: Callable[..., np.ndarray]
        if op == ir.ATOMIC_OP.FADD and values.data.itemsize == 2:
            operation = functools.partial(_add_narrow_floats, values.dtype)
        elif op == ir.ATOMIC_OP.XCHG and values.dtype.is_floating():
            operation = _exchange
        else:
            inherited = super().create_atomic_rmw

            def update(targets: Value, operand: Value) -> Any:
                every = Value(np.ones(targets.data.shape, bool), tl.int1)
                return inherited(op, targets, operand, every, order, scope)

            operation = functools.partial(_update_in_place, update, values.dtype)
        return self._atomic(pointers, mask, operation, [values], order, scope)

    def create_atomic_cas(
        self, pointers: Value, expected: Value, values: Value, order: Any, scope: Any
    ) -> Value:
        update = functools.partial(super().create_atomic_cas, sem=order, scope=scope)
        operation = functools.partial(_update_in_place, update, values.dtype)
        return self._atomic(pointers, None, operation, [expected, values], order, scope)

    def create_atomic_load(self, pointers: Value, mask: Any, order: Any, scope: Any) -> Value:
        return self._atomic(pointers, mask, np.take, [], order, scope)

    def create_atomic_store(
        self, pointers: Value, values: Value, mask: Value, order: Any, scope: Any
    ) -> None:
        self._atomic(pointers, mask, _exchange, [values], order, scope)

    def create_atomic_poll(
        self, pointers: Value, expected: Value, timeout: Any, order: Any, scope: Any
    ) -> Value:
        memory, version = self.memory, None
        while True:
            matches = self.create_atomic_load(pointers, None, order, scope).data == expected.data
            # A timeout passes once the other programs have had a turn and changed nothing.
            if matches.all() or (isinstance(timeout, TensorHandle) and version == memory.version):
                return Value(matches, tl.int1)
            version = memory.version
            memory.wait(is_stuck=not isinstance(timeout, TensorHandle))

    def create_descriptor_reduce(
        self, kind: Any, descriptor: Any, values: Value, indices: Any
    ) -> None:
        name, dtype = kind.name, values.dtype
        if dtype.is_floating() and name != "ADD":
            raise NeedsRealGpu.for_kernel(f"A descriptor's atomic_{name.lower()} of floats")
        is_unsigned = dtype.is_int_unsigned() and name in ("MIN", "MAX")
        op = getattr(ir.ATOMIC_OP, "FADD" if dtype.is_floating() else "U" * is_unsigned + name)
        pointers, mask = descriptor.materialize_pointers(indices)
        self.create_atomic_rmw(op, pointers, values, mask, ir.MEM_SEMANTIC.RELAXED, None)

    def _atomic(
        self,
        pointers: Value,
        mask: Any,
        operation: Callable[..., np.ndarray],
        operands: list[Value],
        order: Any,
        scope: Any,
    ) -> Value:
        dtype = pointers.dtype.element_ty
        flags = 0 if scope == ir.MEM_SYNC_SCOPE.CTA else _MEMORY_ORDERS[order]
        arrays = [each.data.view(numpy_dtype(dtype)) for each in operands]
        is_compare_and_swap = len(operands) == 2
        old = self.memory.atomic(
            pointers.data, _active(mask), operation, arrays, dtype, flags, is_compare_and_swap
        )
        return Value(old, dtype)


def _active(mask: Value | np.ndarray | None) -> Mask:
    """Return a mask in the form that selects fastest."""
    if mask is None:
        return None
    data: np.ndarray = mask.data if isinstance(mask, TensorHandle) else mask
    if (count := np.count_nonzero(data)) == data.size:
        return None
    is_prefix = data.ndim == 1 and np.count_nonzero(data[:count]) == count
    return slice(count) if is_prefix else data


def _update_in_place(
    update: Callable[..., Any], dtype: tl.dtype, array: np.ndarray, indices: np.ndarray, *args: Any
) -> Any:
    """Run one of Triton's atomics, which takes addresses and handles repeated ones in turn."""
    addresses = (indices * array.itemsize + array.ctypes.data).astype(np.uint64)
    operands = (Value(np.ascontiguousarray(each), dtype) for each in args)
    return update(Value(addresses, dtype), *operands).data


def _add_narrow_floats(
    dtype: tl.dtype, array: np.ndarray, indices: np.ndarray, values: np.ndarray
) -> np.ndarray:
    old, pending = np.empty_like(values), np.arange(indices.size)
    while pending.size:  # Each addition to one address rounds, so they take a pass each.
        targets, first = np.unique(indices[pending], return_index=True)
        lanes, pending = pending[first], np.delete(pending, first)
        old[lanes] = array[targets]
        array[targets] = encode(decode(old[lanes], dtype) + decode(values[lanes], dtype), dtype)
    return old


def _exchange(array: np.ndarray, indices: np.ndarray, values: np.ndarray) -> np.ndarray:
    old: np.ndarray = array[indices]
    array[indices] = values
    return old


def _keep_signedness(to_ir: Callable[..., Any]) -> Callable[..., Any]:
    """The compiler's integer types have no sign, but NumPy's do. So use Triton's types as such."""

    def to_builder_type(dtype: tl.dtype, builder: Any) -> Any:
        return dtype if hasattr(builder, "binary_op") else to_ir(dtype, builder)

    return to_builder_type


tl.dtype.to_ir = _keep_signedness(tl.dtype.to_ir)
builder = KernelBuilder()
