"""A failing input as a few lines of Python."""

import enum
import keyword
import math
import re
from typing import Any

import torch

from devtest.opcheck.call import Call, Operand
from devtest.opcheck.memory import GUARD, SPARSE_SPAN, span

MOST_LITERALS = 48
PERIODS = (7, 29)
"""A tensor too long to write out is tried as a repeated run of its first values."""
_WRITABLE = (type(None), int, float, complex, str, torch.dtype, torch.device, torch.memory_format)
_SEE_ARGS = "# {}. The input is in error.report.findings[i].args and .kwargs."


def repeating(call: Call, period: int) -> Call:
    """Return the call with each long tensor's values repeating after ``period`` of them."""
    changes = {}
    for slot, operand in call.operands():
        count = operand.values.numel()
        if count > MOST_LITERALS and 0 not in (operand.strides or ()):
            values = _repeat(operand.values.flatten()[:period], count).view(operand.values.shape)
            changes[slot] = Operand(
                values, operand.device, operand.strides, operand.offset, operand.same_as
            )
    return call.replacing(changes)


def source(call: Call, options: str) -> str:
    """Return code that builds the arguments and checks them, given ``op`` and perhaps ``ref``."""
    lines, leaves = [], []
    for slot, leaf in enumerate(call.leaves):
        if type(leaf) is not Operand:
            if not isinstance(leaf, _WRITABLE) or isinstance(leaf, enum.Enum):
                return _SEE_ARGS.format(f"{call.names[slot]} cannot be written as code")
            leaves.append(_Code(_literal(leaf)))
            continue
        name = re.sub(
            r"\W+", "_", call.names[slot if leaf.same_as is None else leaf.same_as]
        ).strip("_")
        name += "_" * (name in ("op", "ref", "torch", "devtest") or keyword.iskeyword(name))
        leaves.append(_Code(name))
        if leaf.same_as is None:
            if (built := _tensor(name, leaf)) is None:
                return _SEE_ARGS.format("The values are too many to write")
            lines += built
    args, kwargs = call.arguments(leaves)
    sample = repr(args)
    if kwargs:
        sample = f"devtest.SampleInput({args[0]!r}, args={args[1:]!r}, kwargs={kwargs!r})"
    return "\n".join([*lines, f"devtest.check_op(op, [{sample}], {options})"])


class _Code:
    def __init__(self, text: str) -> None:
        self._text = text

    def __repr__(self) -> str:
        return self._text


def _tensor(name: str, operand: Operand) -> list[str] | None:
    values, shape = operand.values, tuple(operand.values.shape)
    strides = operand.strides or values.stride()
    values = values[tuple(slice(None if stride else 1) for stride in strides)]
    kind = f"dtype={values.dtype}" + (
        f", device='{operand.device}'" if operand.device.type != "cpu" else ""
    )
    flat, count = values.flatten(), values.numel()
    runs = [flat] if count <= MOST_LITERALS else [flat[:period] for period in (1, *PERIODS)]
    run = next(
        (run for run in runs if str(_repeat(run, count).tolist()) == str(flat.tolist())), None
    )
    if run is None:
        return None
    text = f"torch.tensor([{', '.join(_number(x, values.dtype) for x in run.tolist())}], {kind})"
    if len(run) < count:
        text += f".repeat({-(-count // len(run))})[:{count}]"
    text += f".view({tuple(values.shape)})" if values.dim() != 1 else ""
    if 0 in strides and count:
        return [f"{name} = {text}.expand({shape})"]
    if not (operand.strides or operand.offset):
        return [f"{name} = {text}"]
    size = operand.offset + span(values.shape, strides)
    storage = f"torch.{'zeros' if size + GUARD < SPARSE_SPAN else 'empty'}({size}, {kind})"
    return [
        f"{name} = {text}",
        f"{name} = {storage}.as_strided({shape}, {strides}, {operand.offset}).copy_({name})",
    ]


def _repeat(run: torch.Tensor, count: int) -> torch.Tensor:
    return run.repeat(-(-count // max(len(run), 1)))[:count]


def _number(value: Any, dtype: torch.dtype) -> str:
    """Write the fewest digits that give the stored value back."""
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
