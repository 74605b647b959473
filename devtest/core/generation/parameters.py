"""``@parametrize`` and the decorators that go with it."""

import dataclasses
import enum
import functools
import hashlib
import inspect
import warnings
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, TypeVar

import torch

from devtest._base.settings import split_names
from devtest.core import invoke
from devtest.core.generation import torch_decorators
from devtest.core.generation.axes import Axis, ParamSet, Template
from devtest.core.marks import (
    Decorate,
    Decorator,
    Function,
    Mark,
    MarkContext,
    decorator_factory,
    resolve,
)
from devtest.core.testcase import TestCase
from devtest.errors import UsageError, UsageWarning
from devtest.tensors.dtype_sets import dtype_name

T = TypeVar("T")
Adapter = Callable[[str, dict[str, Any]], Iterable[tuple[str, dict[str, Any]] | None] | None]

_NAMED_BY_VALUE = frozenset({int, float, bool, str, torch.dtype})


@dataclasses.dataclass(frozen=True, eq=False)
class subtest:
    """One value of ``@parametrize``, with a name or decorators of its own."""

    arg_values: Any
    name: str | None = None
    decorators: Sequence[Decorator] | None = ()


@decorator_factory
def parametrize(
    arg_str: str, arg_values: Iterable[Any], name_fn: Callable[..., str] | None = None
) -> Axis:
    """Generate one test for each value, or each tuple of values if ``arg_str`` has several names.

    ``@parametrize("n, flag", [(1, True), (2, False)])`` gives ``test_it_n_1_flag_True`` and
    ``test_it_n_2_flag_False``. Stacked decorators give the product, the outermost named first.
    """
    names = split_names(arg_str) if isinstance(arg_str, str) else list(arg_str)
    if not isinstance(arg_values, Iterable):
        raise UsageError(f"{arg_values!r} is not iterable.\nPass a list of values.")
    # An iterator would be spent by the first device.
    values = arg_values if isinstance(arg_values, Collection) else list(arg_values)
    return _Parameters(names, values, name_fn)


def reparametrize(parametrizer: Axis, adapter_fn: Adapter) -> Axis:
    """Turn each ``(name, arguments)`` of an axis into those that ``adapter_fn`` yields for it."""
    return _Adapted(parametrizer, adapter_fn)


@decorator_factory
def decorateIf(decorator: Decorator, predicate_fn: Callable[[Mapping[str, Any]], object]) -> Mark:
    """Apply ``decorator`` to the variants whose arguments, as a dict, satisfy the predicate."""
    return _DecorateIf(Decorate(decorator, lambda context: predicate_fn(context.arguments)))


@dataclasses.dataclass(frozen=True, eq=False)
class _DecorateIf(Axis):
    """An axis of one option, because torch's is one, which shows in the name of a lone test."""

    mark: Mark
    generates_tests = False

    def param_sets(self, site: Template) -> Sequence[ParamSet]:
        return [ParamSet("", {}, [self.mark])]

    def decorators(self, context: MarkContext) -> Iterable[Decorator]:
        return self.mark.decorators(context)

    def runs_uninstantiated(self, cls: type, function: Function) -> bool:
        return True


