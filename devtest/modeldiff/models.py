"""``diff_models``: finding the module that brings in an error."""

import contextlib
import dataclasses
import io
import os
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import nn

from devtest._base.fileio import write_atomically
from devtest.errors import UsageError
from devtest.modeldiff import text
from devtest.modeldiff.blame import Inquiry, Step
from devtest.modeldiff.borrowing import borrowed, copy_of, generators_of, state_of
from devtest.modeldiff.hooks import ROOT, Watcher, modules_of, watching
from devtest.modeldiff.limits import coarsest, counted, share
from devtest.modeldiff.patterns import Names, any_of
from devtest.modeldiff.replay import Replay
from devtest.modeldiff.rules import Rules
from devtest.modeldiff.tracing import Call, Trace

__unittest = __tracebackhide__ = True

W = TypeVar("W", bound=Watcher)

_MOST_LISTED = 12


class _Root(str):
    """The model's own name is empty, which must not read as "no divergence"."""

    def __bool__(self) -> bool:
        return True


@dataclasses.dataclass(frozen=True, eq=False)
class ModelDiff:
    """The outcome of ``diff_models``. ``str`` gives a report."""

    steps: Sequence[Step] = dataclasses.field(repr=False)
    """Each tensor that both models compute, in the candidate's order of execution."""
    notes: tuple[str, ...]
    _first_call: Call | None = dataclasses.field(repr=False)

    @property
    def guilty(self) -> list[str]:
        """The candidate's names for the modules that bring in an error, earliest first."""
        names = dict.fromkeys(step.module for step in self.steps if not step.row.passed)
        return [name or _Root() for name in names]

    @property
    def first_divergence(self) -> str | None:
        """The first of ``guilty``. The model itself is ``""``, as for ``get_submodule``."""
        return next(iter(self.guilty), None)

    @property
    def passed(self) -> bool:
        return not self.guilty

    def save_inputs(self, path: str | os.PathLike[str]) -> None:
        """Save the first guilty call, as a dict that ``torch.load`` reads safely.

        It has the ``module``'s name, and its ``args`` and ``kwargs`` on the host. An argument that
        is not made of tensors, numbers and text becomes None, and its type is in ``omitted``.
        """
        if self._first_call is None:
            raise UsageError("No module is guilty, so there are no inputs to save.")
        omitted: list[str] = []
        arguments = _portable(self._first_call.arguments, omitted)
        content = {
            "module": "".join(self.guilty[0]),
            "args": tuple(value for key, value in arguments.items() if isinstance(key, int)),
            "kwargs": {key: value for key, value in arguments.items() if isinstance(key, str)},
            "omitted": omitted,
        }
        torch.save(content, buffer := io.BytesIO())
        write_atomically(Path(path), buffer.getvalue())

    def __bool__(self) -> bool:
        raise UsageError("A diff is neither true nor false. Ask whether it has `passed`.")

    def __str__(self) -> str:
        failed = [step for step in self.steps if not step.row.passed]
        judged = counted(len({step.module for step in self.steps}), "module")
        if not failed:
            return "\n".join([f"No divergence in {judged}.", *self.notes])
        first, at = failed[0], self.steps.index(failed[0])
        before = [step for step in self.steps[:at] if step.total_error is not None][-3:]
        lines = [("status", "introduced", "limit", "in total", "module and tensor")]
        lines += map(_cells, [*before, *failed[:_MOST_LISTED]])  # type: ignore[arg-type]
        return "\n".join(
            [
                f"First divergence: {text.printable(first.module or ROOT)}",
                f"  {'Tensor:':<13}{text.printable(str(first.row.key))}",
                *text.explain(first.row),
                "",
                *text.table(lines),
                f"{len(self.guilty)} guilty of {judged}.",
                *self.notes,
            ]
        )


def _cells(step: Step) -> tuple[str, ...]:
    status, error, limit, _, name = text.cells(step.row)
    if not name.startswith(f"{step.module or ROOT}:"):
        name = f"{step.module or ROOT}, in {name}"
    return status, error, limit, "" if step.total_error is None else share(step.total_error), name


def _portable(value: Any, omitted: list[str]) -> Any:
    if isinstance(value, Mapping):
        return {key: _portable(item, omitted) for key, item in value.items()}
    if isinstance(value, list | tuple):
        items = [_portable(item, omitted) for item in value]
        return items if isinstance(value, list) else tuple(items)
    if value is None or type(value) in (torch.Tensor, torch.dtype, bool, int, float, complex, str):
        return value
    omitted.append(type(value).__name__)
    return None


