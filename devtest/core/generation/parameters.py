"""``@parametrize`` and its companions, and keeping its test names the same in every process.

A value such as a tuple is named by its position, as in ``test_add_shape1``. If two workers have the
values in different orders, one case runs twice and another never runs. So a set is sorted. A list
that was made from a set cannot be recognised, so the workers compare fingerprints of their orders.
"""

import dataclasses
import enum
import functools
import hashlib
import inspect
import warnings
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

import torch

from devtest._base.settings import split_names
from devtest._compat.torch_generator import is_torch_class
from devtest.core import invoke, marks
from devtest.core.generation import Axis, ParamSet, Template
from devtest.core.marks import Decorate, Decorator, Function, Mark, MarkContext, ResolvesMarks
from devtest.errors import UsageError, UsageWarning
from devtest.tensors.dtype_sets import dtype_name

Adapter = Callable[[str, dict[str, Any]], Iterable[tuple[str, dict[str, Any]] | None] | None]

_NAMED_BY_VALUE = frozenset({int, float, bool, str, torch.dtype})
_MAX_DEPTH = 4
_MAX_LENGTH = 64

_named_by_position: dict[tuple[str, Axis], Sequence[Any]] = {}
"""The arguments of each test and axis whose names may depend on their order."""


@dataclasses.dataclass(frozen=True, eq=False)
class subtest:
    """One entry of ``@parametrize`` that has a name or decorators of its own.

    Args:
        arg_values: The value, or a tuple of values if there are several names.
        name: The entry's part of the test's name. By default, it is made from the values.
        decorators: Decorators for this entry's tests alone, such as a skip.
    """

    arg_values: Any
    name: str | None = None
    decorators: Sequence[Decorator] | None = ()


@marks.decorator_factory
def parametrize(
    arg_str: str, arg_values: Iterable[Any], name_fn: Callable[..., str] | None = None
) -> Axis:
    """Generate one test for each value of some arguments.

    The class must be passed to ``instantiate_parametrized_tests`` or to
    ``instantiate_device_type_tests``. Stacked decorators give every combination, and the outermost
    comes first in the name.

    Args:
        arg_str: The names of the arguments, separated by commas.
        arg_values: The values, or tuples of values if there are several names. Wrap an entry in
            ``subtest`` to give it a name or decorators.
        name_fn: Takes an entry's values and returns its part of the test's name. By default,
            numbers, strings, dtypes and devices are spelled out, and other values are numbered.

    Example:
        >>> import torch, devtest
        >>> @devtest.instantiate_parametrized_tests
        ... class TestSum(devtest.TestCase):
        ...     @devtest.parametrize("dim, size", [(0, 3), (1, 2)])
        ...     def test_size(self, dim, size):
        ...         self.assertEqual(len(torch.ones(2, 3).sum(dim)), size)
        >>> [name for name in dir(TestSum) if name.startswith("test")]
        ['test_size_dim_0_size_3', 'test_size_dim_1_size_2']
    """
    names = split_names(arg_str) if isinstance(arg_str, str) else list(arg_str)
    if not isinstance(arg_values, Iterable):
        raise UsageError(f"{arg_values!r} is not iterable.\nPass a list of values.")
    # An iterator would be exhausted by the first device type.
    values = arg_values if isinstance(arg_values, Collection) else list(arg_values)
    return ParameterAxis(names, values, name_fn)


def reparametrize(parametrizer: Axis, adapter_fn: Adapter) -> Axis:
    """Rename, change, drop or multiply the entries of another parametrizing decorator.

    Args:
        parametrizer: A decorator such as ``parametrize(...)``.
        adapter_fn: Takes an entry's name and its arguments, as a dict, and yields any number of
            ``(name, arguments)`` pairs to use in its place.
    """
    return AdaptedAxis(parametrizer, adapter_fn)


@marks.decorator_factory
def decorateIf(decorator: Decorator, predicate_fn: Callable[[Mapping[str, Any]], object]) -> Mark:
    """Apply a decorator to some of a template's variants.

    Args:
        decorator: The decorator, such as ``unittest.expectedFailure``.
        predicate_fn: Takes a variant's arguments, as a dict, and says whether to decorate it.
    """
    return _DecorateIfAxis(decorator, lambda context: predicate_fn(context.arguments))


