"""Running templates that use decorators of torch's own framework, alone or mixed with devtest's.

Most of those, such as ``@onlyCPU``, wrap the test and need nothing from the generator. The others
set an attribute on the test, from which this module makes a mark:

- ``@dtypes``, ``@ops``, ``@parametrize`` and ``@reparametrize`` become devtest's own axes, which
  are much faster.
- Any other parametrizer, such as ``@modules`` or a vendor's ``@ops``, makes its parameter sets.
- The tolerance overrides are read last, because an operator's decorators may replace them.
"""

import copy
import dataclasses
import functools
import pkgutil
import types
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from devtest._compat import torch_generator
from devtest._compat.torch_generator import PARAMETRIZE_FN, is_unchanged
from devtest.core import equality, invoke, marks
from devtest.core.generation import Axis, DtypeAxis, ParamSet, Template, TorchParametrizers
from devtest.core.generation.operators import OperatorOverrides, operators_for
from devtest.core.generation.parameters import AdaptedAxis, ParameterAxis
from devtest.core.marks import MARKS, Decorator, Function, Mark, MarkContext
from devtest.devices.registry import also_runs
from devtest.errors import UsageError

__unittest = __tracebackhide__ = True

_OPS = "devtest.opinfo.ops_decorator:ops"
"""devtest's ``@ops``, which is loaded only for a template that has torch's."""
_TOLERANCE_DECORATORS = {
    "precision_overrides": "precisionOverride",
    "tolerance_overrides": "toleranceOverride",
}
"""The names of torch's tolerance decorators, by the attribute that each one sets."""
_NOT_KEPT = ("__wrapped__", "tracked_input")
"""With ``tracked_input``, torch's ``@ops`` would replace each failure by a plain ``Exception`` that
names the sample. devtest adds a note to the failure itself."""


def all_marks(function: object) -> tuple[Mark, ...]:
    """Return a template's own marks, followed by marks for torch's decorators that make tests."""
    found, attributes = marks.marks_of(function), getattr(function, "__dict__", {})
    if isinstance(lists := attributes.get("dtypes"), Mapping):
        found += tuple(_TorchDtypes(tuple(entries), device) for device, entries in lists.items())
    if PARAMETRIZE_FN in attributes:
        found += (TorchParametrizers(attributes[PARAMETRIZE_FN]),)
    return found


def with_torch_axes(found: Iterable[Mark]) -> Iterator[Mark]:
    """Yield the marks, with one axis in place of each of torch's parametrizers."""
    for mark in found:
        if isinstance(mark, TorchParametrizers):
            yield from map(_axis_for, torch_generator.split_parametrize_fn(mark.parametrize_fn))
        else:
            yield _as_axis(mark) if isinstance(mark, AdaptedAxis) else mark


def _as_axis(parametrizer: Any) -> Axis:
    if isinstance(parametrizer, AdaptedAxis):
        return AdaptedAxis(_as_axis(parametrizer.axis), parametrizer.adapt)
    if isinstance(parametrizer, Axis):
        return parametrizer
    return _axis_for(torch_generator.parametrize_fn_of(parametrizer))


def _axis_for(parametrize_fn: Function) -> Axis:
    decorator: Any = getattr(parametrize_fn, "__self__", None)
    if is_unchanged(parametrize_fn, "parametrize"):
        if isinstance(decorator.arg_values, Iterator):  # Every device type needs the values.
            decorator.arg_values = list(decorator.arg_values)
        return ParameterAxis(decorator.arg_names, decorator.arg_values, decorator.name_fn)
    if is_unchanged(parametrize_fn, "reparametrize"):
        return AdaptedAxis(_as_axis(decorator.parametrizer), decorator.adapter_fn)
    if is_unchanged(parametrize_fn, "ops") and not torch_generator.runs_under_dynamo():
        wanted = {"dtypes": decorator.opinfo_dtypes, "allowed_dtypes": decorator.allowed_dtypes}
        if isinstance(axis := pkgutil.resolve_name(_OPS)(decorator.op_list, **wanted), Axis):
            return axis
    return _TorchAxis(parametrize_fn)


class _TorchDtypes(DtypeAxis):
    """torch's ``@dtypes``, which generates no test if it is empty."""

    def param_sets(self, template: Template) -> Sequence[ParamSet]:
        return super().param_sets(template) if self.entries else []


