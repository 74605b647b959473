"""Decorators of torch's own framework, such as ``@modules`` and ``@optims``, on our templates.

A file keeps importing those, since their databases have no counterpart here. They are read through
the attributes that they leave on the test, so that nothing of torch's framework is imported.
"""

import dataclasses
import functools
import types
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from devtest.core import equality
from devtest.core.generation.axes import Axis, ParamSet, Template, dtypes
from devtest.core.marks import Decorator, Function, Mark, MarkContext, marks_of
from devtest.errors import UsageError

_PEER = "torch.testing._internal"
_GENERATOR = "parametrize_fn"
_DTYPES = "dtypes"
_OVERRIDES = {
    "precision_overrides": "precisionOverride",
    "tolerance_overrides": "toleranceOverride",
}
_TRACES = frozenset({_GENERATOR, _DTYPES, *_OVERRIDES})


def all_marks(function: object) -> tuple[Mark, ...]:
    """Return a template's marks, and last those that stand for any foreign decorators on it."""
    marks = marks_of(function)
    if _TRACES.isdisjoint(getattr(function, "__dict__", ())):
        return marks
    return (*marks, *_foreign_marks(vars(function)))


def _foreign_marks(attributes: Mapping[str, Any]) -> Iterator[Mark]:
    for attribute, name in _OVERRIDES.items():
        if attribute in attributes:
            yield getattr(equality, name)(attributes[attribute])
    if isinstance(lists := attributes.get(_DTYPES), Mapping):
        yield from (dtypes(*entries, device_type=device) for device, entries in lists.items())
    if _GENERATOR in attributes:
        yield _ForeignAxis(attributes[_GENERATOR])


def with_tolerance(function: Function, owner: type) -> Function:
    """Have a test set its own tolerance on torch's bases, whose ranks call it without ``run``."""
    loose = [override for override in equality.overrides_of(function) if override.dtype is None]
    if not (loose and any(base.__module__.startswith(_PEER) for base in owner.__mro__)):
        return function

    @functools.wraps(function)
    def test(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        self.precision, self.rel_tol = loose[0].atol, loose[0].rtol or self.rel_tol
        return function(self, *args, **kwargs)

    return test


def take_over(function: object) -> None:
    """Turn the foreign decorators seen so far into a mark, which keeps their place in the name."""
    if isinstance(function, types.FunctionType) and _GENERATOR in vars(function):
        _ForeignAxis(vars(function).pop(_GENERATOR))(function)


def translate_decorator(decorator: Any) -> Decorator:
    """Return our counterpart of torch's tolerance decorators, and any other decorator as it is."""
    name = type(decorator).__name__
    is_override = name in _OVERRIDES.values()
    ours: Decorator = getattr(equality, name)(decorator.d) if is_override else decorator
    return ours


@dataclasses.dataclass(frozen=True, eq=False)
class _ForeignAxis(Axis):
    expand: Callable[..., Iterable[tuple[Function, str, dict[str, Any], Any]]]

    def param_sets(self, site: Template) -> Sequence[ParamSet]:
        # The generator wraps its test at once, but which function that is to be is not yet known.
        def relay(*args: Any, _devtest_body: Function, **kwargs: Any) -> Any:
            return _devtest_body(*args, **kwargs)

        relay.__name__ = site.test_name
        owner = types.SimpleNamespace(__name__=site.class_name)
        device = site.device_type and types.SimpleNamespace(device_type=site.device_type)
        options = [
            ParamSet(label, arguments, [_ForeignDecorators(wrapped, choose)])
            for wrapped, label, arguments, choose in self.expand(relay, owner, device)
        ]
        if not options:
            raise UsageError("has a decorator that generates no test.\nGive it at least one entry.")
        return options


@dataclasses.dataclass(frozen=True, eq=False)
class _ForeignDecorators(Mark):
    wrapped_relay: Function
    choose: Callable[[Any], Iterable[Decorator]]

    def decorators(self, context: MarkContext) -> Iterable[Decorator]:
        return [self._through_wrapper, *map(translate_decorator, self.choose(context.arguments))]

    def _through_wrapper(self, function: Function) -> Function:
        @functools.wraps(function)
        def test(*args: Any, **kwargs: Any) -> Any:
            return self.wrapped_relay(*args, _devtest_body=function, **kwargs)

        return test
