"""Holding another way of calling an operator to the plain call."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple
from unittest import SkipTest

import numpy as np
import torch
from torch.utils import _pytree as pytree

from devtest.compare.tolerance import is_inexact
from devtest.core.global_state import set_rng_seed
from devtest.core.testcase import TestCase
from devtest.numerics.error_models import relative_tolerance, root_mean_square
from devtest.opcheck.backward import cotangents_for
from devtest.opcheck.call import Operand
from devtest.opcheck.known_failures import Excuses
from devtest.opcheck.memory import Placed
from devtest.opcheck.operator import as_array
from devtest.opcheck.oracle import error_classification
from devtest.opinfo.calls import (
    CompileProbe,
    call_exported,
    clone_with_strides,
    describe_change,
    summarize,
)
from devtest.opinfo.info import Function, OpInfo
from devtest.opinfo.ops_decorator import preferred_dtype
from devtest.opinfo.sample_input import SampleInput
from devtest.tensors.tree import is_iterable_of_tensors, map_leaves
from devtest.torch_names.scoped_settings import freeze_rng_state

__unittest = __tracebackhide__ = True


class Outcome(NamedTuple):
    """All that one call did."""

    output: Any
    arguments: list[torch.Tensor]
    """The tensors that it was given, as it left them."""
    gradients: tuple[torch.Tensor, ...]
    originals: list[torch.Tensor | None]
    """The same tensors before the call, with None for one that is meant to be overwritten."""


def tensors_in(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def outcome_of(function: Function, sample: SampleInput) -> Outcome:
    """Call a function on a copy of the sample, under the run's seed, and differentiate it."""
    given = (sample.input, *sample.args), sample.kwargs
    args, kwargs = map_leaves(clone_with_strides, given)
    variables = [x for x in tensors_in(given) if x.requires_grad]
    with freeze_rng_state():
        set_rng_seed()
        output = function(*args, **kwargs)
    picked = tensors_in(sample.output_process_fn_grad(output)) if variables else []
    gradients: tuple[torch.Tensor, ...] = ()
    if roots := [y for y in picked if y.requires_grad]:
        cotangents = cotangents_for(roots, torch.Generator().manual_seed(0))
        seeds = [each.values.to(each.device) for each in cotangents]
        gradients = torch.autograd.grad(roots, variables, seeds, materialize_grads=True)
    return Outcome(output, tensors_in((args, kwargs)), gradients, [*tensors_in(given)])


class Agreement:
    """Compares calls with the plain one, and knows whether any comparison meant something."""

    def __init__(
        self, case: TestCase, op: OpInfo, device: str, dtype: torch.dtype, excuses: Excuses
    ) -> None:
        self.op, self.device, self.dtype = op, device, dtype
        self._case, self._excuses = case, excuses
        self._has_compared = self._has_judged = False

    def samples(self, grad: bool = True) -> Iterator[SampleInput]:
        """Yield the samples, which require grad if that is wanted and the operator has one."""
        op, device, dtype = self.op, self.device, self.dtype
        grad = grad and dtype in op.supported_backward_dtypes(device)
        return self._excuses.supported(op.sample_inputs(device, dtype, requires_grad=grad))

    def each(self, check: Callable[[SampleInput], None], grad: bool = True) -> None:
        """Check every sample, and go on after a failure that is a known defect."""
        for sample in self.samples(grad):
            try:
                check(sample)
            except Exception as error:
                if not self._excuses.cover_error(error, sample):
                    raise

    @contextlib.contextmanager
    def blaming(self, what: str, advice: str = "") -> Iterator[None]:
        """Make a failure of an error in a call that ought to work, since the plain one did."""
        try:
            yield
        except Exception as error:
            text = f"{what} raises {summarize(error)}\nThe plain call works. {advice}"
            raise AssertionError(text.strip()) from error

    def hold(self, what: str, actual: Outcome, expected: Outcome) -> None:
        """Assert that two calls gave, left behind and passed back the same."""
        for part in ("output", "arguments", "gradients"):
            x, y = getattr(actual, part), getattr(expected, part)
            heading = f"{what} and the plain call of {self.op.full_name} differ in their {part}."
            try:
                self._case.assertEqual(x, y, functools.partial("{}\n{}".format, heading))
            except AssertionError:
                if not _differ_by_rounding(x, y):
                    raise
        self._hold_unchanged(what, actual, expected)
        results = expected.arguments if expected.output is None else expected.output
        self._has_compared = True
        self._has_judged |= any(map(_is_telling, pytree.tree_leaves(results)))

    def _hold_unchanged(self, what: str, actual: Outcome, expected: Outcome) -> None:
        """No tolerance excuses a change in an argument that the plain call leaves alone."""
        versions = zip(actual.arguments, expected.arguments, expected.originals, strict=True)
        for x, y, before in versions:
            if (
                before is not None
                and (change := describe_change(x, before))
                and not describe_change(y, before)
            ):
                raise AssertionError(
                    f"{what} changes an argument that the plain call of {self.op.full_name} "
                    f"leaves alone.\n{change}"
                )

    def conclude(self, otherwise: str) -> None:
        """Skip unless something was judged. ``otherwise`` says why nothing may have been tried."""
        if not self._has_judged:
            reason = "every output is empty or NaN" if self._has_compared else otherwise
            raise SkipTest(f"{self.op.full_name}: {reason}")