def diff_models(
    reference: nn.Module,
    candidate: nn.Module,
    /,
    *inputs: Any,
    rename: Mapping[str, str] | None = None,
    thresholds: Mapping[str, float | str] | None = None,
    ignore: Names = (),
    **keywords: Any,
) -> ModelDiff:
    """Find the modules of ``candidate`` that bring in more error than their dtype explains.

    Each module of the reference is replayed in float64 on the candidate's own input, so error that
    is only inherited does not count. The models, inputs and random generators stay as they were.

    Args:
        reference: The model that is right.
        candidate: The model in question.
        inputs: The models' arguments, which are moved to each one's device and floating dtype.
        rename: Patterns for the reference's modules, and what the candidate calls them.
        thresholds: The relative error to allow, by pattern for the candidate's modules.
        ignore: Patterns for modules that mean something else in the two models. They are judged
            only as a part of the module that calls them, as are those that only one model has.
        keywords: The models' keyword arguments.
    """
    rules = Rules.of(rename, thresholds)
    old, theirs = modules_of(reference), modules_of(candidate)
    rules.require_use(list(old), [name or ROOT for name in theirs])
    ours: dict[str, nn.Module] = {}
    for name, module in old.items():
        if ours.setdefault(new := name and rules.renaming.apply(name), module) is not module:
            raise UsageError(f"The renaming gives two modules the name {new!r}.")
    run = _Runner(inputs, keywords)
    trace = run.first(candidate, theirs, Trace)

    ignored = any_of(ignore)
    calls = {name: some for name, some in trace.calls.items() if not (name and ignored.get(name))}
    inquiry = Inquiry(calls, rules.thresholds)
    plain = run.first(reference, ours, lambda: Replay(calls, inquiry.note_total, steers=False))
    calls = _comparable(calls, plain.counts, _floating_dtype(reference))

    notes = []
    if reference.training != candidate.training:
        notes.append("One model is in training mode, and the other is not.")
    if absent := len(trace.calls) - len(calls):
        notes.append(f"{counted(absent, 'module')} had no counterpart, and went with the caller.")
    for dtype in {call.precision for some in calls.values() for call in some}:
        keep = inquiry.yardstick_keeper(dtype, _draw_detector(reference))
        with contextlib.suppress(Exception):  # The defaults serve where it cannot run in `dtype`.
            run(reference, ours, Replay(calls, keep, steers=True), dtype)
    try:
        run(reference, ours, Replay(calls, inquiry.judge, steers=True), torch.float64)
    except Exception as error:
        if all(step.row.passed for step in inquiry.steps):
            notes.append(f"The reference ran in its own dtype, since float64 raised {error!r}.")
            run(reference, ours, Replay(calls, inquiry.judge, steers=True))
        else:
            notes.append(f"Later modules were not judged: the reference then raised {error!r}.")

    steps = inquiry.steps
    first = next((step for step in steps if not step.row.passed), None)
    if not (first or any(_is_result(step) for step in steps)):
        raise UsageError(
            "diff_models had no number to compare: the model returns no tensor with finite values."
        )
    return ModelDiff(steps, tuple(notes), first and calls[first.module][first.call])


def assert_models_close(
    reference: nn.Module, candidate: nn.Module, /, *inputs: Any, **keywords: Any
) -> None:
    """Assert that ``diff_models``, given the same arguments, finds no divergence."""
    if not (diff := diff_models(reference, candidate, *inputs, **keywords)).passed:
        raise AssertionError(f"The models diverge!\n{diff}")


def _is_result(step: Step) -> bool:
    measured = step.row.measured
    return step.row.key.name.startswith(f"{ROOT}:output") and bool(
        measured and measured.has_numbers
    )


def _comparable(
    calls: dict[str, list[Call]], counts: Counter[str], floor: torch.dtype | None
) -> dict[str, list[Call]]:
    """Keep the modules that both models call equally often, since only their calls pair up."""
    kept = {name: some for name, some in calls.items() if len(some) == counts[name]}
    if "" not in kept:
        raise UsageError("A model's __call__ runs no hooks, or calls itself unlike the other's.")
    for some in kept.values():
        for call in some:
            call.precision = coarsest(call.precision, floor or call.precision)
    return kept


def _floating_dtype(model: nn.Module) -> torch.dtype | None:
    """Return the dtype of most of a model's weights. Those in float8 take wider inputs."""
    sizes: Counter[torch.dtype] = Counter()
    for tensor in list(model.parameters()) or model.buffers():
        if tensor.is_floating_point() and tensor.itemsize > 1:
            sizes[tensor.dtype] += tensor.numel()
    return max(sizes, key=sizes.__getitem__, default=None)


def _device(model: nn.Module) -> torch.device | None:
    return next((tensor.device for tensor in state_of(model)), None)


def _draw_detector(model: nn.Module) -> Callable[[], bool]:
    device = _device(model) or torch.device("cpu")
    generators = [torch.default_generator, *generators_of(model)]

    def states() -> Iterator[torch.Tensor]:
        yield from (generator.get_state() for generator in generators)
        if device.type != "cpu":
            yield torch.get_device_module(device).get_rng_state(device)

    latest = list(states())

    def has_drawn() -> bool:
        before, latest[:] = list(latest), states()
        return not all(map(torch.equal, before, latest))

    return has_drawn


@dataclasses.dataclass(frozen=True, eq=False)
class _Runner:
    """Calls a model on its own copy of the inputs."""

    inputs: tuple[Any, ...]
    keywords: dict[str, Any]
    _taking_inputs_as_given: set[int] = dataclasses.field(default_factory=set)

    def first(self, model: nn.Module, modules: dict[str, nn.Module], new: Callable[[], W]) -> W:
        """Run a model under a new watcher. One of mixed dtypes may need its inputs unconverted."""
        try:
            self(model, modules, watcher := new())
        except RuntimeError:
            if len({x.dtype for x in state_of(model) if x.is_floating_point()}) < 2:
                raise
            self._taking_inputs_as_given.add(id(model))
            self(model, modules, watcher := new())
        return watcher

    def __call__(
        self,
        model: nn.Module,
        modules: dict[str, nn.Module],
        watcher: Watcher,
        dtype: torch.dtype | None = None,
    ) -> None:
        with torch.inference_mode(False), torch.no_grad(), borrowed(model, dtype):
            given = self.inputs, self.keywords
            own = None if id(model) in self._taking_inputs_as_given else _floating_dtype(model)
            args, kwargs = copy_of(given, dtype or own, _device(model))
            with watching(modules, watcher):
                model(*args, **kwargs)