class _DecorateIfAxis(Decorate, Axis):
    """``decorateIf`` is an axis with one empty parameter set, so that test names match torch's."""

    generates_tests = False

    def param_sets(self, template: Template) -> Sequence[ParamSet]:
        return [ParamSet("", {}, [self])]

    def runs_uninstantiated(self, cls: type, function: Function) -> bool:
        return True


@dataclasses.dataclass(frozen=True, eq=False)
class ParameterAxis(Axis):
    names: list[str]
    values: Collection[Any]
    name_fn: Callable[..., str] | None

    def param_sets(self, template: Template) -> Sequence[ParamSet]:
        if not self.names:
            return [ParamSet("", {})]
        if len(self.values) == 0:
            raise UsageError(
                f"has no values for `{', '.join(self.names)}` in @parametrize, so nothing would "
                "run.\nGive at least one. A generator is empty once it has been used."
            )
        values = _in_fixed_order(self.values, must_differ=self.name_fn is None)
        param_sets = [self._param_set(number, value) for number, value in enumerate(values)]
        if not _NAMED_BY_VALUE.issuperset(map(type, values)):
            test = f"{template.class_name}.{template.test_name}({', '.join(self.names)})"
            by_label = sorted(param_sets, key=lambda param_set: param_set.label)
            _named_by_position[test, self] = [param_set.arguments for param_set in by_label]
        return param_sets

    def runs_uninstantiated(self, cls: type, function: Function) -> bool:
        # If the arguments have defaults, torch's TestCase runs the test with those. Existing suites
        # have such tests, so they must not be errors.
        if not issubclass(cls, ResolvesMarks):
            return False
        parameters = inspect.signature(function).parameters.values()
        return {each.name for each in parameters if each.default is not each.empty} >= {*self.names}

    def decorators(self, context: MarkContext) -> Iterable[Decorator]:
        return [functools.partial(self._as_subtests, context)]

    def _as_subtests(self, context: MarkContext, function: Function) -> Function:
        """Run every value as a subtest of one test, because its class was never instantiated."""
        param_sets = self.param_sets(Template(*context[:3], function))

        @functools.wraps(function)
        def test(case: Any = None, /, **given: Any) -> None:
            if not self.runs_uninstantiated(type(case), function):
                invoke.raise_usage_error(case, function, invoke.NEVER_INSTANTIATED)
            for param_set in param_sets:
                arguments = {**given, **param_set.arguments}
                own_context = context._replace(arguments=arguments)
                body = marks.resolve(function, param_set.marks, own_context)
                with case.subTest(**param_set.arguments):
                    invoke.with_result_checks(case, body)(case, **arguments)
            error = invoke.usage_error(function, invoke.NEVER_INSTANTIATED)
            warnings.warn(f"{error}\nIts values ran as subtests.", UsageWarning, stacklevel=1)

        return test

    def _param_set(self, number: int, value: Any) -> ParamSet:
        label = None
        own_marks: Sequence[Mark] = ()
        if isinstance(value, subtest) or is_torch_class(type(value), "subtest"):
            label, own_marks = value.name, tuple(map(Decorate, value.decorators or ()))
            value = value.arg_values
        if len(self.names) == 1:
            arguments = {self.names[0]: value}
        else:
            values = list(value) if isinstance(value, Iterable) else [value]
            if len(values) != len(self.names):
                raise UsageError(
                    f"has {len(self.names)} names in @parametrize, but entry {number} is "
                    f"{value!r}.\nGive one value for each of {', '.join(self.names)}."
                )
            arguments = dict(zip(self.names, values, strict=True))
        if not label and self.name_fn:
            label = str(self.name_fn(*arguments.values()))
        elif not label:
            label = "_".join([_label(name, number, value) for name, value in arguments.items()])
        return ParamSet(label, arguments, own_marks)


