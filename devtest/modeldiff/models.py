"""``diff_models``: finding the module that introduces an error.

The candidate runs once, and its calls are traced. The reference then runs:

1. by itself, to measure the total error at each output;
2. on the candidate's values in each dtype that the candidate uses, to learn how much error
   rounding alone causes;
3. on the candidate's values in float64, to judge each module against that baseline.
"""

import contextlib
import dataclasses
import io
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from devtest._base.fileio import write_atomically
from devtest.compare.tolerance import is_inexact
from devtest.errors import UsageError
from devtest.modeldiff import instrumentation, replay, report, verdicts
from devtest.modeldiff.instrumentation import ROOT, ModelRunner, observable_modules
from devtest.modeldiff.measurement import ErrorStats, locate_errors, measure
from devtest.modeldiff.replay import CallTracer, ReferenceReplay, SharedTensor, TracedCall
from devtest.modeldiff.rules import DiffRules, Patterns, PatternTable
from devtest.modeldiff.saved_values import TensorReader, Value, ValueKey, memory_reader, to_value
from devtest.modeldiff.verdicts import DiffRow, ErrorLimits, format_count, format_error
from devtest.numerics.error_models import least_precise
from devtest.tensors import tree
from devtest.tensors.dtype_sets import dtype_name

__unittest = __tracebackhide__ = True

_MAX_FAILURES_LISTED = 12
_MAX_ROUNDING_ERROR = 0.125
"""A module with a larger error diverges, even if the reference is as bad in the same dtype."""
_PORTABLE_TYPES = (torch.Tensor, torch.dtype, bool, int, float, complex, str, type(None))


def diff_models(
    reference: nn.Module,
    candidate: nn.Module,
    /,
    *inputs: Any,
    rename: Mapping[str, str] | None = None,
    thresholds: Mapping[str, float | str] | None = None,
    ignore: Patterns = (),
    **keywords: Any,
) -> "ModelDiff":
    """Find the modules of ``candidate`` that introduce more error than their dtype explains.

    Each module of the reference is run in float64 on the input that the candidate's module got, so
    error that comes from earlier modules does not count. A module may have three times the error
    that the reference has in the same dtype. The models, the inputs and the random number
    generators are left unchanged.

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
    original, candidate_modules = observable_modules(reference), observable_modules(candidate)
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
            "The models cannot be compared: the __call__ of one runs no hooks, "
            "or they call themselves a different number of times."
        )

    notes = []
    if reference.training != candidate.training:
        notes.append("One model is in training mode, and the other is not.")
    if unpaired := len(tracer.calls) - len(calls):
        count = format_count(unpaired, "module")
        notes.append(f"Checked only as a part of the calling module, with no counterpart: {count}.")
    notes += _replay_reference(runner, calls, errors)

    steps = errors.steps
    first = next((step for step in steps if not step.row.passed), None)
    results = [step.row.measured for step in steps if step.is_output and not step.module]
    if not (first or any(measured and measured.has_numbers for measured in results)):
        raise UsageError(
            "diff_models had no number to compare: the model returns no tensor with finite values."
        )
    return ModelDiff(steps, tuple(notes), first and calls[first.module][first.call])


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


class ModuleStep(NamedTuple):
    """One tensor that a module computed."""

    module: str
    call: int
    row: DiffRow
    """The comparison when both modules get the same inputs."""
    total_error: float | None
    """For an output, its relative error when each model runs by itself."""
    is_output: bool
    """True for the module's output, and False for an input that it passes to a submodule."""


class _RootName(str):
    """The model's own name. It is empty but truthy, so that ``if diff.first_divergence`` works."""

    def __bool__(self) -> bool:
        return True