@dataclasses.dataclass(frozen=True, eq=False)
class _Parameters(Axis):
    names: list[str]
    values: Collection[Any]
    name_fn: Callable[..., str] | None

    def __call__(self, target: T) -> T:
        torch_decorators.take_over(target)
        return super().__call__(target)

    def param_sets(self, site: Template) -> Sequence[ParamSet]:
        if not self.names:
            return [ParamSet("", {})]
        if len(self.values) == 0:
            raise UsageError(
                f"has no values for `{', '.join(self.names)}` in @parametrize, so nothing would "
                "run.\nGive at least one. A generator is empty once it has been used."
            )
        values = in_fixed_order(self.values, must_differ=self.name_fn is None)
        options = [self._option(number, value) for number, value in enumerate(values)]
        if not _NAMED_BY_VALUE.issuperset(map(type, values)):
            test = f"{site.class_name}.{site.test_name}({', '.join(self.names)})"
            by_label = sorted(options, key=lambda option: option.label)
            note_numbered(test, self, [option.arguments for option in by_label])
        return options

    def runs_uninstantiated(self, cls: type, function: Function) -> bool:
        # torch's TestCase passes such a test on its defaults, and real suites have them.
        if not issubclass(cls, TestCase):
            return False
        parameters = inspect.signature(function).parameters.values()
        return {each.name for each in parameters if each.default is not each.empty} >= {*self.names}

    def decorators(self, context: MarkContext) -> Iterable[Decorator]:
        return [functools.partial(self._as_subtests, context)]

    def _as_subtests(self, context: MarkContext, function: Function) -> Function:
        """Run every value within one test, whose class was never instantiated."""
        options = self.param_sets(Template(*context[:3], function))

        @functools.wraps(function)
        def test(case: Any = None, /, **given: Any) -> None:
            error = invoke.usage_error(function, invoke.NEVER_INSTANTIATED)
            if not self.runs_uninstantiated(type(case), function):
                raise invoke.bypass_xfail(case, error)
            for option in options:
                arguments = {**given, **option.arguments}
                body = resolve(function, option.marks, context._replace(arguments=arguments))
                with case.subTest(**option.arguments):
                    invoke.with_result_checks(case, body)(case, **arguments)
            warnings.warn(f"{error}\nIts values ran as subtests.", UsageWarning, stacklevel=1)

        return test

    def _option(self, number: int, value: Any) -> ParamSet:
        label = None
        marks: Sequence[Mark] = ()
        if isinstance(value, subtest):
            label, marks = value.name, tuple(map(Decorate, value.decorators or ()))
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
        return ParamSet(label, arguments, marks)


@dataclasses.dataclass(frozen=True, eq=False)
class _Adapted(Axis):
    axis: Axis
    adapt: Adapter

    def param_sets(self, site: Template) -> Sequence[ParamSet]:
        adapted = [
            ParamSet(*entry, option.marks)
            for option in self.axis.param_sets(site)
            for entry in self.adapt(option.label, dict(option.arguments)) or ()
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


_DEEPEST = 4
_LONGEST = 64

_numbered: dict[tuple[str, object], Sequence[Any]] = {}


def in_fixed_order(values: Collection[Any], *, must_differ: bool) -> Collection[Any]:
    """Return a set's values in an order that is the same in every process, and others as they are.

    With ``must_differ``, raise if two values cannot be told apart.
    """
    # The order of such a set does not vary, and torch's framework names the tests by it.
    if not isinstance(values, set | frozenset) or all(map(_has_fixed_hash, values)):
        return values
    if must_differ and len(set(map(_stable_repr, values))) < len(values):
        raise UsageError(
            "has a set in @parametrize, whose order differs between processes.\nPass a list."
        )
    return sorted(values, key=_stable_repr)


def note_numbered(test: str, owner: object, values: Sequence[Any]) -> None:
    """Record the ``values`` that ``owner``, an axis, names by position in ``test``."""
    _numbered[test, owner] = values


def order_fingerprints(others: Iterable[tuple[str, Any]] = ()) -> dict[str, str]:
    """Return ``"CASES/ORDER"``, two hashes, for each test of this process with numbered values.

    ``others`` has more pairs of a test and one of its values, in order.
    """
    cases: dict[str, list[str]] = {}
    for (test, _), values in _numbered.items():
        cases.setdefault(test, []).extend(map(_stable_repr, values))
    for test, value in others:
        cases.setdefault(test, []).append(_stable_repr(value))
    return {test: f"{_hash(sorted(each))}/{_hash(each)}" for test, each in cases.items()}


def _stable_repr(value: Any, depth: int = 0) -> str:
    """Return a text for a value that does not depend on addresses or on the seed of ``hash``."""
    try:
        return _stable_repr_of(value, depth)
    except Exception:  # A lazy object may refuse any question.
        return type(value).__name__


def _stable_repr_of(value: Any, depth: int) -> str:
    kind = type(value)
    if value is None or issubclass(kind, int | float | complex | str | bytes | enum.Enum):
        return repr(value)
    if kind in (torch.dtype, torch.device, torch.layout, torch.memory_format, range, slice):
        return repr(value)
    if issubclass(kind, torch.Tensor):  # Its values may be random, and may be on a device.
        return f"tensor({value.dtype}, {() if value.is_nested else tuple(value.shape)})"
    if depth == _DEEPEST:
        return kind.__name__
    if issubclass(kind, tuple | list):
        return f"({', '.join([_stable_repr(each, depth + 1) for each in value[:_LONGEST]])})"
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
