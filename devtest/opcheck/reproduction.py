"""Writing a failing input as code that fails again."""

import enum
import hashlib
import io
import itertools
import keyword
import math
import re
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from devtest._base import settings
from devtest._base.fileio import write_atomically
from devtest.errors import UsageError
from devtest.opcheck.call import OpCall, TensorArg
from devtest.opcheck.memory import GUARD_SIZE, HUGE_STORAGE, same_bits, storage_span
from devtest.opcheck.modules import TRAINING, ModuleState

MAX_LITERALS = 48
PERIODS = (7, 29)
"""A tensor that is too long to write out may consist of this many values, repeated."""
_LITERALS = (type(None), int, float, complex, str, bytes, slice, range, type(...))
_TORCH_LITERALS = (torch.dtype, torch.device, torch.memory_format, torch.layout)
_TAKEN_NAMES = ("op", "ref", "torch_ref", "torch", "devtest", "saved", "result", "samples")
_USED_BUILTINS = ("complex", "slice", "range", "Ellipsis", "isinstance", "tuple", "list")
_ASSERTION_NAMES = ("outputs", "used")


class Code(str):
    """Code that appears without quotes in the ``repr`` of a container."""

    __repr__ = str.__str__


def write_reproduction(
    calls: Sequence[OpCall], options: Mapping[str, Any], assertion: str, state: ModuleState | None
) -> str:
    """Return code that checks ``op`` on these calls, or that calls it and then asserts.

    ``assertion`` refers to an argument by its slot in braces.
    """
    devices = {x.device for call in calls for x in call.tensors.values()}
    # A list of samples is moved with its layouts, and only the CPU can hold a huge stride cheaply.
    is_moved = len(devices) == 1 and not assertion
    writer = _Writer(on_cpu=is_moved)
    if is_moved and (device := devices.pop()).type != "cpu":
        options = {**options, "device": str(device)}
    written = [writer.leaves_of(call, suffix=str(n or "")) for n, call in enumerate(calls[::-1])]
    lines = [*writer.lines(), *_state_lines(calls[-1], written[0], state)]
    if assertion:
        args, kwargs = calls[-1].unflatten(written[0])
        call = ", ".join([*map(repr, args), *itertools.starmap(_keyword_code, kwargs.items())])
        return "\n".join([*lines, f"result = op({call})", assertion.format(*written[0])])
    samples = [
        _sample_code(call, leaves) for call, leaves in zip(calls, written[::-1], strict=True)
    ]
    keywords = ", ".join(f"{key}={value!r}" for key, value in options.items())
    return "\n".join([*lines, f"devtest.check_op(op, {samples!r}, {keywords})"])


def _keyword_code(key: str, value: Any) -> str:
    is_plain = key.isascii() and key.isidentifier() and not keyword.iskeyword(key)
    return f"{key}={value!r}" if is_plain else f"**{ {key: value}!r}"


def _sample_code(call: OpCall, leaves: Sequence[Any]) -> Code:
    args, kwargs = call.unflatten(leaves)
    if not kwargs:
        return Code(repr(args))
    return Code(f"devtest.SampleInput({args[0]!r}, args={args[1:]!r}, kwargs={kwargs!r})")


def _state_lines(call: OpCall, leaves: Sequence[Any], state: ModuleState | None) -> Iterator[str]:
    if state is None:
        return
    values = {name: leaves[slot] for name, slot in call.state_slots.items()}
    yield f"op.train({values[TRAINING]!r})"
    for variable, caller in (("op", state.op), ("torch_ref", state.reference)):
        if caller and caller.names:
            own = {own_name: values[name] for name, own_name in caller.names.items()}
            yield f"{variable}.load_state_dict({own!r}, strict=False, assign=True)"