@dataclasses.dataclass(frozen=True, eq=False)
class ModelDiff:
    """The result of :func:`diff_models`. ``str`` gives a report.

    Using it as a bool raises ``UsageError``, since ``assert diff_models(...)`` would always pass.

    Attributes:
        steps: Each tensor that both models compute, in the candidate's order of execution. A step
            has the ``module`` that computed it, a ``row`` with the error introduced there, and the
            ``total_error`` when each model runs by itself.
        notes: Remarks about the comparison, such as that some modules have no counterpart.
    """

    steps: Sequence[ModuleStep] = dataclasses.field(repr=False)
    notes: tuple[str, ...]
    _first_call: TracedCall | None = dataclasses.field(repr=False)

    @property
    def guilty(self) -> list[str]:
        """The candidate's names for the modules that diverge, earliest first."""
        names = dict.fromkeys(step.module for step in self.steps if not step.row.passed)
        return [name or _RootName() for name in names]

    @property
    def first_divergence(self) -> str | None:
        """The first of ``guilty``, or None. The model itself is ``""``, as in ``get_submodule``."""
        return next(iter(self.guilty), None)

    @property
    def passed(self) -> bool:
        """Whether no module diverges."""
        return not self.guilty

    def save_inputs(self, path: str | os.PathLike[str]) -> None:
        """Save the inputs of the first call that diverged, to reproduce it on its own.

        The file holds a dict that ``torch.load`` reads with ``weights_only=True``: the ``module``'s
        name, and its ``args`` and ``kwargs`` on the CPU. An argument that is not made of tensors,
        numbers and strings is saved as None, and its type is listed under ``omitted``.

        Args:
            path: The file to write.

        Raises:
            UsageError: If no module diverges.
        """
        if self._first_call is None:
            raise UsageError("No module diverges, so there are no inputs to save.")
        omitted: list[str] = []

        def portable(leaf: Any) -> Any:
            if type(leaf) in _PORTABLE_TYPES:
                return leaf
            omitted.append(type(leaf).__name__)
            return None

        arguments = tree.plain_tree(portable, self._first_call.arguments)
        content = {
            "module": "".join(self.guilty[0]),  # A plain str, even for the model itself.
            "args": tuple(value for key, value in arguments.items() if isinstance(key, int)),
            "kwargs": {key: value for key, value in arguments.items() if isinstance(key, str)},
            "omitted": omitted,
        }
        torch.save(content, buffer := io.BytesIO())
        write_atomically(Path(path), buffer.getvalue())

    def __bool__(self) -> bool:
        raise UsageError("A diff has no truth value. Use its `passed` attribute.")

    def __str__(self) -> str:
        failed = [step for step in self.steps if not step.row.passed]
        modules = format_count(len({step.module for step in self.steps}), "module")
        if not failed:
            return "\n".join([f"No divergence in {modules}.", *self.notes])
        first, at = failed[0], self.steps.index(failed[0])
        before = [step for step in self.steps[:at] if step.total_error is not None][-3:]
        verb = "diverges" if len(self.guilty) == 1 else "diverge"
        headings = ("status", "introduced", "limit", "in total", "module and tensor")
        lines = [
            f"First divergence: {report.escape(first.module or ROOT)}",
            f"  {'Tensor:':<13}{report.escape(str(first.row.key))}",
            *report.explain_row(first.row),
            "",
            *report.format_table([headings, *map(_cells, before + failed[:_MAX_FAILURES_LISTED])]),
            f"{len(self.guilty)} of {modules} {verb}.",
        ]
        return "\n".join([*lines, *self.notes])


def _cells(step: ModuleStep) -> tuple[str, ...]:
    status, error, limit, _, name = report.row_cells(step.row)
    total = "" if step.total_error is None else format_error(step.total_error)
    if not step.is_output:
        name = f"{step.module or ROOT}, in {name}"
    return status, error, limit, total, name


def _replay_reference(
    runner: ModelRunner, calls: replay.TracedCalls, attribution: "_ErrorAttribution"
) -> list[str]:
    """Collect the baselines and then the verdicts. Return notes for the report."""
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
        self._baselines: dict[SharedTensor, TensorReader] = {}
        """What the reference computes from the candidate's values, in the candidate's dtype."""
        self._is_random: dict[SharedTensor, bool] = {}
        self._steps: dict[SharedTensor, ModuleStep] = {}

    @property
    def steps(self) -> list[ModuleStep]:
        """The verdicts so far, in the candidate's order of execution."""
        return [self._steps[shared] for shared in sorted(self._steps, key=lambda s: s.time)]

    def add_total(self, shared: SharedTensor, x: torch.Tensor, y: torch.Tensor | None) -> None:
        if y is not None and (pair := verdicts.as_tensor_pair(to_value(x), memory_reader(y))):
            self._total_errors[shared] = measure(pair).error

    def baseline_visitor(self, dtype: torch.dtype, reference: nn.Module) -> replay.Visitor:
        """Return a visitor that keeps the reference's results for the calls made in ``dtype``."""
        has_used_rng, last_rng_use = instrumentation.rng_use_detector(reference), -1

        def visit(shared: SharedTensor, x: torch.Tensor, y: torch.Tensor | None) -> None:
            nonlocal last_rng_use
            if has_used_rng():
                last_rng_use = shared.time
            if shared.producer.precision is dtype:
                self._baselines[shared] = memory_reader(replay.copy_to_cpu(x, y))
                self._is_random[shared] = last_rng_use > shared.producer.start_time

        return visit

    def judge(self, shared: SharedTensor, x: torch.Tensor, y: torch.Tensor | None) -> None:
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
        # Random numbers, and discrete choices such as an argmax, rightly depend on the dtype.
        # They may match the baseline instead of the float64 result.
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
        origin = f"the cap on rounding error, though {origin} is {format_error(baseline.error)}"
        return verdicts.limits_from_error(_MAX_ROUNDING_ERROR, origin)
    return verdicts.baseline_limits(baseline, dtype, origin)
