"""Counting work, so that a search does the same on every machine, however busy it is.

The unit is what the checks spend on one element, which is about a tenth of a microsecond. The cost
of an operator's own code is not known in advance: it may loop in Python, or be quadratic in a
length. ``measure`` finds it by counting what one call executes.
"""

import contextlib
import gc
import itertools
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
# A call with changed scalars may cost this much, or this many times as much as its sample.
_MAX_WORK, _MAX_BYTES, _MAX_GROWTH = 5e5, 32 * _MEBIBYTE, 16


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
    return meter.cost


def measure_within_limit(
    op: OpUnderTest, call: OpCall, runs_operator: bool, usual: Cost, growth: float
) -> Cost | None:
    """Like ``measure``, but stop the call and return None once it costs far more than ``usual``.

    ``growth`` is how many times larger its tensors are than those on which that was measured.
    """
    factor = _MAX_GROWTH * max(growth, 1)
    meter = _LimitedMeter(
        max(_MAX_WORK, factor * usual.work), max(_MAX_BYTES, factor * usual.memory)
    )
    is_rejected = False
    with contextlib.suppress(_LimitReached), meter:
        if op.reference:
            is_numpy = isinstance(op.reference, NumpyReference)
            arrays = meter.counting_arrays() if is_numpy else contextlib.nullcontext()
            with arrays, meter.counting_lines():
                is_rejected = error_from(op.expected, call) is not None
        if runs_operator and not is_rejected:
            with meter.counting_lines():
                error_from(op.run, call)
    return None if meter.is_over_limit else meter.cost


class _Meter(KernelMode):
    def __init__(self) -> None:
        super().__init__()
        self.lines, self.arithmetic, self.memory = 0, 0.0, 0.0
        self._array_bytes_before: int | None = None

    @property
    def cost(self) -> Cost:
        return Cost(lines=self.lines * _PER_LINE, arithmetic=self.arithmetic, memory=self.memory)

    def after_torch_operator(self, func: Any, args: Any, kwargs: Any, result: Any) -> Any:
        self.arithmetic += _PER_OPERATOR
        if not func.is_view:
            inputs, outputs = tensor_leaves(args), tensor_leaves(result)
            self.arithmetic += _PER_ELEMENT * sum(x.numel() for x in (*inputs, *outputs))
            self.arithmetic += _PER_PRODUCT * _count_products(func.__name__, inputs, outputs)
            self.memory = max([self.memory, *(y.numel() * y.itemsize for y in outputs)])
        return result

    def _counts_lines_of(self, module_name: str) -> bool:
        return not is_library(module_name)

    def _count_line(self) -> None:
        self.lines += 1

    @contextlib.contextmanager
    def counting_lines(self) -> Iterator[None]:
        def count(frame: Any, event: str, argument: Any) -> Callable[..., Any]:
            self._count_line()
            return count

        def enter(frame: Any, event: str, argument: Any) -> Callable[..., Any] | None:
            return count if self._counts_lines_of(frame.f_globals.get("__name__") or "") else None

        previous, was_collecting = sys.gettrace(), gc.isenabled()
        gc.disable()  # A collection runs finalizers and callbacks, whose lines would be counted.
        sys.settrace(enter)
        try:
            yield
        finally:
            sys.settrace(previous)
            if was_collecting:
                gc.enable()

    @contextlib.contextmanager
    def counting_arrays(self) -> Iterator[None]:
        """NumPy reports only its memory. Whole mebibytes hide the noise of Python's objects."""
        was_tracing = tracemalloc.is_tracing()
        if not was_tracing:
            tracemalloc.start()
        tracemalloc.reset_peak()
        self._array_bytes_before, _ = tracemalloc.get_traced_memory()
        try:
            yield
        finally:
            peak, self._array_bytes_before = self._peak_of_arrays(), None
            if not was_tracing:
                tracemalloc.stop()
            self.arithmetic += _PER_ARRAY_BYTE * peak
            self.memory = max(self.memory, peak / 2)

    def _peak_of_arrays(self) -> int:
        if (before := self._array_bytes_before) is None:
            return 0
        return (tracemalloc.get_traced_memory()[1] - before) // _MEBIBYTE * _MEBIBYTE


class _LimitReached(BaseException):
    """Stops a call. It is no ``Exception``, which the operator's code might catch."""


class _LimitedMeter(_Meter):
    """Stops a call that passes a limit, if possible before it makes the large tensor."""

    def __init__(self, max_work: float, max_bytes: float) -> None:
        super().__init__()
        self._max_work, self._max_bytes = max_work, max_bytes
        self._package: str | None = None

    @property
    def is_over_limit(self) -> bool:
        memory = max(self.memory, self._peak_of_arrays() / 2)
        return self.lines * _PER_LINE + self.arithmetic > self._max_work or memory > self._max_bytes

    def before_torch_operator(self, func: Any, args: Any) -> None:
        self.memory = max(self.memory, _predict_bytes(func, args))
        if self.is_over_limit:
            raise _LimitReached

    def _counts_lines_of(self, module_name: str) -> bool:
        """Count only the package that is called. Another may be a compiler with a cold cache."""
        if is_library(module_name) or module_name.startswith("namedtuple_"):
            return False
        package = module_name.partition(".")[0]
        self._package = self._package or package
        return package == self._package

    def _count_line(self) -> None:
        self.lines += 1
        if self.is_over_limit:
            raise _LimitReached

    def counting_lines(self) -> Any:
        self._package = None
        return super().counting_lines()


def _predict_bytes(func: Any, args: Any) -> int:
    """Estimate the size of the result of a broadcast or a factory. For others, return 0."""
    tensors = [x for x in tensor_leaves(args) if not x.is_nested]
    if torch.Tag.pointwise in func.tags and tensors:
        dims = itertools.zip_longest(*(x.shape[::-1] for x in tensors), fillvalue=1)
        count = math.prod(max(sizes) if all(sizes) else 0 for sizes in dims)
        return count * max(x.itemsize for x in tensors)
    if not tensors and args and isinstance(args[0], list | tuple):
        return 4 * math.prod(size for size in args[0] if type(size) is int)
    return 0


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
