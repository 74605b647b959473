"""What a device class changes about the operators of a test, under devtest's ``@ops`` or torch's.

A back end may limit the operators (``op_allowlist``), decorate their tests (``op_overrides``), and
give them the dtypes of another device type (``also_runs``).
"""

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from devtest._base import settings
from devtest._base.running_test import RunningTest, SampleLog, track_samples
from devtest._compat import torch_generator
from devtest._compat.torch_state import privateuse1_name
from devtest.core.generation import Template
from devtest.core.marks import Decorator, Mark, MarkContext
from devtest.devices.registry import PRIVATEUSE1, also_runs


def operators_for(template: Template, operators: Iterable[Any]) -> list[Any]:
    """Return the operators that a template's device class tests, with their dtypes there."""
    allowed = getattr(template.device_class, "op_allowlist", None)
    chosen = [op for op in operators if allowed is None or op.full_name in allowed]
    if (device_type := template.device_type) and (others := also_runs(device_type)):
        return [_with_dtypes_of(others[0], op, device_type) for op in chosen]
    return chosen


def _with_dtypes_of(source: str, op: Any, device_type: str) -> Any:
    """Return an operator that has the dtypes of ``source`` on a type for which it declares none.

    It is a copy, so that the test's own calls of ``supported_dtypes`` agree with its name.
    """
    keys = {device_type, PRIVATEUSE1} if device_type == privateuse1_name() else {device_type}
    if not keys.isdisjoint(op.dtypesIf):
        return op
    changed = copy.copy(op)
    changed.dtypesIf = {**op.dtypesIf, device_type: op.supported_dtypes(source)}
    changed.backward_dtypes = op.supported_backward_dtypes(source)
    return changed


class OperatorOverrides(Mark):
    """Applies the ``op_overrides`` of a device class, and then torch's ``@skipOps`` on a test."""

    def __init__(self, template: Template) -> None:
        self._template = template

    def decorators(self, context: MarkContext) -> Iterator[Decorator]:
        template, arguments = self._template, context.arguments
        name, dtype = arguments["op"].full_name, arguments.get("dtype")
        on_class: Mapping[str, Sequence[Any]] = (
            getattr(template.device_class, "op_overrides", None) or {}
        )
        on_test = torch_generator.skipped_ops(template.function)
        test = (template.class_name, template.function.__name__)
        for rule in on_class.get(name, ()):
            # A rule of the class is for the class's device type, whichever one it names.
            if rule.is_active(*test, rule.device_type, dtype, arguments):
                yield from rule.decorators
        for rule in on_test.get(name, ()):
            if rule.is_active(*test, template.device_type, dtype, arguments):
                yield from rule.decorators


def track_torch_samples() -> None:
    """Make ``--sample``, expectations and failure notes cover the samples of torch's operators."""
    torch_generator.adapt_sample_iterators(_tracked_if_in_test)


def _tracked_if_in_test(make: Callable[..., Iterator[Any]], kind: str) -> Iterator[Any]:
    if log := RunningTest.current.samples:
        return _tracked(make(restrict_to_index=None), kind.removesuffix(" input"), log)
    return make()


def _tracked(samples: Iterator[Any], kind: str, log: SampleLog) -> Iterator[Any]:
    reason = log.exhausted_reason
    name = "Sample" if kind == "sample" else f"{kind.capitalize()} input"
    yield from track_samples(lambda: samples, owner="The operator", kind=name, seed=None)
    if settings.run_config().sample is None:  # As in torch, having no sample is not a skip.
        log.exhausted_reason = reason
