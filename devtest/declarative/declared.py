"""What a test declares as data, converted to tensors and compared with an operator's results.

``OpTest`` and case files share the casts and the comparison. ``DeclaredCall`` is the call that an
``OpTest`` declares.
"""

import contextlib
import dataclasses
import inspect
import math
import warnings
from collections.abc import Iterable, Mapping, Sequence, Set
from typing import Any
from unittest import SkipTest

import numpy as np
import torch

from devtest.compare.host import Array
from devtest.compare.tolerance import default_tolerance, is_inexact
from devtest.core.equality import EqualityAssertions
from devtest.core.marks import Function
from devtest.errors import UsageError, UsageWarning, suggestion
from devtest.opinfo import calls
from devtest.tensors import dtype_sets
from devtest.tensors.dtype_sets import DTYPES_BY_NAME, dtype_name
from devtest.tensors.tree import map_leaves, tensor_leaves

__unittest = __tracebackhide__ = True

_ARRAYS = (np.ndarray, np.generic, torch.Tensor)


# Casting declared numbers


class CastError(Exception):
    """A number is fractional, complex or out of range for a dtype."""

    def __init__(self, number: Any, dtype: torch.dtype) -> None:
        super().__init__(f"{dtype_name(dtype)} cannot hold {number!s:.40}")


def checked_cast(numbers: Array, dtype: torch.dtype) -> torch.Tensor:
    """Return an array, whose elements may be Python numbers, as a CPU tensor of ``dtype``.

    A number may be rounded to a floating dtype. One that would be truncated, wrapped or overflowed
    raises ``CastError``.
    """
    flat = numbers.ravel()
    tensor = _to_floats(flat, dtype) if is_inexact(dtype) else _to_integers(flat, dtype)
    return tensor.reshape(numbers.shape)


def cast_or_skip(numbers: Array, dtype: torch.dtype, source: str) -> torch.Tensor:
    """Like ``checked_cast``, but skip the test if it fails. ``source`` names the numbers."""
    try:
        return checked_cast(numbers, dtype)
    except CastError as error:
        raise SkipTest(f"{error}, which is in {source}") from None


def _to_integers(numbers: Array, dtype: torch.dtype) -> torch.Tensor:
    low, high = (0, 1) if dtype is torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
    integers = []
    for number in numbers.tolist():
        if number.imag or not low <= number.real <= high or number.real % 1:
            raise CastError(number, dtype)
        integers.append(int(number.real))
    return torch.from_numpy(np.array(integers, dtype_sets.torch_to_numpy_dtype_dict[dtype]))


def _to_floats(numbers: Array, dtype: torch.dtype) -> torch.Tensor:
    try:
        wide = torch.from_numpy(numbers.astype(np.complex128))
    except OverflowError:
        raise CastError(max(numbers, key=abs), dtype) from None
    tensor = (wide if dtype.is_complex else wide.real.clone()).to(dtype)
    written, cast = (torch.view_as_real(x.to(torch.complex128)) for x in (wide, tensor))
    # Some casts to float8 saturate or drop the sign, so a finite result proves nothing.
    info = torch.finfo(dtype)
    rounding = info.eps * written.abs().clamp(info.tiny, math.inf)
    is_close = torch.where(written.isfinite(), (cast - written).abs() <= rounding, cast == written)
    is_close |= written.isnan() & cast.isnan()
    if not dtype.is_complex:
        is_close[:, 1] = written[:, 1] == 0
    if not is_close.all():
        raise CastError(numbers[int(is_close.all(1).int().argmin())], dtype)
    return tensor


# Comparing results with declared outputs


@dataclasses.dataclass(frozen=True)
class OutputChecker:
    """Calls ``assertEqual`` with a heading, and checks the device.

    ``atol`` or ``rtol`` may be given alone. Neither applies to integers.
    """

    test: EqualityAssertions
    device: str | None
    """The device that every result must be on, or None to accept any."""
    atol: float | None = None
    rtol: float | None = None
    equal_nan: bool = True
    exact_dtype: bool = True

    def assert_equal(self, what: str, actual: Any, expected: Any) -> None:
        options: dict[str, Any] = {"equal_nan": self.equal_nan, "exact_dtype": self.exact_dtype}
        dtype = getattr(actual, "dtype", torch.float64 if isinstance(actual, float) else None)
        is_given = self.atol is not None or self.rtol is not None
        if is_given and isinstance(dtype, torch.dtype) and is_inexact(dtype):
            default = default_tolerance(dtype, dtype)
            options["atol"] = default.atol if self.atol is None else self.atol
            options["rtol"] = default.rtol if self.rtol is None else self.rtol
        self.test.assertEqual(actual, expected, lambda why: f"{what} is wrong.\n{why}", **options)
        for tensor in tensor_leaves(actual):
            if self.device and tensor.device.type != torch.device(self.device).type:
                raise AssertionError(f"{what} is on the wrong device: {tensor.device}.")