class _Writer:
    """Collects the statements that make the tensors, and the values that go to a file."""

    def __init__(self, on_cpu: bool) -> None:
        self._on_cpu = on_cpu
        self._statements: list[str] = []
        self._saved: dict[str, torch.Tensor] = {}
        self._modules = {"devtest", "torch"}
        self._taken = {*_TAKEN_NAMES, *_USED_BUILTINS, *_ASSERTION_NAMES, *keyword.kwlist}

    def leaves_of(self, call: OpCall, suffix: str) -> list[Any]:
        leaves = list(call.leaves)
        # These come first, so that no tensor is named after a module that they import.
        for slot, (name, leaf) in enumerate(zip(call.names, call.leaves, strict=True)):
            is_tensor = type(leaf) is TensorArg
            if not (is_tensor or (name in call.defaults and leaf == call.defaults[name])):
                leaves[slot] = Code(self._value(self._new_variable(name, suffix), leaf))
        for slot, arg in call.tensors.items():
            if arg.same_as is None:
                self._assign(variable := self._new_variable(call.names[slot], suffix), arg)
                leaves[slot] = Code(variable)
            else:
                leaves[slot] = leaves[arg.same_as]
        return leaves

    def _new_variable(self, leaf_name: str, suffix: str) -> str:
        """Return a valid name like that of an argument, which the code does not use yet."""
        name = re.sub(r"\W+", "_", unicodedata.normalize("NFKC", leaf_name)).strip("_") + suffix
        if not name.isidentifier():
            name = "arg" + re.sub(r"\W", "", name, flags=re.ASCII)
        while name in self._taken or any(name == x.partition(".")[0] for x in self._modules):
            name += "_"
        self._taken.add(name)
        return name

    def lines(self) -> list[str]:
        lines = [f"import {', '.join(sorted(self._modules))}"]
        if self._saved:
            try:
                lines.append(f"saved = torch.load({str(_save(self._saved))!r}, weights_only=True)")
            except (OSError, UsageError) as error:
                lines.append(f"# {error} The input is in the finding's `args` and `kwargs`.")
        return lines + self._statements

    def _value(self, name: str, value: Any) -> str:
        if isinstance(value, torch.Tensor):  # It is sparse, for example.
            self._saved[name] = value.detach().cpu()
            return f"saved[{name!r}].to({str(value.device)!r})"
        if isinstance(value, _LITERALS + _TORCH_LITERALS) and not isinstance(value, enum.Enum):
            return _literal(value)
        owner = type(value) if isinstance(value, enum.Enum) else value
        path = getattr(owner, "__qualname__", "<none>")
        if "<" not in path and (module := getattr(owner, "__module__", None)):
            self._modules.add(module)
            path = value.__name__ if module.startswith("torch") and owner is value else path
            return f"{module}.{path}" + (f".{value.name}" if owner is not value else "")
        self._statements.append(f"# Set {name} to the sample's {type(value).__name__} first.")
        return name

    def _assign(self, name: str, arg: TensorArg) -> None:
        shape, strides = tuple(arg.values.shape), arg.strides or arg.values.stride()
        values = arg.values[tuple(slice(None if stride else 1) for stride in strides)]
        device = "" if self._on_cpu or arg.device.type == "cpu" else f"device='{arg.device}'"
        options = ", ".join(filter(None, [f"dtype={values.dtype}", device]))
        if (code := _tensor_literal(values, options)) is None:
            self._saved[name] = values.clone()
            code = f"saved[{name!r}]" + (f".to({device})" if device else "")
        if 0 in strides and values.numel():
            code += f".expand({shape})"
        self._statements.append(f"{name} = {code}")
        if not (arg.has_plain_layout or 0 in strides):
            size = arg.offset + storage_span(values.shape, strides)
            fill = "zeros" if size + GUARD_SIZE < HUGE_STORAGE else "empty"
            view = f"torch.{fill}({size}, {options}).as_strided({shape}, {strides}, {arg.offset})"
            self._statements.append(f"{name} = {view}.copy_({name})")


def _save(tensors: dict[str, torch.Tensor]) -> Path:
    """Write the tensors to a file that is named after its contents."""
    torch.save(tensors, buffer := io.BytesIO())
    digest = hashlib.sha256()
    for name, x in tensors.items():
        dense = x.to_dense().contiguous().view(-1)
        digest.update(
            f"{name} {x.dtype} {x.shape}".encode() + dense.view(torch.uint8).numpy().tobytes()
        )
    path = Path(settings.cache_folder(), "reproductions", f"{digest.hexdigest()[:16]}.pt")
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path, buffer.getvalue())
    return path


def repeat(values: torch.Tensor, count: int) -> torch.Tensor:
    return values.repeat(math.ceil(count / max(len(values), 1)))[:count]


def _tensor_literal(values: torch.Tensor, options: str) -> str | None:
    """Return an expression for a contiguous tensor, or None if it has too many values."""
    flat, count = values.flatten(), values.numel()
    prefixes = [flat] if count <= MAX_LITERALS else [flat[:period] for period in (1, *PERIODS)]
    prefix = next((x for x in prefixes if same_bits(repeat(x, count), flat)), None)
    if prefix is None:
        return None
    numbers = ", ".join(_shortest_literal(x, values.dtype) for x in prefix.tolist())
    code = f"torch.tensor([{numbers}], {options})"
    if len(prefix) < count:
        code += f".repeat({math.ceil(count / len(prefix))})[:{count}]"
    return code if values.dim() == 1 else f"{code}.view({tuple(values.shape)})"


def _shortest_literal(value: Any, dtype: torch.dtype) -> str:
    """Write a number with the fewest digits that round to the same value in ``dtype``."""
    if not isinstance(value, float) or not math.isfinite(value):
        return _literal(value)
    candidates = (float(f"{value:.{digits}g}") for digits in range(1, 18))
    return repr(next(x for x in candidates if torch.tensor(x, dtype=dtype).item() == value))


def _literal(value: Any) -> str:
    if isinstance(value, complex):
        return f"complex({_literal(value.real)}, {_literal(value.imag)})"
    if isinstance(value, float):
        return repr(float(value)).replace("inf", "torch.inf").replace("nan", "torch.nan")
    return f"torch.{value!r}" if isinstance(value, torch.device) else repr(value)