@dataclasses.dataclass(frozen=True, eq=False)
class AdaptedAxis(Axis):
    axis: Axis
    adapt: Adapter

    def param_sets(self, template: Template) -> Sequence[ParamSet]:
        adapted = [
            ParamSet(*entry, param_set.marks)
            for param_set in self.axis.param_sets(template)
            for entry in self.adapt(param_set.label, dict(param_set.arguments)) or ()
            if entry is not None
        ]
        if not adapted:
            raise UsageError("has a @reparametrize that yields nothing.\nKeep at least one entry.")
        return adapted


def _label(name: str, number: int, value: object) -> str:
    """Name a value as torch does, since skip lists are keyed on these names."""
    if isinstance(value, (int, float, str)):
        return f"{name}_{value!s}"
    if isinstance(value, torch.dtype):
        return dtype_name(value)
    if isinstance(value, torch.device):
        return str(value)
    if type(value).__name__ in ("OpInfo", "ModuleInfo"):
        return str(value.formatted_name)  # type: ignore[attr-defined]
    return f"{name}{number}"


def _in_fixed_order(values: Collection[Any], *, must_differ: bool) -> Collection[Any]:
    """Sort a set whose order differs between processes. Return any other collection unchanged.

    With ``must_differ``, raise if two values cannot be told apart.
    """
    # A set of numbers has a fixed order, by which torch's framework names the tests.
    if not isinstance(values, set | frozenset) or all(map(_has_fixed_hash, values)):
        return values
    if must_differ and len(set(map(_stable_repr, values))) < len(values):
        raise UsageError(
            "has a set in @parametrize, whose order differs between processes.\nPass a list."
        )
    return sorted(values, key=_stable_repr)


def order_fingerprints(others: Iterable[tuple[str, Any]] = ()) -> dict[str, str]:
    """Return a fingerprint for each test of this process whose values are named by position.

    It is ``"VALUES/ORDER"``: a hash that ignores the order of the values, and one that does not.
    ``others`` lists more values, such as pytest's parameters, each paired with its test.
    """
    cases: dict[str, list[str]] = {}
    for (test, _), values in _named_by_position.items():
        cases.setdefault(test, []).extend(map(_stable_repr, values))
    for test, value in others:
        cases.setdefault(test, []).append(_stable_repr(value))
    return {test: f"{_hash(sorted(each))}/{_hash(each)}" for test, each in cases.items()}


def _stable_repr(value: Any, depth: int = 0) -> str:
    """Return a text for a value that does not depend on addresses or on the seed of ``hash``."""
    try:
        return _unguarded_repr(value, depth)
    except Exception:  # A lazy object may raise on any attribute access.
        return type(value).__name__


def _unguarded_repr(value: Any, depth: int) -> str:
    kind = type(value)
    if value is None or issubclass(kind, int | float | complex | str | bytes | enum.Enum):
        return repr(value)
    if kind in (torch.dtype, torch.device, torch.layout, torch.memory_format, range, slice):
        return repr(value)
    if issubclass(kind, torch.Tensor):  # Its values may be random, and may be on a device.
        return f"tensor({value.dtype}, {() if value.is_nested else tuple(value.shape)})"
    if depth == _MAX_DEPTH:
        return kind.__name__
    if issubclass(kind, tuple | list):
        return f"({', '.join([_stable_repr(each, depth + 1) for each in value[:_MAX_LENGTH]])})"
    if issubclass(kind, set | frozenset):
        return f"{{{', '.join(sorted(_stable_repr(each, depth + 1) for each in value))}}}"
    if issubclass(kind, dict):
        return _stable_repr(sorted(_stable_repr(item, depth) for item in value.items()), depth)
    if code := getattr(value, "__code__", None):
        return f"{getattr(value, '__qualname__', '')}:{getattr(code, 'co_firstlineno', 0)}"
    if isinstance(name := getattr(value, "__name__", None), str):
        return name
    fields = getattr(value, "__dict__", None)
    public = {k: v for k, v in fields.items() if k[0] != "_"} if isinstance(fields, Mapping) else {}
    return f"{kind.__name__}{_stable_repr(public, depth + 1)}"


def _has_fixed_hash(value: object) -> bool:
    if isinstance(value, tuple):
        return all(map(_has_fixed_hash, value))
    return type(value) in (int, float, bool) and value == value


def _hash(texts: list[str]) -> str:
    return hashlib.sha256(ascii(texts).encode()).hexdigest()[:8]