def _differ_by_rounding(actual: Any, expected: Any) -> bool:
    """In 16 bits, one more rounding on the way is large beside an element that has cancelled."""

    def is_near(x: Any, y: Any) -> bool:
        if not (torch.is_tensor(x) and torch.is_tensor(y)):
            return False
        if (x.shape, x.dtype, x.device) != (y.shape, y.dtype, y.device):
            return False
        unit = relative_tolerance(y.dtype, 0) if y.itemsize == 2 else 0
        got, wanted = as_array(x), as_array(y)
        if not unit:
            return np.array_equal(got, wanted, equal_nan=True)
        return np.allclose(got, wanted, unit, unit * root_mean_square(wanted), equal_nan=True)

    first, second = pytree.tree_leaves(actual), pytree.tree_leaves(expected)
    return len(first) == len(second) and all(map(is_near, first, second))


def _is_telling(leaf: Any) -> bool:
    if isinstance(leaf, torch.Tensor):
        return not leaf.is_meta and not leaf.detach().to_dense().isnan().all()
    return leaf is not None and bool(leaf == leaf)


__unittest = __tracebackhide__ = True

_OUT_LAYOUTS = ("contiguous", "with gaps", "transposed")


class _Variant(NamedTuple):
    label: str
    function: Function
    needs_tensor: bool = True
    is_operator: bool = False

    def takes(self, sample: SampleInput) -> bool:
        if self.is_operator and (sample.kwargs or len(sample.args) > 1):
            return False
        return isinstance(sample.input, torch.Tensor) or not self.needs_tensor


def check_other_names(agreement: Agreement) -> None:
    """Check that the method, the operator and each alias do what the function does."""

    def check(sample: SampleInput) -> None:
        expected = outcome_of(agreement.op.op, sample)
        for variant in other_names(agreement.op):
            if variant.takes(sample):
                with agreement.blaming(variant.label):
                    actual = outcome_of(variant.function, sample)
                agreement.hold(variant.label, actual, expected)

    agreement.each(check)
    agreement.conclude("no sample suits its method, operator or alias")


def check_inplace(agreement: Agreement) -> None:
    """Check that each in-place form leaves the function's result in its input, and returns it."""
    check = functools.partial(_check_inplace, agreement)
    agreement.each(check, grad=bool(agreement.op.supports_inplace_autograd))
    agreement.conclude("no sample's input can hold its result")


def check_out(agreement: Agreement) -> None:
    """Check that ``out=`` is filled with the result, in any layout and no further, and returned."""
    agreement.each(functools.partial(_check_out, agreement), grad=False)
    agreement.conclude("no sample's result is made of dense tensors")


def _check_inplace(agreement: Agreement, sample: SampleInput) -> None:
    expected = outcome_of(agreement.op.op, sample)
    if not _can_hold(sample.input, expected.output):
        return
    is_cast = expected.output.dtype is not sample.input.dtype
    result = expected.output.to(sample.input.dtype)
    expected = expected._replace(
        output=result,
        arguments=[result, *expected.arguments[1:]],
        originals=[None, *expected.originals[1:]],
    )
    for variant in inplace_forms(agreement.op):
        if variant.takes(sample) and not (is_cast and _refuses(variant.function, sample)):
            with agreement.blaming(variant.label):
                actual = outcome_of(variant.function, sample)
            if actual.output is not actual.arguments[0]:
                raise AssertionError(f"{variant.label} does not return its input.")
            if not expected.gradients:  # As for eq_, whose result is floating only in place.
                actual = actual._replace(gradients=())
            agreement.hold(variant.label, actual, expected)


def _check_out(agreement: Agreement, sample: SampleInput) -> None:
    op = agreement.op
    expected = outcome_of(op.op, sample)
    results = tensors_in(expected.output)
    is_single = isinstance(expected.output, torch.Tensor)
    if not (is_single or is_iterable_of_tensors(expected.output)):
        return
    for layout in _OUT_LAYOUTS if all(y.layout is torch.strided for y in results) else ():
        label = f"out= ({layout})"
        places = [_spoilt_place(result, layout) for result in results]
        # The operator gets aliases, so that it cannot hide a swap of their memory.
        outs = [place.tensor.detach() for place in places]
        function = functools.partial(op.op, out=outs[0] if is_single else tuple(outs))
        with agreement.blaming(label, "If it takes no out=, write supports_out=False."):
            actual = outcome_of(function, sample)
        fills_a_list = actual.output is None and not is_single  # As split_copy does.
        if not fills_a_list and list(map(id, tensors_in(actual.output))) != list(map(id, outs)):
            raise AssertionError(f"With {label}, {op.full_name} returns another tensor.")
        written = [place.tensor for place in places]
        actual = actual._replace(output=written[0] if is_single else written)
        if op.is_random and layout != "contiguous":  # The numbers may be drawn in another order.
            expected = expected._replace(output=actual.output)
        agreement.hold(label, actual, expected)
        if any(place.was_overrun() for place in places):
            raise AssertionError(f"With {label}, {op.full_name} writes outside its elements.")


