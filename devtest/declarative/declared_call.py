"""What an ``OpTest`` has set, as tensors and a call."""

import contextlib
import inspect
import warnings
from collections.abc import Callable, Iterable, Mapping, Set
from typing import Any
from unittest import SkipTest

import numpy as np
import torch

from devtest.core.marks import Function
from devtest.declarative.assertions import CannotHold, held_as, match_outputs
from devtest.errors import UsageError, UsageWarning, suggestion
from devtest.opinfo.calls import CompileProbe, call_exported, clone_with_strides
from devtest.opinfo.signatures import bind_arguments, find_operator, has_parameter
from devtest.tensors.conversion import has_corresponding_torch_dtype, numpy_to_torch_dtype
from devtest.tensors.dtype_sets import dtype_name
from devtest.tensors.tree import map_leaves, tensor_leaves

__unittest = __tracebackhide__ = True


Mode = Callable[..., Any]
"""Takes a function and its arguments, and returns the result."""


def eager(function: Function, /, *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)


def _compiled_by(backend: str) -> Mode:
    def compiled(function: Function, /, *args: Any, **kwargs: Any) -> Any:
        compiler = CompileProbe(backend)
        result = compiler.call(function, *args, **kwargs)
        if not compiler.has_run_a_graph:
            message = "No compiled graph ran: the compiler is off, or had nothing to compile."
            warnings.warn(message, UsageWarning, stacklevel=1)
        return result

    return compiled


_MODES: dict[str, Mode] = {
    "eager": eager,
    "compile": _compiled_by("aot_eager"),
    "export": call_exported,
    "inductor": _compiled_by("inductor"),
}


def modes_named(names: str | Iterable[str]) -> dict[str, Mode]:
    listed = [names] if isinstance(names, str) else list(names)
    for name in listed or [""]:
        if name not in _MODES:
            raise UsageError(
                f"`modes` is {names!r}. Choose one or more of {', '.join(_MODES)}."
                + suggestion(str(name), _MODES)
            )
    return {name: _MODES[name] for name in listed}


_ARRAYS = (np.ndarray, np.generic, torch.Tensor)


class Slots:
    """The inputs or the outputs. Each is one value or a list, whose members have names too."""

    def __init__(self, kind: str, written: Any, dtype: torch.dtype | None) -> None:
        if not (isinstance(written, Mapping) and all(isinstance(key, str) for key in written)):
            raise UsageError(f"`{kind}` must be a dict by name, but is {written!r:.60}.")
        self.kind = kind
        self.lists: dict[str, list[str]] = {}
        self.values: dict[str, Any] = {}
        """Every value that is not a list, with tensors on the CPU."""
        self.names = list(written)
        for name, value in written.items():
            members = _members(name, value)
            if members is not None:
                self.lists[name] = [member for member, _ in members]
            for member, leaf in [(name, value)] if members is None else members:
                if member in self.values:
                    raise UsageError(f"Two of the `{kind}` are named {member!r}. Rename one.")
                self.values[member] = _as_tensor(member, leaf, dtype)

    def select(self, names: str | Iterable[str] | None, option: str) -> list[str]:
        """Return the names of the values that ``names`` stand for."""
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
        return {
            name: [values[each] for each in self.lists[name]]
            if name in self.lists
            else values[name]
            for name in self.names
        }


