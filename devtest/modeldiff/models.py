"""``diff_models``: finding the module that introduces an error.

The candidate runs once, and its calls are traced. The reference then runs:

1. by itself, to measure the total error at each output;
2. on the candidate's values in each dtype that the candidate uses, to learn how much error
   rounding alone causes;
3. on the candidate's values in float64, to judge each module against that baseline.

Runs 2 and 3 are replays. Wherever both models pass a tensor into or out of a module, the replay
hands the two tensors to a visitor, and then replaces the reference's with the candidate's. Each
module of the reference thus computes from the candidate's own inputs, so a difference in its output
cannot come from an earlier module. A tensor with no counterpart, such as a mask that a fused kernel
lacks, is left alone.
"""

import contextlib
import dataclasses
import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from devtest._base import introspection
from devtest._compat.torch_tensors import version_of
from devtest.compare.tolerance import is_inexact
from devtest.errors import UsageError
from devtest.modeldiff import instrumentation, saved_values, verdicts
from devtest.modeldiff.instrumentation import ROOT, Args, Kwargs, ModelRunner, named_tensors
from devtest.modeldiff.measurement import ErrorStats, locate_errors, measure
from devtest.modeldiff.report import ModelDiff, ModuleStep
from devtest.modeldiff.rules import DiffRules, Patterns, PatternTable
from devtest.modeldiff.saved_values import Value, ValueKey, cpu_tensor, memory_reader, to_value
from devtest.modeldiff.verdicts import DiffRow, ErrorLimits, format_count, format_error
from devtest.numerics.error_models import least_precise
from devtest.tensors import tree
from devtest.tensors.dtype_sets import dtype_name

__unittest = __tracebackhide__ = True

TensorsByPath = dict[str, torch.Tensor]
"""Tensors under paths such as ``input.0`` and ``output.logits``."""

_MAX_ROUNDING_ERROR = 0.125
"""If the reference's own error in the candidate's dtype exceeds this, this becomes the limit.

It is not an upper bound on the limit: if the reference's own error is 12%, the limit is 36%.
"""


def diff_models(
    reference: nn.Module,
    candidate: nn.Module,
    /,
    *inputs: Any,
    rename: Mapping[str, str] | None = None,
    thresholds: Mapping[str, float | str] | None = None,
    ignore: Patterns = (),
    **keywords: Any,
) -> ModelDiff:
    """Find the modules of ``candidate`` that introduce more error than their dtype explains.

    Each module of the reference is run in float64 on the input that the candidate's module got, so
    error that comes from earlier modules does not count. A module may have three times the error
    that the reference has in the same dtype, or the rounding error of one operator if that is more.
    The models, the inputs and the random number generators are left unchanged.

    A pattern matches a module's name and everything below it, and ``*`` matches any text.

    Args:
        reference: The model that is known to be correct.
        candidate: The model to check.
        *inputs: Positional arguments for both models. Each model gets a copy, on its own device
            and in its own floating dtype.
        rename: A map from patterns for the reference's modules to the candidate's names for them.
        thresholds: A map from patterns for the candidate's modules to the relative error to allow,
            such as 0.05 or ``"5%"``.
        ignore: Patterns for modules whose tensors mean different things in the two models. Such a
            module is checked only as a part of its caller, as is one that only one model has.
        **keywords: Keyword arguments for both models, converted as ``inputs`` are.

    Returns:
        A :class:`ModelDiff`. Check its ``passed`` or ``first_divergence``, or print it.

    Raises:
        UsageError: If a pattern outside ``ignore`` matches nothing, if a model is lazy or
            TorchScript, or if the models return no finite number to compare.

    Example:
        >>> import copy, torch
        >>> from torch import nn
        >>> from devtest import diff_models
        >>> reference = nn.Sequential(nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 64))
        >>> candidate = copy.deepcopy(reference).bfloat16()
        >>> x = torch.randn(32, 64)
        >>> diff_models(reference, candidate, x).passed
        True
        >>> candidate[1] = nn.SiLU()
        >>> diff_models(reference, candidate, x).first_divergence
        '1'
    """
    rules = DiffRules(rename, thresholds, ignore=ignore)
    original, candidate_modules = map(instrumentation.observable_modules, (reference, candidate))
    rules.check_all_match(list(original), [name or ROOT for name in candidate_modules])
    renamed: dict[str, nn.Module] = {}
    for name, module in original.items():
        if renamed.setdefault(new := name and rules.renaming.apply(name), module) is not module:
            raise UsageError(f"The renaming gives two modules the name {new!r}.")
    tracer = ModelRunner(candidate, candidate_modules, inputs, keywords).run_first(CallTracer)

    calls = {name: c for name, c in tracer.calls.items() if not name or rules.filter.accepts(name)}
    errors = _ErrorAttribution(rules.thresholds)
    runner = ModelRunner(reference, renamed, inputs, keywords)
    alone = runner.run_first(lambda: ReferenceReplay(calls, errors.add_total, substitute=False))
    calls = {name: some for name, some in calls.items() if len(some) == alone.call_counts[name]}
    if "" not in calls:
        raise UsageError(
            "The models cannot be compared: one model's __call__ does not run forward hooks, "
            "or the models call themselves a different number of times."
        )

    notes = []
    if reference.training != candidate.training:
        notes.append("One model is in training mode, and the other is not.")
    if unpaired := len(tracer.calls) - len(calls):
        count = format_count(unpaired, "module")
        causes = "ignored, missing from the reference, or called a different number of times"
        notes.append(f"Checked only as a part of the calling module: {count} ({causes}).")
    notes += _replay_reference(runner, calls, errors)

    steps = errors.steps
    first = next((step for step in steps if not step.row.passed), None)
    results = [step.row.measured for step in steps if step.is_output and not step.module]
    if not (first or any(measured and measured.has_numbers for measured in results)):
        raise UsageError(
            "diff_models had no number to compare: the model returns no tensor with finite values."
        )
    return ModelDiff(steps, tuple(notes), first and calls[first.module][first.call].arguments)


