"""Shrinking a failing input, and writing it as code that reproduces the failure."""

import dataclasses
import enum
import keyword
import math
import re
import time
from collections.abc import Iterator
from typing import Any

import torch

from devtest.opcheck.call import OpCall, TensorArg
from devtest.opcheck.checks.checker import InputChecker
from devtest.opcheck.findings import CheckFailure, Finding
from devtest.opcheck.inputs.derived import DerivedInput
from devtest.opcheck.memory import GUARD_SIZE, HUGE_STORAGE, materialize, storage_span
from devtest.opcheck.operator import InvalidInput, OpUnderTest

_SECONDS = 1.0
_SMALL_SIZES = (1, 2, 3, 5, 9, 17, 33)
_MAX_LITERALS = 48
_PERIODS = (7, 29)
"""A tensor that is too long to write out is tried with this many of its values, repeated."""
_WRITABLE = (type(None), int, float, complex, str, torch.dtype, torch.device, torch.memory_format)
_SEE_ARGS = "# {}. The input is in error.report.findings[i].args and .kwargs."


def shrink_to_finding(
    derived: DerivedInput, failure: CheckFailure, checker: InputChecker, shrinks_sizes: bool
) -> tuple[Finding, DerivedInput]:
    """Return the finding, and the input with only the changes that the failure needs."""
    shrinker = _Shrinker(derived, failure, checker.unreported())
    cause = shrinker.undo_needless_changes()
    if shrinks_sizes:
        shrinker.shorten_axes()
    call = shrinker.build_with_few_values()
    return make_finding(derived.sample.op, call, shrinker.failure, str(cause), checker.slack), cause


def make_finding(
    op: OpUnderTest,
    call: OpCall,
    failure: CheckFailure,
    cause: str,
    slack: float,
    on_cpu: bool = False,
) -> Finding:
    """Describe a failing call. With ``on_cpu``, this does not use the call's device."""
    options = "depth=0" if op.ref is None else "ref=ref, depth=0"
    if op.mutates:
        options += f", mutates={sorted(op.mutates)}"
    if slack != 1:
        options += f", slack={slack}"
    args, kwargs = materialize((on_cpu and call.on_cpu()) or call)
    code = _reproduction(call, options)
    return Finding(failure.check, cause, str(call), failure.text, code, args, kwargs)


class _Shrinker:
    """Replaces an input by simpler ones on which the same check still fails."""

    def __init__(self, derived: DerivedInput, failure: CheckFailure, checker: InputChecker) -> None:
        self._current, self.failure, self._checker = derived, failure, checker
        self._deadline = time.thread_time() + _SECONDS

    def undo_needless_changes(self) -> DerivedInput:
        while any(map(self._try, _simplifications(self._current))):
            pass
        return self._current

    def shorten_axes(self) -> None:
        """Make each axis as short as it can be, the longest first."""
        axes = self._current.sample.axes
        sizes = {n: self._current.sizes.get(n, axis.size) for n, axis in enumerate(axes)}
        for number in sorted(sizes, key=lambda number: -sizes[number]):
            low, high = _SMALL_SIZES[-1], sizes[number]
            if any(self._try_size(number, size, high) for size in _SMALL_SIZES):
                continue
            # The kernel may have a size limit. Bisection finds it if every larger size fails.
            while high - low > 1:
                middle = (low + high) // 2
                if self._try_size(number, middle, high):
                    high = middle
                else:
                    low = middle

    def build_with_few_values(self) -> OpCall:
        """Build the input, with repeating values if it is long and then still fails."""
        call = self._current.build()
        if any(shape.numel() > _MAX_LITERALS for shape in call.shapes()):
            for period in _PERIODS:
                if self._fails(self._current, repeating := _with_repeating_values(call, period)):
                    return repeating
        return call

    def _try_size(self, number: int, size: int, below: int) -> bool:
        current = self._current
        size = current.sample.axes[number].round_up(size)
        return size < below and self._try(current.replace(sizes={**current.sizes, number: size}))

    def _try(self, candidate: DerivedInput) -> bool:
        """Make ``candidate`` the current input if it fails too, and return whether it did."""
        fails = time.thread_time() < self._deadline and self._fails(candidate)
        if fails:
            self._current = candidate
        return fails

    def _fails(self, derived: DerivedInput, call: OpCall | None = None) -> bool:
        try:
            found = self._checker.check(derived, call)
        except InvalidInput:
            return False
        if found is None or (found.check, found.order) != (self.failure.check, self.failure.order):
            return False
        self.failure = found
        return True


