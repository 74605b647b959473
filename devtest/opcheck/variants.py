"""An operator's aliases, methods, operators, in-place forms and ``out=``, held to its function."""

import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from devtest.compare.tolerance import is_inexact
from devtest.opcheck.agreement import Agreement, outcome_of, tensors_in
from devtest.opcheck.call import Operand
from devtest.opcheck.memory import Placed
from devtest.opcheck.oracle import refusals
from devtest.opinfo.info import Function, OpInfo
from devtest.opinfo.sample_input import SampleInput
from devtest.tensors.tree import is_iterable_of_tensors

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
        return refusals.is_refusal(error)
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