def other_names(op: OpInfo) -> Iterator[_Variant]:
    if op.method_variant:
        yield _Variant("The method", op.method_variant)
    if op.operator_variant:
        yield _Variant("The operator", op.operator_variant, is_operator=True)
    for alias in op.aliases:
        yield _Variant(f"The alias {alias.name}", alias.op, needs_tensor=False)
        if alias.method_variant:
            yield _Variant(f"The method {alias.name}", alias.method_variant)


def inplace_forms(op: OpInfo) -> Iterator[_Variant]:
    if op.inplace_variant:
        yield _Variant("The in-place variant", op.inplace_variant)
    if op.inplace_operator_variant:
        yield _Variant("The in-place operator", op.inplace_operator_variant, is_operator=True)
    for alias in op.aliases:
        if alias.inplace_variant:
            yield _Variant(f"The method {alias.name}_", alias.inplace_variant)


def _can_hold(input: Any, result: Any) -> bool:
    if not (isinstance(input, torch.Tensor) and isinstance(result, torch.Tensor)):
        return False
    return input.shape == result.shape and torch.can_cast(result.dtype, input.dtype)


def _refuses(function: Function, sample: SampleInput) -> bool:
    try:
        outcome_of(function, sample)
    except Exception as error:
        return error_classification.is_refusal(error)
    return False


def _spoilt_place(result: torch.Tensor, layout: str) -> Placed:
    """Return room for a result, in which every element is wrong to begin with."""
    values = Operand.of(result).values
    if is_inexact(values.dtype):
        values = torch.full_like(values, math.nan).masked_fill(values.isnan(), 1)
    else:
        values = ~values
    strides = values.stride()
    if layout == "with gaps":
        strides = tuple(2 * stride for stride in strides)
    elif layout == "transposed":
        strides = torch.empty(values.shape[::-1], device="meta").stride()[::-1]
    return Placed(Operand(values, result.device, strides))


__unittest = __tracebackhide__ = True


def check_compiled(agreement: Agreement, backend: str) -> None:
    """Check that the samples compile to one graph, with eager's results and gradients."""
    label = f"torch.compile with {backend}"

    def check(function: Function, sample: SampleInput) -> None:
        expected, compiler = outcome_of(function, sample), CompileProbe(backend)
        with agreement.blaming(label):
            actual = outcome_of(functools.partial(compiler.call, function), sample)
        if compiler.has_run_a_graph:
            agreement.hold(label, actual, expected)

    _together_then_apart(agreement, check, grad=True)
    agreement.conclude("no compiled graph ran: the compiler is off, or had nothing to compile")


def check_exported(agreement: Agreement) -> None:
    """Check that the samples export to a program that gives eager's results."""

    def check(function: Function, sample: SampleInput) -> None:
        expected = outcome_of(function, sample)
        with agreement.blaming("torch.export"):
            actual = outcome_of(functools.partial(call_exported, function), sample)
        agreement.hold("torch.export", actual, expected)

    _together_then_apart(agreement, check, grad=False)
    agreement.conclude("it has no samples to export")


def _together_then_apart(
    agreement: Agreement, check: Callable[[Function, SampleInput], None], grad: bool
) -> None:
    """Most of a capture's cost is fixed, so samples get one each only to say which is at fault."""
    op = agreement.op
    samples = list(agreement.samples(grad))
    if agreement.dtype is not preferred_dtype(op, agreement.device):
        samples = sorted(samples, key=_count_elements)[-1:]
    function = op.op

    def every_call(calls: Sequence[tuple[Any, Any]]) -> list[Any]:
        return [function(*args, **kwargs) for args, kwargs in calls]

    def picked(outputs: Sequence[Any]) -> list[Any]:
        return [each.output_process_fn_grad(y) for each, y in zip(samples, outputs, strict=True)]

    calls = [((each.input, *each.args), each.kwargs) for each in samples]
    try:
        check(every_call, SampleInput(calls).with_metadata(output_process_fn_grad=picked))
    except Exception:
        pass
    else:
        return
    agreement.each(functools.partial(check, function), grad)


def _count_elements(sample: SampleInput) -> int:
    return sum(x.numel() for x in tensors_in((sample.input, sample.args, sample.kwargs)))