def match_outputs(result: Any, names: Sequence[str]) -> tuple[dict[str, Any], list[str]]:
    """Return a result's outputs by ``names``, and a label for each output that is left over.

    A dict is matched by its keys, and a named tuple by its fields if they include all the names.
    Anything else is matched by position.
    """
    fields = getattr(type(result), "__match_args__", ()) if isinstance(result, tuple) else ()
    if fields and {name.casefold() for name in names} <= {field.casefold() for field in fields}:
        result = dict(zip(fields, result, strict=True))
    if isinstance(result, Mapping):
        keys = {str(key).casefold(): key for key in result} | {key: key for key in result}
        found = {n: keys.get(n, keys.get(n.casefold())) for n in names}
        outputs = {name: result[key] for name, key in found.items() if key is not None}
        return outputs, [repr(key) for key in result if key not in found.values()]
    if not isinstance(result, tuple | list):
        result = [] if result is None else [result]
    rest = [f"number {number + 1}" for number in range(len(names), len(result))]
    return dict(zip(names, result, strict=False)), rest


def is_floating(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and is_inexact(value.dtype)


# The call that an OpTest declares


class NamedValues:
    """The ``inputs`` or the ``outputs`` of an ``OpTest``, with NumPy values converted to tensors.

    Each entry is one value or a list of tensors. The members of a list have names of their own.
    """

    def __init__(self, kind: str, written: Any, dtype: torch.dtype | None) -> None:
        if not (isinstance(written, Mapping) and all(isinstance(key, str) for key in written)):
            raise UsageError(f"`{kind}` must be a dict by name, but is {written!r:.60}.")
        self.kind = kind
        self.lists: dict[str, list[str]] = {}
        """For each entry that is a list, the names of its members."""
        self.values: dict[str, Any] = {}
        """Every single value and every member of a list."""
        self.names = list(written)
        for name, value in written.items():
            members = _list_members(name, value)
            if members is not None:
                self.lists[name] = [member for member, _ in members]
            for member, leaf in [(name, value)] if members is None else members:
                if member in self.values:
                    raise UsageError(f"Two of the `{kind}` are named {member!r}. Rename one.")
                self.values[member] = _as_tensor(member, leaf, dtype)

    def select(self, names: str | Iterable[str] | None, option: str) -> list[str]:
        """Return ``names`` with each list replaced by its members. ``option`` is for the error."""
        chosen = []
        for name in [names] if isinstance(names, str) else names or ():
            if name not in self.values and name not in self.lists:
                raise UsageError(
                    f"`{option}` names {name!r}, which is not among the {self.kind}: "
                    f"{', '.join(self.names) or 'none'}.{suggestion(str(name), self.values)}"
                )
            chosen += self.lists.get(name, [name])
        # A set's order differs between processes.
        return [n for n in self.values if n in chosen] if isinstance(names, Set) else chosen

    def grouped(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """Undo the flattening: gather the members of each list in ``values`` into a list."""
        lists = {name: [values[each] for each in members] for name, members in self.lists.items()}
        return {name: lists[name] if name in lists else values[name] for name in self.names}


class DeclaredCall:
    """The attributes that an ``OpTest`` has set, validated and converted."""

    def __init__(self, test: Any) -> None:
        dtype = test.dtype
        if not isinstance(dtype, torch.dtype):  # A NumPy dtype does not cast anything.
            dtype = torch.bfloat16 if isinstance(dtype, str) and dtype == "bfloat16" else None
        op_type = test.op_type
        if inspect.ismethod(op_type) and op_type.__func__ is getattr(type(test), "op_type", None):
            op_type = op_type.__func__  # Assigning it in the class body made it a method.
        self.name = op_type if isinstance(op_type, str) else getattr(op_type, "__name__", "op")
        self.inputs = NamedValues("inputs", test.inputs, dtype)
        self.outputs = NamedValues("outputs", test.outputs, dtype)
        if not isinstance(test.attrs, Mapping | None):
            raise UsageError(f"`attrs` must be a dict by name, but is {test.attrs!r:.60}.")
        self.attrs = map_leaves(_as_attribute, dict(test.attrs or {}))
        self.op = calls.find_operator(op_type, self.attrs)
        self.dtype = dtype
        if isinstance(op_type, str) and isinstance(name := self.attrs.get("dtype"), str):
            self.attrs["dtype"] = getattr(torch, name, name)
        if dtype is not None:
            self._require_use_of(dtype)

    def _require_use_of(self, dtype: torch.dtype) -> None:
        """Raise if nothing has ``dtype``, since the test would pass without having tested it."""
        tensors = tensor_leaves((self.inputs.values, self.attrs, self.outputs.values))
        used = [x.dtype for x in tensors]
        used += [x for x in self.attrs.values() if isinstance(x, torch.dtype)]
        if used and dtype not in used:
            raise UsageError(
                f"The test's dtype is {dtype_name(dtype)}, but no input, attribute or output has "
                "it.\nOnly floating NumPy values are converted. Make the others in `self.dtype`."
            )

    def inputs_on(self, device: str) -> dict[str, Any]:
        """Return new copies of the inputs, on ``device``."""
        return _copy_to(self.inputs.values, device)  # type: ignore[no-any-return]

    def run(self, device: str, inputs: Mapping[str, Any], mode: str = "eager") -> Any:
        """Call the operator, and return its result.

        If no argument is a tensor, the device is passed as ``device=``, or else made the default.
        """
        attrs = _copy_to(self.attrs, device)
        default_device: Any = contextlib.nullcontext()
        if not tensor_leaves((inputs, attrs)) and "device" not in attrs:
            if calls.has_parameter(self.op, "device"):
                attrs["device"] = torch.device(device)
            elif device != "cpu":
                default_device = torch.device(device)
        args, kwargs = calls.bind_arguments(self.op, self.inputs.grouped(inputs), attrs)
        with default_device:
            return _run_in_mode(mode, self.op, args, kwargs)

    def named_outputs(self, result: Any, where: str) -> dict[str, Any]:
        """Return the result by the names in ``outputs.values``. Fail on a missing or extra one."""
        names, lists = self.outputs.names, self.outputs.lists
        if not names:
            raise UsageError("`outputs` is empty, so nothing would be checked. Set it in setUp.")
        is_one_list = len(names) == len(lists) == 1 and not isinstance(result, Mapping)
        outputs, rest = match_outputs((result,) if is_one_list else result, names)
        if missing := [name for name in names if name not in outputs]:
            raise AssertionError(f"The output {missing[0]!r} {where} is missing from its result.")
        if rest:
            raise AssertionError(
                f"The output {rest[0]} {where} is not declared. Add it to `outputs`, which has "
                f"{', '.join(names)}. To leave it unchecked, also name it in `no_check_set`."
            )
        for name, members in lists.items():
            values = outputs.pop(name)
            declared = f"The output {name!r} {where} is declared as {len(members)} tensors"
            if not isinstance(values, list | tuple):
                raise AssertionError(f"{declared}, but is not a list.")
            if len(values) != len(members):
                raise AssertionError(f"{declared}, but has {len(values)}.")
            outputs.update(zip(members, values, strict=True))
        return outputs


def _run_in_mode(mode: str, op: Function, args: list[Any], kwargs: dict[str, Any]) -> Any:
    if mode == "eager":
        return op(*args, **kwargs)
    if mode == "export":
        return calls.call_exported(op, *args, **kwargs)
    compiler = calls.CompileProbe("aot_eager" if mode == "compile" else mode)
    result = compiler.call(op, *args, **kwargs)
    if not compiler.has_run_a_graph:
        message = "No compiled graph ran: the compiler is off, or had nothing to compile."
        warnings.warn(message, UsageWarning, stacklevel=1)
    return result


def _list_members(name: str, value: Any) -> list[tuple[str, Any]] | None:
    """Read ``[x, y]`` or ``[("x0", x), ("x1", y)]``. Return None if it is not a list of tensors."""
    if not isinstance(value, list | tuple):
        return None
    members = []
    for number, item in enumerate(value):
        is_named = isinstance(item, list | tuple) and len(item) == 2 and isinstance(item[0], str)
        members.append(tuple(item) if is_named else (f"{name}[{number}]", item))
    return members if not members or any(isinstance(x, _ARRAYS) for _, x in members) else None


def _as_tensor(name: str, value: Any, dtype: torch.dtype | None) -> Any:
    """Convert a NumPy value to a tensor. A floating one is cast to ``dtype``, if it is given."""
    if not isinstance(value, np.ndarray | np.generic):
        return value.detach() if isinstance(value, torch.Tensor) else value
    if np.ma.is_masked(value):
        raise UsageError(f"{name!r} has a mask, which a tensor cannot have. Fill it first.")
    array = np.array(value, value.dtype.newbyteorder("="), order="C")
    if array.dtype == np.uint16 and dtype is torch.bfloat16:
        return torch.from_numpy(array).view(dtype)
    if dtype is not None and array.dtype.kind in ("fc" if dtype.is_complex else "f"):
        return cast_or_skip(array, dtype, repr(name))
    if dtype_sets.has_corresponding_torch_dtype(array.dtype):
        return torch.from_numpy(array)
    if same_name := DTYPES_BY_NAME.get(array.dtype.name):  # A dtype of the ml_dtypes package.
        return torch.from_numpy(array.view(f"u{array.itemsize}")).view(same_name)
    raise UsageError(f"{name!r} has the dtype {array.dtype}, which torch lacks.")


def _as_attribute(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, np.dtype) or (isinstance(value, type) and issubclass(value, np.generic)):
        return dtype_sets.numpy_to_torch_dtype(value)
    return value


def _copy_to(tree: Any, device: str) -> Any:
    """Move every tensor to ``device`` as a new copy, since the operator may write to it."""
    return map_leaves(
        lambda x: calls.clone_with_strides(x).to(device) if torch.is_tensor(x) else x, tree
    )