def _simplifications(derived: DerivedInput) -> Iterator[DerivedInput]:
    """Yield the input without one of its changes, and then with one change made smaller."""
    unchanged = DerivedInput(derived.sample)
    for field in (each.name for each in dataclasses.fields(derived)):
        if field not in ("sample", "order", "seed") and getattr(derived, field):
            yield derived.replace(**{field: getattr(unchanged, field)})
    # Huge ints are not undone one by one: a range from a small start to a huge end is very slow.
    for field in ("sizes",) if derived.has_huge_integer else ("scalars", "sizes"):
        if len(entries := getattr(derived, field)) > 1:
            for key in entries:
                yield derived.replace(**{field: {k: v for k, v in entries.items() if k != key}})
    if (layout := derived.layout) and len(layout.slots) > 1 and not layout.shares_a_tensor:
        yield from (derived.replace(layout=layout._replace(slots=(s,))) for s in layout.slots)
    if (values := derived.values) and len(values.slots) > 1:
        yield from (derived.replace(values=values._replace(slots=(s,))) for s in values.slots)


def _with_repeating_values(call: OpCall, period: int) -> OpCall:
    """Return the call with each long tensor's values repeating after ``period`` of them."""
    changes = {}
    for slot, x in call.tensors.items():
        count = x.values.numel()
        if count > _MAX_LITERALS and 0 not in (x.strides or ()):
            values = _repeat(x.values.flatten()[:period], count).view(x.values.shape)
            changes[slot] = dataclasses.replace(x, values=values)
    return call.with_leaves(changes)


def _repeat(values: torch.Tensor, count: int) -> torch.Tensor:
    return values.repeat(math.ceil(count / max(len(values), 1)))[:count]


# Writing an input as code


class _Unquoted(str):
    """Code that appears without quotes in the ``repr`` of a container."""

    __repr__ = str.__str__


def _reproduction(call: OpCall, options: str) -> str:
    """Return code that builds the arguments and checks them, given ``op`` and perhaps ``ref``."""
    lines, leaves = [], []
    for slot, leaf in enumerate(call.leaves):
        if type(leaf) is not TensorArg:
            if not isinstance(leaf, _WRITABLE) or isinstance(leaf, enum.Enum):
                return _SEE_ARGS.format(f"{call.names[slot]} cannot be written as code")
            leaves.append(_Unquoted(_literal(leaf)))
            continue
        name = _identifier(call.names[slot if leaf.same_as is None else leaf.same_as])
        leaves.append(_Unquoted(name))
        if leaf.same_as is None:
            if (code := _tensor_code(name, leaf)) is None:
                return _SEE_ARGS.format("The values are too many to write")
            lines.append(code)
    args, kwargs = call.unflatten(leaves)
    sample = repr(args)
    if kwargs:
        sample = f"devtest.SampleInput({args[0]!r}, args={args[1:]!r}, kwargs={kwargs!r})"
    return "\n".join([*lines, f"devtest.check_op(op, [{sample}], {options})"])


def _identifier(leaf_name: str) -> str:
    name = re.sub(r"\W+", "_", leaf_name).strip("_")
    is_taken = name in ("op", "ref", "torch", "devtest") or keyword.iskeyword(name)
    return f"{name}_" if is_taken else name


def _tensor_code(name: str, arg: TensorArg) -> str | None:
    """Return statements that assign the tensor to ``name``, or None if it has too many values."""
    shape, strides = tuple(arg.values.shape), arg.strides or arg.values.stride()
    values = arg.values[tuple(slice(None if stride else 1) for stride in strides)]
    flat, count = values.flatten(), values.numel()
    prefixes = [flat] if count <= _MAX_LITERALS else [flat[:period] for period in (1, *_PERIODS)]
    # They are compared as text, in which NaN equals NaN and -0.0 differs from 0.0.
    written = str(flat.tolist())
    prefix = next((x for x in prefixes if str(_repeat(x, count).tolist()) == written), None)
    if prefix is None:
        return None
    options = f"dtype={values.dtype}"
    if arg.device.type != "cpu":
        options += f", device='{arg.device}'"
    numbers = ", ".join(_shortest_literal(x, values.dtype) for x in prefix.tolist())
    code = f"{name} = torch.tensor([{numbers}], {options})"
    if len(prefix) < count:
        code += f".repeat({math.ceil(count / len(prefix))})[:{count}]"
    if values.dim() != 1:
        code += f".view({tuple(values.shape)})"
    if 0 in strides and count:
        return f"{code}.expand({shape})"
    if arg.has_plain_layout:
        return code
    size = arg.offset + storage_span(values.shape, strides)
    storage = f"torch.{'zeros' if size + GUARD_SIZE < HUGE_STORAGE else 'empty'}({size}, {options})"
    return f"{code}\n{name} = {storage}.as_strided({shape}, {strides}, {arg.offset}).copy_({name})"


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
