"""Checks that every other way to call an operator agrees with the plain call of its function.

These ways are methods, Python operators, aliases, in-place forms, ``out=``, ``torch.compile`` and
``torch.export``.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from devtest.compare.tolerance import is_inexact
from devtest.core.global_state import set_rng_seed
from devtest.numerics.error_models import relative_tolerance, root_mean_square
from devtest.numerics.gradient_checks import random_cotangents
from devtest.opcheck.call import Arguments, TensorArg
from devtest.opcheck.memory import GuardedTensor
from devtest.opcheck.reference import as_array
from devtest.opcheck.refusals import is_refusal
from devtest.opcheck.suite.context import OpTestContext
from devtest.opinfo import calls
from devtest.opinfo.info import Function, OpInfo
from devtest.opinfo.ops_decorator import preferred_dtype
from devtest.opinfo.sample_input import SampleInput
from devtest.tensors import tree
from devtest.tensors.edge_cases import out_layouts
from devtest.tensors.tree import tensor_leaves
from devtest.torch_names.decorators import freeze_rng_state

__unittest = __tracebackhide__ = True

# Comparing two calls


class CallEffects(NamedTuple):
    """Everything that one call did."""

    output: Any
    arguments: list[torch.Tensor]
    """The tensor arguments, after the call."""
    gradients: tuple[torch.Tensor, ...]
    originals: list[torch.Tensor | None]
    """The same tensors before the call, with None for one that is meant to be overwritten."""


def effects_of(function: Function, sample: SampleInput) -> CallEffects:
    """Call a function on a copy of the sample, under the run's seed, and differentiate it."""
    given = (sample.input, *sample.args), sample.kwargs
    args, kwargs = tree.map_leaves(calls.clone_with_strides, given)
    with freeze_rng_state():
        set_rng_seed()
        output = function(*args, **kwargs)
    gradients: tuple[torch.Tensor, ...] = ()
    if variables := [x for x in tensor_leaves(given) if x.requires_grad]:
        selected = tensor_leaves(sample.output_process_fn_grad(output))
        if roots := [y for y in selected if y.requires_grad]:
            drawn = random_cotangents(roots, torch.Generator().manual_seed(0))
            cotangents = [v.to(y.device) for v, y in zip(drawn, roots, strict=True)]
            gradients = torch.autograd.grad(roots, variables, cotangents, materialize_grads=True)
    return CallEffects(output, tensor_leaves((args, kwargs)), gradients, [*tensor_leaves(given)])


def assert_same(
    context: OpTestContext, label: str, actual: CallEffects, expected: CallEffects
) -> None:
    """Assert that two calls have the same output, final arguments and gradients."""
    name = context.op.full_name
    for part in ("output", "arguments", "gradients"):
        x, y = getattr(actual, part), getattr(expected, part)
        heading = f"{label} and the plain call of {name} differ in their {part}."
        try:
            context.case.assertEqual(x, y, functools.partial("{}\n{}".format, heading))
        except AssertionError:
            if not _differ_by_rounding(x, y, floor=float(part == "gradients")):
                raise
    # No tolerance applies to an argument that the plain call leaves unchanged.
    versions = zip(actual.arguments, expected.arguments, expected.originals, strict=True)
    for x, y, before in versions:
        if before is None:
            continue
        if (change := calls.describe_change(x, before)) and not calls.describe_change(y, before):
            text = f"{label} changes an argument that the plain call of {name} leaves alone."
            raise AssertionError(f"{text}\n{change}")
    results = expected.arguments if expected.output is None else expected.output
    context.comparisons.append(any(map(_has_numbers, tree.leaves(results))))


def _assert_runs(
    label: str, function: Function, sample: SampleInput, advice: str = ""
) -> CallEffects:
    """Like ``effects_of``, but re-raise any exception as an ``AssertionError``."""
    try:
        return effects_of(function, sample)
    except Exception as error:
        text = f"{label} raises {calls.summarize_error(error)}\nThe plain call works. {advice}"
        raise AssertionError(text.strip()) from error