def assert_models_close(
    reference: nn.Module, candidate: nn.Module, /, *inputs: Any, **keywords: Any
) -> None:
    """Assert that :func:`diff_models` finds no module that diverges.

    Args:
        reference: The model that is known to be correct.
        candidate: The model to check.
        *inputs: Positional arguments for both models.
        **keywords: ``rename``, ``thresholds`` and ``ignore`` as for ``diff_models``. Any others
            are keyword arguments for both models.

    Raises:
        AssertionError: If a module diverges. The message is the full report.
    """
    if not (diff := diff_models(reference, candidate, *inputs, **keywords)).passed:
        raise AssertionError(f"The models diverge!\n{diff}")


# Tracing the candidate


@dataclasses.dataclass(eq=False)
class TracedCall:
    """One call of one of the candidate's modules, with copies of its tensors on the CPU."""

    name: str
    number: int
    """How many times the module was called before."""
    module: nn.Module
    arguments: dict[int | str, Any]
    inputs: TensorsByPath
    precision: torch.dtype
    """The least precise dtype that this call, or one inside it, was seen to use."""
    start_time: int
    end_time: int = -1
    """Both times are from a counter that advances whenever a call starts or ends."""
    outputs: TensorsByPath = dataclasses.field(default_factory=dict)


TracedCalls = Mapping[str, Sequence[TracedCall]]


class CallTracer:
    """A ``CallObserver`` for the candidate, which collects each module's calls in ``calls``."""

    def __init__(self) -> None:
        self.calls: dict[str, list[TracedCall]] = {}
        self._stack: list[TracedCall] = []
        self._clock = itertools.count()
        self._latest_copies: dict[int, torch.Tensor] = {}

    def enter(self, name: str, module: nn.Module, args: Args, kwargs: Kwargs) -> None:
        arguments = instrumentation.merge_arguments(args, kwargs)
        inputs = self._copy(originals := named_tensors(arguments, "input"))
        dtypes = [tensor.dtype for tensor in (*inputs.values(), *module.parameters())]
        for device in {tensor.device.type for _, tensor in originals}:
            if torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device):
                dtypes.append(torch.get_autocast_dtype(device))
        precision = least_precise(torch.float64, *dtypes)
        copies = _replace(arguments, "input", inputs)
        calls = self.calls.setdefault(name, [])
        call = TracedCall(name, len(calls), module, copies, inputs, precision, next(self._clock))
        calls.append(call)
        self._stack.append(call)

    def leave(self, name: str, module: nn.Module, args: Args, output: Any) -> None:
        while (call := self._stack.pop()).module is not module:
            pass  # That call raised an exception, which its caller caught.
        call.outputs = self._copy(_outputs(output, is_model_result=not self._stack))
        call.end_time = next(self._clock)
        call.precision = least_precise(call.precision, *(y.dtype for y in call.outputs.values()))
        if self._stack:
            self._stack[-1].precision = least_precise(self._stack[-1].precision, call.precision)

    def _copy(self, tensors: Iterable[tuple[str, torch.Tensor]]) -> TensorsByPath:
        copies, latest = {}, self._latest_copies
        for path, tensor in tensors:
            copies[path] = latest[id(tensor)] = _copy_to_cpu(tensor, latest.get(id(tensor)))
        return copies