@dataclasses.dataclass(frozen=True, eq=False)
class _TorchAxis(Axis):
    parametrize_fn: Function

    def param_sets(self, template: Template) -> Sequence[ParamSet]:
        generate, overrides = self.parametrize_fn, []
        if isinstance(generate, types.MethodType) and hasattr(generate.__self__, "op_list"):
            decorator: Any = copy.copy(generate.__self__)
            if decorator.op_list:  # torch reports an empty list itself.
                decorator.op_list = operators_for(template, decorator.op_list)
                if not decorator.op_list:
                    return []
            generate = types.MethodType(generate.__func__, decorator)
            overrides.append(OperatorOverrides(template))
        relay = _Relay(template.function)
        try:
            entries = list(generate(relay.test, template.generic_class, template.device_class))
        except Exception as error:
            raise UsageError(f"could not be generated: {error!r}") from error
        return [
            ParamSet(label, arguments, (_TorchEntry(relay, test, decorator_fn), *overrides))
            for test, label, arguments, decorator_fn in entries
        ]


class _Relay:
    """Stands in for a template while torch's parametrizers wrap it.

    They do so at once, but the function to call exists only when a variant's marks are resolved.
    """

    def __init__(self, template: Function) -> None:
        self.body = template
        self.test: Function = functools.wraps(template)(lambda *a, **k: self.body(*a, **k))
        vars(self.test).pop(MARKS, None)
        self._attributes = vars(self.test).copy()

    def through(self, wrapped: Function, body: Function) -> Function:
        """Return a function that calls ``body`` through ``wrapped``, a wrapper of ``self.test``."""

        @functools.wraps(body)
        def test(*args: Any, **kwargs: Any) -> Any:
            self.body = body
            return wrapped(*args, **kwargs)

        for name, value in vars(wrapped).items():  # Keep what the parametrizer has set.
            if name not in _NOT_KEPT and value is not self._attributes.get(name, self):
                setattr(test, name, value)
        return test


@dataclasses.dataclass(eq=False, slots=True)
class _TorchEntry(Mark):
    """Calls a variant through torch's wrapper, and applies the decorators that torch chose."""

    relay: _Relay
    wrapped: Function
    decorator_fn: Callable[[Any], Iterable[Decorator]]

    def decorators(self, context: MarkContext) -> Iterable[Decorator]:
        wrap = functools.partial(self.relay.through, self.wrapped)
        return [wrap, *self.decorator_fn(context.arguments)]


# After a variant's marks are resolved


def translate_decorator(decorator: Any) -> Decorator:
    """Return devtest's version of a torch tolerance decorator, or any other decorator unchanged."""
    name = type(decorator).__name__
    if name in _TOLERANCE_DECORATORS.values():
        decorator = getattr(equality, name)(decorator.d)
    return decorator  # type: ignore[no-any-return]


def tolerance_marks(function: Function) -> list[Mark]:
    """Return devtest's marks for the tolerances that torch's decorators have set on a function."""
    return [
        getattr(equality, name)(getattr(function, attribute))
        for attribute, name in _TOLERANCE_DECORATORS.items()
        if hasattr(function, attribute)
    ]


def with_torch_attributes(function: Function, owner: type, context: MarkContext) -> Function:
    """Have a test set the attributes of its test case that torch's classes and wrappers read.

    The test does so itself, because the ranks of a distributed test call it without ``run``.
    """
    if tolerances := tolerance_marks(function):
        function = invoke.resolve_or_report(function, tolerances, context)
    attributes: dict[str, object] = {}
    general = [override for override in equality.overrides_of(function) if override.dtype is None]
    if general and torch_generator.derives_from_torch(owner):
        attributes["precision"] = general[0].atol
        if general[0].rtol:
            attributes["rel_tol"] = general[0].rtol
    if context.device_type and _has_opted_in(function, context.device_type):
        attributes["bypass_device_restrictions"] = True
    if not attributes:
        return function

    @functools.wraps(function)
    def test(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        for name, value in attributes.items():
            setattr(self, name, value)
        return function(self, *args, **kwargs)

    return test


def _has_opted_in(function: Function, device_type: str) -> bool:
    """Return whether ``also_runs`` lifts every ``@onlyOn`` of torch's that would skip a test."""
    if not (others := also_runs(device_type)):
        return False
    barring = [on for on in torch_generator.device_restrictions(function) if device_type not in on]
    return bool(barring) and all(any(other in on for other in others) for on in barring)