def _differ_by_rounding(actual: Any, expected: Any, floor: float) -> bool:
    """Return whether only floating tensors differ, and only by rounding at their typical magnitude.

    After cancellation, one extra rounding of an intermediate value is a large relative error. A
    small gradient has the error of the cotangent, whose magnitude is the ``floor``.
    """

    def is_near(x: Any, y: Any) -> bool:
        if not (torch.is_tensor(x) and torch.is_tensor(y)):
            return False
        if (x.shape, x.dtype, x.device) != (y.shape, y.dtype, y.device):
            return False
        rtol = relative_tolerance(y.dtype, 0) if y.itemsize > 1 else 0
        got, wanted = as_array(x), as_array(y)
        if not rtol:
            return np.array_equal(got, wanted, equal_nan=True)
        atol = rtol * max(root_mean_square(wanted), floor)
        return np.allclose(got, wanted, rtol, atol, equal_nan=True)

    first, second = tree.leaves(actual), tree.leaves(expected)
    return len(first) == len(second) and all(map(is_near, first, second))


def _has_numbers(leaf: Any) -> bool:
    """Return whether a result holds anything but NaN."""
    if isinstance(leaf, torch.Tensor):
        return not leaf.is_meta and not leaf.detach().to_dense().isnan().all()
    return leaf is not None and bool(leaf == leaf)


# Methods, operators, aliases and in-place forms


class CallForm(NamedTuple):
    """Another way to call an operator, such as a method or an alias."""

    label: str
    function: Any
    """None if the operator lacks this form."""
    needs_tensor: bool = True
    is_operator: bool = False

    def takes(self, sample: SampleInput) -> bool:
        if self.is_operator and (sample.kwargs or len(sample.args) > 1):
            return False
        return isinstance(sample.input, torch.Tensor) or not self.needs_tensor


def out_of_place_forms(op: OpInfo) -> list[CallForm]:
    forms = [CallForm("The method", op.method_variant)]
    forms.append(CallForm("The operator", op.operator_variant, is_operator=True))
    for alias in op.aliases:
        forms.append(CallForm(f"The alias {alias.name}", alias.op, needs_tensor=False))
        forms.append(CallForm(f"The method {alias.name}", alias.method_variant))
    return [form for form in forms if form.function]


def inplace_forms(op: OpInfo) -> list[CallForm]:
    forms = [CallForm("The in-place variant", op.inplace_variant)]
    forms.append(CallForm("The in-place operator", op.inplace_operator_variant, is_operator=True))
    forms += [CallForm(f"The method {alias.name}_", alias.inplace_variant) for alias in op.aliases]
    return [form for form in forms if form.function]


def check_variants(context: OpTestContext) -> None:
    """Check that the method, the operator and each alias do what the function does."""
    context.check_each_sample(functools.partial(_check_variants, context), grad=True)
    context.skip_if_nothing_compared("no sample suits its method, operator or alias")


def _check_variants(context: OpTestContext, sample: SampleInput) -> None:
    expected = effects_of(context.op.op, sample)
    for form in out_of_place_forms(context.op):
        if form.takes(sample):
            actual = _assert_runs(form.label, form.function, sample)
            assert_same(context, form.label, actual, expected)


def check_inplace(context: OpTestContext) -> None:
    """Check that each in-place form leaves the function's result in its input, and returns it."""
    grad = bool(context.op.supports_inplace_autograd)
    context.check_each_sample(functools.partial(_check_inplace, context), grad)
    context.skip_if_nothing_compared("no sample's input can hold its result")


def _check_inplace(context: OpTestContext, sample: SampleInput) -> None:
    plain = effects_of(context.op.op, sample)
    x, y = sample.input, plain.output
    are_tensors = isinstance(x, torch.Tensor) and isinstance(y, torch.Tensor)
    if not (are_tensors and x.shape == y.shape and torch.can_cast(y.dtype, x.dtype)):
        return
    result = y.to(x.dtype)
    arguments, originals = [result, *plain.arguments[1:]], [None, *plain.originals[1:]]
    expected = CallEffects(result, arguments, plain.gradients, originals)
    for form in inplace_forms(context.op):
        if form.takes(sample) and not (y.dtype is not x.dtype and _refuses(form.function, sample)):
            actual = _assert_runs(form.label, form.function, sample)
            if actual.output is not actual.arguments[0]:
                raise AssertionError(f"{form.label} does not return its input.")
            if not expected.gradients:  # eq_ gives a floating result, but eq does not.
                actual = actual._replace(gradients=())
            assert_same(context, form.label, actual, expected)


def _refuses(function: Function, sample: SampleInput) -> bool:
    error = calls.error_from(effects_of, function, sample)
    return error is not None and is_refusal(error)


# out=


def check_out(context: OpTestContext) -> None:
    """Check that ``out=`` is filled with the result and returned, in any layout."""
    context.check_each_sample(functools.partial(_check_out, context))
    context.skip_if_nothing_compared("no sample's result is made of dense tensors")