def _copy_to_cpu(tensor: torch.Tensor, existing: torch.Tensor | None) -> torch.Tensor:
    """Return a CPU copy of a tensor. To save memory, return ``existing`` if that is identical."""
    is_plain = type(tensor) is torch.Tensor and tensor.layout is torch.strided
    if not is_plain or tensor.is_nested or tensor.is_quantized or tensor.is_meta:
        tensor = cpu_tensor(tensor)
    copy = tensor.detach().to("cpu", copy=True)  # Unlike cpu_tensor, this keeps the memory format.
    if existing is not None and (existing.dtype, existing.stride()) == (copy.dtype, copy.stride()):
        return existing if torch.equal(existing, copy) else copy
    return copy


def _outputs(output: Any, is_model_result: bool) -> list[tuple[str, torch.Tensor]]:
    """Return an output's tensors. In the model's result, arrays and numbers count too."""
    if not is_model_result:
        return named_tensors(output, "output")
    leaves = saved_values.named_leaves(output, "output")
    leaves = [(path, leaf) for path, leaf in leaves if saved_values.is_numeric(leaf)]
    return [(path, x if isinstance(x, torch.Tensor) else cpu_tensor(x)) for path, x in leaves]


def _replace(value: Any, root: str, replacements: TensorsByPath) -> Any:
    """Return ``value`` with other tensors at some paths. The containers keep their types."""

    def replace(path: tree.KeyPath, leaf: Any) -> Any:
        return replacements.get(saved_values.dotted_name(root, path), leaf)

    return tree.replace_leaves(replace, value, tree.all_children)


# Replaying the reference on the traced values


class SharedTensor(NamedTuple):
    """Identifies a tensor that both models have, as an input or output of a call."""

    call: TracedCall
    path: str
    producer: TracedCall
    """The call that computed it: ``call`` for an output, and its caller for an input."""
    time: int
    """The call's ``start_time`` for an input, and its ``end_time`` for an output."""


Visitor = Callable[[SharedTensor, torch.Tensor, torch.Tensor | None], None]
"""Receives the reference's tensor and the candidate's. The latter is None if it is missing."""


@dataclasses.dataclass(eq=False)
class _ReplayFrame:
    """A call of the reference that is in progress, and the candidate's matching call, if any."""

    name: str
    traced: TracedCall | None
    inputs_correspond: bool = True
    swaps: list[tuple[torch.Tensor, torch.Tensor, int]] = dataclasses.field(default_factory=list)
    """Each input that was replaced, its replacement, and the replacement's version at the time."""


