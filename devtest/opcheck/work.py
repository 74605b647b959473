"""Counting work, so that a search does the same on every machine, however busy it is.

The unit is what the checks spend on one element, which is about a tenth of a microsecond. The cost
of an operator's own code is not known in advance: it may loop in Python, or be quadratic in a
length. ``measure`` finds it by counting what one call executes.
"""

import contextlib
import math
import sys
import tracemalloc
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from devtest.opcheck.call import OpCall
from devtest.opcheck.memory import KernelMode
from devtest.opcheck.operator import OpUnderTest
from devtest.opcheck.reference import NumpyReference
from devtest.opcheck.refusals import is_library
from devtest.opinfo.calls import error_from
from devtest.tensors.tree import tensor_leaves

PER_CALL = 4000
PER_INTERPRETED_ACCESS = 900
_PER_OPERATOR, _PER_LINE = 30, 5
_PER_ELEMENT, _PER_PRODUCT, _PER_ARRAY_BYTE = 0.01, 0.002, 0.02
_MEBIBYTE = 2**20


class Cost(NamedTuple):
    """The work of one input, in parts that may grow at different rates."""

    checks: float = 0.0
    interpreted: float = 0.0
    lines: float = 0.0
    arithmetic: float = 0.0
    memory: float = 0.0
    """The bytes of the largest intermediate value. It is limited on its own."""

    @property
    def work(self) -> float:
        return self.checks + self.interpreted + self.lines + self.arithmetic


def measure(op: OpUnderTest, call: OpCall, runs_operator: bool) -> Cost:
    """Run the reference, and perhaps the operator, and return what their own code costs.

    Call it after an ordinary call on the same input, so that no compilation or cache is counted.
    """
    meter = _Meter()
    with meter.counting_lines(), meter:
        if op.reference:
            is_numpy = isinstance(op.reference, NumpyReference)
            with meter.counting_arrays() if is_numpy else contextlib.nullcontext():
                error_from(op.expected, call)
        if runs_operator:
            error_from(op.run, call)
    return Cost(lines=meter.lines * _PER_LINE, arithmetic=meter.arithmetic, memory=meter.memory)


class _Meter(KernelMode):
    def __init__(self) -> None:
        super().__init__()
        self.lines, self.arithmetic, self.memory = 0, 0.0, 0.0

    def after_torch_operator(self, func: Any, args: Any, kwargs: Any, result: Any) -> Any:
        self.arithmetic += _PER_OPERATOR
        if not func.is_view:
            inputs, outputs = tensor_leaves(args), tensor_leaves(result)
            self.arithmetic += _PER_ELEMENT * sum(x.numel() for x in (*inputs, *outputs))
            self.arithmetic += _PER_PRODUCT * _count_products(func.__name__, inputs, outputs)
            self.memory = max([self.memory, *(y.numel() * y.itemsize for y in outputs)])
        return result

    @contextlib.contextmanager
    def counting_lines(self) -> Iterator[None]:
        def count(frame: Any, event: str, argument: Any) -> Callable[..., Any]:
            self.lines += 1
            return count

        def enter(frame: Any, event: str, argument: Any) -> Callable[..., Any] | None:
            return None if is_library(frame.f_globals.get("__name__") or "") else count

        previous = sys.gettrace()
        sys.settrace(enter)
        try:
            yield
        finally:
            sys.settrace(previous)

    @contextlib.contextmanager
    def counting_arrays(self) -> Iterator[None]:
        """NumPy reports only its memory. Whole mebibytes hide the noise of Python's objects."""
        was_tracing = tracemalloc.is_tracing()
        if not was_tracing:
            tracemalloc.start()
        tracemalloc.reset_peak()
        before, _ = tracemalloc.get_traced_memory()
        try:
            yield
        finally:
            peak = (tracemalloc.get_traced_memory()[1] - before) // _MEBIBYTE * _MEBIBYTE
            if not was_tracing:
                tracemalloc.stop()
            self.arithmetic += _PER_ARRAY_BYTE * peak
            self.memory = max(self.memory, peak / 2)


def _count_products(name: str, inputs: list[torch.Tensor], outputs: list[torch.Tensor]) -> float:
    """Estimate the multiplications of an operator whose work exceeds the size of its tensors."""
    if not (inputs and outputs):
        return 0
    if "attention" in name and len(inputs) > 1:
        return 4 * inputs[0].numel() * inputs[1].shape[-2:-1].numel()
    if "convolution" in name and len(inputs) > 1:
        return outputs[0].numel() * inputs[1].shape[1:].numel()
    if "mm" in name and len(inputs) > 1:
        return math.sqrt(inputs[-1].numel() * inputs[-2].numel() * outputs[0].numel())
    return 20 * inputs[0].numel() * min(inputs[0].shape[-2:], default=1) if "linalg" in name else 0


class Pace:
    """Spreads a budget evenly over a list of inputs, so that no kind of them is left out."""

    def __init__(self, budget: float, count: int) -> None:
        self._budget, self._count = budget, count
        self.spent = 0.0

    def allows(self, position: int) -> bool:
        return self.spent <= self._budget * (position / self._count + 0.05)