class Declared:
    def __init__(self, test: Any) -> None:
        dtype = test.dtype
        dtype = torch.bfloat16 if isinstance(dtype, str) and dtype == "bfloat16" else dtype
        dtype = dtype if isinstance(dtype, torch.dtype) else None
        op_type = test.op_type
        if inspect.ismethod(op_type) and op_type.__func__ is getattr(type(test), "op_type", None):
            op_type = op_type.__func__  # A function in the class's body was not meant as a method.
        self.name = op_type if isinstance(op_type, str) else getattr(op_type, "__name__", "op")
        self.inputs = Slots("inputs", test.inputs, dtype)
        self.outputs = Slots("outputs", test.outputs, dtype)
        if not isinstance(test.attrs, Mapping | None):
            raise UsageError(f"`attrs` must be a dict by name, but is {test.attrs!r:.60}.")
        self.attrs = map_leaves(_as_attribute, dict(test.attrs or {}))
        self.op = find_operator(op_type, self.attrs)
        self.dtype = dtype
        if isinstance(op_type, str) and isinstance(name := self.attrs.get("dtype"), str):
            self.attrs["dtype"] = getattr(torch, name, name)
        if dtype is not None:
            self._require_use_of(dtype)

    def _require_use_of(self, dtype: torch.dtype) -> None:
        """Otherwise a test would pass in the name of a dtype in which nothing ran."""
        tensors = tensor_leaves((self.inputs.values, self.attrs, self.outputs.values))
        used = [x.dtype for x in tensors]
        used += [x for x in self.attrs.values() if isinstance(x, torch.dtype)]
        if used and dtype not in used:
            raise UsageError(
                f"The test's dtype is {dtype_name(dtype)}, but no input, attribute or output has "
                "it.\nOnly floating NumPy values are converted. Make the others in `self.dtype`."
            )

    def inputs_on(self, device: str) -> dict[str, Any]:
        return _moved(self.inputs.values, device)  # type: ignore[no-any-return]

    def call(self, mode: Mode, device: str, inputs: Mapping[str, Any]) -> Any:
        """Without a tensor to show the device, the operator is told it, or has it as a default."""
        attrs = _moved(self.attrs, device)
        default: Any = contextlib.nullcontext()
        if not tensor_leaves((inputs, attrs)) and "device" not in attrs:
            if has_parameter(self.op, "device"):
                attrs["device"] = torch.device(device)
            elif device != "cpu":
                default = torch.device(device)
        args, kwargs = bind_arguments(self.op, self.inputs.grouped(inputs), attrs)
        with default:
            return mode(self.op, *args, **kwargs)

    def named_outputs(self, result: Any, where: str) -> dict[str, Any]:
        """Return the result by the names of ``outputs.values``. Neither may have one more."""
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
            if not isinstance(values, list | tuple) or len(values) != len(members):
                found = f"has {len(values)}" if isinstance(values, list | tuple) else "is no list"
                raise AssertionError(
                    f"The output {name!r} {where} is declared as {len(members)} tensors, "
                    f"but {found}."
                )
            outputs.update(zip(members, values, strict=True))
        return outputs


def _members(name: str, value: Any) -> list[tuple[str, Any]] | None:
    """Read ``[x, y]`` or ``[("x0", x), ("x1", y)]``. Return None if it is not a list of tensors."""
    if not isinstance(value, list | tuple):
        return None
    members = []
    for number, item in enumerate(value):
        is_named = isinstance(item, list | tuple) and len(item) == 2 and isinstance(item[0], str)
        members.append(tuple(item) if is_named else (f"{name}[{number}]", item))
    return members if not members or any(isinstance(x, _ARRAYS) for _, x in members) else None


def _as_tensor(name: str, value: Any, dtype: torch.dtype | None) -> Any:
    """Convert a NumPy value. A floating one takes ``dtype``, if there is one."""
    if not isinstance(value, np.ndarray | np.generic):
        return value.detach() if isinstance(value, torch.Tensor) else value
    if np.ma.is_masked(value):
        raise UsageError(f"{name!r} has a mask, which a tensor cannot have. Fill it first.")
    array = np.array(value, value.dtype.newbyteorder("="), order="C")
    if array.dtype == np.uint16 and dtype is torch.bfloat16:
        return torch.from_numpy(array).view(dtype)
    if dtype is not None and array.dtype.kind in ("fc" if dtype.is_complex else "f"):
        try:
            return held_as(array, dtype)
        except CannotHold as error:
            raise SkipTest(f"{error}, which is in {name!r}") from None
    if has_corresponding_torch_dtype(array.dtype):
        return torch.from_numpy(array)
    if isinstance(own := getattr(torch, array.dtype.name, None), torch.dtype):  # From ml_dtypes.
        return torch.from_numpy(array.view(f"u{array.itemsize}")).view(own)
    raise UsageError(f"{name!r} has the dtype {array.dtype}, which torch lacks.")


def _as_attribute(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, np.dtype) or (isinstance(value, type) and issubclass(value, np.generic)):
        return numpy_to_torch_dtype(value)
    return value


def _moved(tree: Any, device: str) -> Any:
    """Copy every tensor, since the operator may write to it."""
    return map_leaves(lambda x: clone_with_strides(x).to(device) if torch.is_tensor(x) else x, tree)