class ReferenceReplay:
    """A ``CallObserver`` that gives the reference the candidate's tensors, and visits each pair.

    If ``substitute`` is False, the reference keeps its own tensors, and only outputs are visited.
    """

    def __init__(self, calls: TracedCalls, visit: Visitor, substitute: bool = True) -> None:
        self.call_counts: Counter[str] = Counter()
        self._calls, self._visit, self._substitute = calls, visit, substitute
        self._stack: list[_ReplayFrame] = []

    def enter(
        self, name: str, module: nn.Module, args: Args, kwargs: Kwargs
    ) -> tuple[Args, Kwargs] | None:
        number, calls = self.call_counts[name], self._calls.get(name, ())
        self.call_counts[name] += 1
        caller = next((frame.traced for frame in reversed(self._stack) if frame.traced), None)
        traced = calls[number] if number < len(calls) else None
        self._stack.append(frame := _ReplayFrame(name, traced))
        if not (traced and self._substitute):
            return None
        arguments, replacements = instrumentation.merge_arguments(args, kwargs), {}
        by_keyword = {_keyword_path(traced.module, path): y for path, y in traced.inputs.items()}
        for path, x in named_tensors(arguments, "input"):
            y = by_keyword.get(_keyword_path(module, path), traced.inputs.get(path))
            if y is None or not _correspond(x, y):
                frame.inputs_correspond &= y is None
                continue
            y = y.reshape(x.shape)
            if caller:
                self._visit(SharedTensor(traced, path, caller, traced.start_time), x, y)
            if (new := _substitute_for(x, y)) is not x:
                replacements[path] = new
                frame.swaps.append((x, new, version_of(new)))
        arguments = _replace(arguments, "input", replacements)
        return tuple(arguments[n] for n in range(len(args))), {k: arguments[k] for k in kwargs}

    def leave(self, name: str, module: nn.Module, args: Args, output: Any) -> Any:
        while (frame := self._stack.pop()).name != name:
            pass  # That call raised an exception, which its caller caught.
        if not frame.traced:
            return None
        is_model_result = not self._stack
        outputs, replacements = dict(_outputs(output, is_model_result)), {}
        counterparts = frame.traced.outputs
        if not outputs.keys() & counterparts.keys():  # Match a tuple with a dict by their order.
            counterparts = dict(zip(outputs, counterparts.values(), strict=False))
        for path, x in outputs.items():
            shared = SharedTensor(frame.traced, path, frame.traced, frame.traced.end_time)
            y = counterparts.get(path)
            if y is not None and _correspond(x, y, is_model_result):
                self._visit(shared, x, y := y.reshape(x.shape))
                if self._substitute:
                    replacements[path] = _substitute_for(x, y)
            elif is_model_result or (y is not None and frame.inputs_correspond):
                self._visit(shared, x, y)
        for original, replacement, version in frame.swaps:
            if version_of(replacement) != version:  # The caller may rely on an in-place change.
                original.copy_(replacement)
        return None if is_model_result else _replace(output, "output", replacements)


def _keyword_path(module: nn.Module, path: str) -> str:
    """Replace the position in a path such as ``input.0.mask`` with the name of the parameter."""
    role, argument, *rest = path.split(".")
    if argument.isdecimal():
        with contextlib.suppress(IndexError, ValueError):
            parameters = introspection.signature(module.forward).parameters
            parameter = list(parameters.values())[int(argument)]
            if parameter.kind is parameter.POSITIONAL_OR_KEYWORD:
                return ".".join((role, parameter.name, *rest))
    return path


def _correspond(x: torch.Tensor, y: torch.Tensor, is_model_result: bool = False) -> bool:
    """Return whether the candidate's ``y`` can take the place of the reference's ``x``.

    A bool mask cannot replace a float one. Inside a model, one side may flatten its leading dims.
    """
    if x.is_nested or x.layout is not torch.strided or x.is_quantized:
        return False
    if is_inexact(x.dtype) != is_inexact(y.dtype) or x.is_complex() != y.is_complex():
        return False
    short, long = sorted((x.shape, y.shape), key=len)
    if long == short or saved_values.extra_leading_ones(long, short):
        return True
    is_flattened = len(short) == 2 < len(long) and short[-1] == long[-1]
    return is_flattened and not is_model_result and x.numel() == y.numel()


