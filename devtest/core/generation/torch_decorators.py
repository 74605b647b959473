"""Support for decorators of torch's own framework, such as ``@modules`` and ``@optims``.

A migrated file keeps importing those, since devtest has no counterpart of their databases. They
are recognised by the attributes that they set on the test, so torch's framework is never imported.
"""

import dataclasses
import functools
import types
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from devtest.core import equality
from devtest.core.generation import Axis, ParamSet, Template, dtypes
from devtest.core.marks import Decorator, Function, Mark, MarkContext, marks_of
from devtest.errors import UsageError

_TORCH_FRAMEWORK = "torch.testing._internal"
_PARAMETRIZE_FN = "parametrize_fn"
_DTYPES = "dtypes"
_TOLERANCE_DECORATORS = {
    "precision_overrides": "precisionOverride",
    "tolerance_overrides": "toleranceOverride",
}
"""By the attribute that each of them sets."""
_ATTRIBUTES = frozenset({_PARAMETRIZE_FN, _DTYPES, *_TOLERANCE_DECORATORS})


def all_marks(function: object) -> tuple[Mark, ...]:
    """Return a template's own marks, followed by marks for any of torch's decorators on it."""
    marks, attributes = marks_of(function), getattr(function, "__dict__", {})
    if _ATTRIBUTES.isdisjoint(attributes):
        return marks
    for attribute, name in _TOLERANCE_DECORATORS.items():
        if attribute in attributes:
            marks += (getattr(equality, name)(attributes[attribute]),)
    if isinstance(lists := attributes.get(_DTYPES), Mapping):
        marks += tuple(dtypes(*entries, device_type=device) for device, entries in lists.items())
    if _PARAMETRIZE_FN in attributes:
        marks += (_TorchAxis(attributes[_PARAMETRIZE_FN]),)
    return marks


def convert_parametrizers(function: object) -> None:
    """Turn the torch parametrizers applied so far into a mark, to keep their place in the name."""
    if isinstance(function, types.FunctionType) and _PARAMETRIZE_FN in vars(function):
        _TorchAxis(vars(function).pop(_PARAMETRIZE_FN))(function)


def translate_decorator(decorator: Any) -> Decorator:
    """Return devtest's version of a torch tolerance decorator, or any other decorator unchanged."""
    name = type(decorator).__name__
    if name in _TOLERANCE_DECORATORS.values():
        decorator = getattr(equality, name)(decorator.d)
    return decorator  # type: ignore[no-any-return]


def with_own_tolerance(function: Function, owner: type) -> Function:
    """Make a test set its own tolerance under a torch base class, whose ranks bypass ``run``."""
    general = [override for override in equality.overrides_of(function) if override.dtype is None]
    if not (general and any(b.__module__.startswith(_TORCH_FRAMEWORK) for b in owner.__mro__)):
        return function

    @functools.wraps(function)
    def test(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        self.precision, self.rel_tol = general[0].atol, general[0].rtol or self.rel_tol
        return function(self, *args, **kwargs)

    return test


@dataclasses.dataclass(frozen=True, eq=False)
class _TorchAxis(Axis):
    parametrize_fn: Callable[..., Iterable[tuple[Function, str, dict[str, Any], Any]]]

    def param_sets(self, template: Template) -> Sequence[ParamSet]:
        # torch wraps the test at once, but the final function only exists when marks are resolved.
        # So it gets a relay, which is told the function at each call.
        def relay(*args: Any, _devtest_body: Function, **kwargs: Any) -> Any:
            return _devtest_body(*args, **kwargs)

        relay.__name__ = template.test_name
        owner = types.SimpleNamespace(__name__=template.class_name)
        device = template.device_type and types.SimpleNamespace(device_type=template.device_type)
        param_sets = [
            ParamSet(label, arguments, [_TorchWrapper(wrapped, decorator_fn)])
            for wrapped, label, arguments, decorator_fn in self.parametrize_fn(relay, owner, device)
        ]
        if not param_sets:
            raise UsageError("has a decorator that generates no test.\nGive it at least one entry.")
        return param_sets


@dataclasses.dataclass(frozen=True, eq=False)
class _TorchWrapper(Mark):
    """Calls a variant through torch's wrapper, and applies the decorators that torch chose."""

    wrapped_relay: Function
    decorator_fn: Callable[[Any], Iterable[Decorator]]

    def decorators(self, context: MarkContext) -> Iterable[Decorator]:
        return [self._wrap, *map(translate_decorator, self.decorator_fn(context.arguments))]

    def _wrap(self, function: Function) -> Function:
        @functools.wraps(function)
        def test(*args: Any, **kwargs: Any) -> Any:
            return self.wrapped_relay(*args, _devtest_body=function, **kwargs)

        return test