def _check_out(context: OpTestContext, sample: SampleInput) -> None:
    op = context.op
    expected = effects_of(op.op, sample)
    results, is_single = tensor_leaves(expected.output), torch.is_tensor(expected.output)
    is_dense = all(y.layout is torch.strided for y in results)
    if not (is_dense and (is_single or tree.is_iterable_of_tensors(expected.output))):
        return
    for layout in out_layouts(torch.Size()):
        label = f"out= ({layout})"
        buffers = [_out_buffer(result, layout) for result in results]
        written = [buffer.tensor for buffer in buffers]
        # Pass aliases: if the operator replaces their storage, `written` stays wrong and shows it.
        outs = [tensor.detach() for tensor in written]
        function = functools.partial(op.op, out=outs[0] if is_single else tuple(outs))
        advice = "If it takes no out=, write supports_out=False."
        actual = _assert_runs(label, function, sample, advice)
        fills_a_list = actual.output is None and not is_single  # As split_copy does.
        if not fills_a_list and list(map(id, tensor_leaves(actual.output))) != list(map(id, outs)):
            raise AssertionError(f"With {label}, {op.full_name} returns another tensor.")
        actual = actual._replace(output=written[0] if is_single else written)
        # In another layout, the same random numbers may fall on other elements.
        if op.is_random and not all(tensor.is_contiguous() for tensor in written):
            assert_same(context, label, actual, expected._replace(output=actual.output))
        else:
            assert_same(context, label, actual, expected)
        if any(buffer.was_overrun() for buffer in buffers):
            raise AssertionError(f"With {label}, {op.full_name} writes outside its elements.")


def _out_buffer(result: torch.Tensor, layout: str) -> GuardedTensor:
    """Return a tensor for ``out=``, in which every element starts out wrong."""
    values = TensorArg.of(result).values
    if is_inexact(values.dtype):
        values = torch.full_like(values, math.nan).masked_fill(values.isnan(), 1)
    else:
        values = ~values
    return GuardedTensor(TensorArg(values, result.device, out_layouts(values.shape)[layout]))


# torch.compile and torch.export


def check_compiled(context: OpTestContext, backend: str) -> None:
    """Check that the samples compile to one graph, with the eager results and gradients."""
    label = f"torch.compile with {backend}"

    def check(function: Function, sample: SampleInput) -> None:
        expected, probe = effects_of(function, sample), calls.CompileProbe(backend)
        actual = _assert_runs(label, functools.partial(probe.call, function), sample)
        if probe.has_run_a_graph:
            assert_same(context, label, actual, expected)

    _check_batched(context, check, grad=True)
    reason = "no compiled graph ran: the compiler is off, or had nothing to compile"
    context.skip_if_nothing_compared(reason)


def check_exported(context: OpTestContext) -> None:
    """Check that the samples export to a program that gives the eager results."""

    def check(function: Function, sample: SampleInput) -> None:
        expected = effects_of(function, sample)
        exported = functools.partial(calls.call_exported, function)
        actual = _assert_runs("torch.export", exported, sample)
        assert_same(context, "torch.export", actual, expected)

    _check_batched(context, check, grad=False)
    context.skip_if_nothing_compared("it has no samples to export")


def _check_batched(
    context: OpTestContext, check: Callable[[Function, SampleInput], None], grad: bool
) -> None:
    """Check all the samples in one graph, since most of the cost of tracing is fixed.

    If that fails, check them one by one, to find the sample that is wrong.
    """
    function, samples = context.op.op, list(context.samples(grad))
    if context.dtype is not preferred_dtype(context.op, context.device):
        samples = sorted(samples, key=_count_elements)[-1:]

    def call_all(batch: Sequence[Arguments]) -> list[Any]:
        return [function(*args, **kwargs) for args, kwargs in batch]

    def select(outputs: Sequence[Any]) -> list[Any]:
        return [each.output_process_fn_grad(y) for each, y in zip(samples, outputs, strict=True)]

    batch = [((each.input, *each.args), each.kwargs) for each in samples]
    if calls.error_from(check, call_all, SampleInput(batch, output_process_fn_grad=select)):
        context.check_each_sample(functools.partial(check, function), grad)


def _count_elements(sample: SampleInput) -> int:
    return sum(x.numel() for x in tensor_leaves((sample.input, sample.args, sample.kwargs)))