def _substitute_for(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    """Return ``y``'s values with ``x``'s dtype and strides, which a later ``view`` may need."""
    new = torch.empty_like(x).copy_(y)
    return x if torch.equal(x, new) else new


# Attributing the error to modules


def _replay_reference(
    runner: ModelRunner, calls: TracedCalls, attribution: "_ErrorAttribution"
) -> list[str]:
    """Replay the reference in each of the candidate's dtypes, and then in float64 to judge it.

    The results go to ``attribution``. Return notes for the report.
    """
    every_call = [call for some in calls.values() for call in some]
    if reference_dtype := instrumentation.main_dtype(runner.model):
        for call in every_call:  # No call can be checked more precisely than the reference's dtype.
            call.precision = least_precise(call.precision, reference_dtype)
    for dtype in {call.precision for call in every_call}:
        visitor = attribution.baseline_visitor(dtype, runner.model)
        with contextlib.suppress(Exception):  # Without a baseline, the default limits apply.
            runner.run(ReferenceReplay(calls, visitor), dtype)
    try:
        runner.run(ReferenceReplay(calls, attribution.judge), torch.float64)
    except Exception as error:
        if not all(step.row.passed for step in attribution.steps):
            return [f"Later modules were not checked: the reference then raised {error!r}."]
        runner.run(ReferenceReplay(calls, attribution.judge))
        return [f"The reference ran in its own dtype, since float64 raised {error!r}."]
    return []


class _ErrorAttribution:
    """The visitors of the reference's runs, which separate a module's error from rounding error."""

    def __init__(self, thresholds: PatternTable[float]) -> None:
        self._thresholds = thresholds
        self._total_errors: dict[SharedTensor, float] = {}
        self._baselines: dict[SharedTensor, Value] = {}
        """What the reference computes from the candidate's values, in the candidate's dtype."""
        self._is_random: dict[SharedTensor, bool] = {}
        """Whether the reference drew random numbers while it computed each baseline."""
        self._steps: dict[SharedTensor, ModuleStep] = {}

    @property
    def steps(self) -> list[ModuleStep]:
        """The verdicts so far, in the candidate's order of execution."""
        return [self._steps[shared] for shared in sorted(self._steps, key=lambda s: s.time)]

    def add_total(self, shared: SharedTensor, x: torch.Tensor, y: torch.Tensor | None) -> None:
        """The visitor for the reference's run by itself. It records each output's total error."""
        if y is not None and (pair := verdicts.as_tensor_pair(to_value(x), memory_reader(y))):
            self._total_errors[shared] = measure(pair).error

    def baseline_visitor(self, dtype: torch.dtype, reference: nn.Module) -> Visitor:
        """Return a visitor that keeps the reference's results for the calls made in ``dtype``."""
        has_used_rng, last_rng_use = instrumentation.rng_use_detector(reference), -1

        def visit(shared: SharedTensor, x: torch.Tensor, y: torch.Tensor | None) -> None:
            nonlocal last_rng_use
            if has_used_rng():
                last_rng_use = shared.time
            if shared.producer.precision is dtype:
                self._baselines[shared] = memory_reader(_copy_to_cpu(x, y))
                self._is_random[shared] = last_rng_use > shared.producer.start_time

        return visit

    def judge(self, shared: SharedTensor, x: torch.Tensor, y: torch.Tensor | None) -> None:
        """The visitor for the run in float64. It records each tensor's verdict."""
        candidate = None if y is None else memory_reader(y)
        row = self._compare(shared, to_value(x), candidate, self._baselines.get(shared))
        producer, total = shared.producer, self._total_errors.get(shared)
        is_output = producer is shared.call
        self._steps[shared] = ModuleStep(producer.name, producer.number, row, total, is_output)

    def _compare(
        self, shared: SharedTensor, x: Value, y: Value | None, baseline: Value | None
    ) -> DiffRow:
        key = ValueKey(f"{shared.call.name or ROOT}:{shared.path}", call=shared.call.number)
        if not (pair := verdicts.as_tensor_pair(x, y)):
            return verdicts.judge_values(key, x, y)
        measured, rounding = measure(pair), verdicts.as_tensor_pair(x, baseline)
        dtype = least_precise(shared.producer.precision, pair[0].dtype)
        limits = verdicts.fixed_limits(self._thresholds.get(shared.producer.name or ROOT), pair)
        limits = limits or _rounding_limits(dtype, measured, rounding and measure(rounding))
        if (row := verdicts.judge_tensors(key, pair, measured, limits)).passed:
            return row
        # Random numbers, and discrete choices such as an argmax, depend on the dtype even in a
        # correct module. So they may match the baseline instead of the float64 result.
        if rounding and (self._is_random[shared] or not is_inexact(pair[1].dtype)):
            return self._compare(shared, rounding[1], y, None)
        return row._replace(details=locate_errors(pair, measured))


def _rounding_limits(
    dtype: torch.dtype, measured: ErrorStats, baseline: ErrorStats | None
) -> ErrorLimits:
    """Return the limits for a module in ``dtype``, given the reference's own error in it."""
    if baseline is None:
        return verdicts.PropagatedError().limits(dtype, measured)
    origin = f"the reference's own error in {dtype_name(dtype)}"
    if baseline.error > _MAX_ROUNDING_ERROR:
        fixed, own = format_error(_MAX_ROUNDING_ERROR), format_error(baseline.error)
        origin = f"a fixed {fixed}, because {origin} is too large to use ({own})"
        return verdicts.limits_from_error(_MAX_ROUNDING_ERROR, origin)
    return verdicts.baseline_limits(baseline, dtype, origin)
