"""Expanding a template into named variants, and the metaclass that installs them on a class."""

import abc
import functools
import inspect
import itertools
import unittest
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NoReturn

from devtest._base.introspection import own_members, parameter_names
from devtest.core import invoke, marks
from devtest.core.generation import Axis, NothingToRun, ParamSet, Template, axes_of
from devtest.core.generation.operators import track_torch_samples
from devtest.core.generation.torch_decorators import (
    all_marks,
    with_torch_attributes,
    with_torch_axes,
)
from devtest.core.marks import MARKS, VARIANT, Decorate, Function, Mark, MarkContext, Misuse
from devtest.devices.registry import devices_of, type_named, type_of
from devtest.errors import UsageError

__unittest = __tracebackhide__ = True


class Variant:
    """One generated test: a template with one parameter set from each of its axes.

    It is also a descriptor, which builds its method on first access. It stays on its class, since
    each change to a class discards Python's caches for all its attributes.
    """

    __slots__ = ("method", "name", "owner", "param_sets", "template")

    owner: type

    def __init__(self, name: str, template: Template, param_sets: tuple[ParamSet, ...]) -> None:
        self.name, self.template, self.param_sets = name, template, param_sets
        self.method: Function | None = None

    @property
    def arguments(self) -> dict[str, Any]:
        """The keyword arguments that the axes pass to the template."""
        merged: dict[str, Any] = {}
        for each in self.param_sets:
            merged |= each.arguments
        return merged

    @property
    def operators(self) -> list[Any]:
        """The arguments that are OpInfos, whether devtest's or torch's."""
        return [value for value in self.arguments.values() if hasattr(value, "sample_inputs")]

    @property
    def operator_names(self) -> set[str]:
        """Every name by which its operators can be selected."""
        return {n for op in self.operators for n in (op.name, op.full_name, op.formatted_name)}

    @property
    def dtypes(self) -> Sequence[Any]:
        return dtypes_in(self.arguments)

    @property
    def is_misuse(self) -> bool:
        """Whether it only reports that its template could not be expanded."""
        return any(isinstance(mark, Misuse) for each in self.param_sets for mark in each.marks)

    def install(self) -> None:
        """Put the method itself on the class, as a class that is not generated needs."""
        setattr(self.owner, self.name, self.__get__(None, self.owner))

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        if self.method is None:
            self.method = self.build(self.owner)
        return self.method.__get__(instance, owner)

    def build(self, test: object) -> Function:
        """Make the method. ``test`` is a test case or class, whose device is the fallback."""
        class_name, test_name, device_type, function, *_ = self.template
        arguments = self.arguments
        found = marks.marks_of(function) + marks.class_marks(self.owner)
        pending = [mark for mark in found if not isinstance(mark, Axis)]
        for param_set in self.param_sets:
            pending += param_set.marks
        if device_type:
            pending += _add_device(arguments, function, device_type)
        if pending or vars(function):  # Any other attribute may be from a decorator of torch's.
            device_type = device_type or marks.device_type_of(test, arguments)
            context = MarkContext(class_name, test_name, device_type, arguments, self.owner)
            function = invoke.resolve_or_report(function, pending, context)
            function = with_torch_attributes(function, self.owner, context)
        if "op" in arguments:
            track_torch_samples()
        return _make_method(function, arguments, self)


def variant_behind(method: object) -> Variant | None:
    """Return the variant that a method was generated from, if it was generated."""
    variant = getattr(method, VARIANT, None)
    return variant if isinstance(variant, Variant) else None  # A mock has every attribute.


def dtypes_in(arguments: Mapping[str, Any]) -> Sequence[Any]:
    """Return the dtypes among a test's arguments. They form the end of its name."""
    value = arguments.get("dtypes", arguments.get("dtype"))
    if value is None:
        return ()
    return value if isinstance(value, (list, tuple)) else (value,)


def variants_of(template: Template, on_class: Sequence[Mark]) -> list[Variant]:
    """Expand a template. If that fails, return a single variant that reports why."""
    try:
        axes = _param_sets_by_axis(template, on_class)
        variants = _product(template, [[p for p in axis if not p.stands_alone] for axis in axes])
        if alone := [param_set for axis in axes for param_set in axis if param_set.stands_alone]:
            variants += _product(template, [alone[:1]])
        if len({variant.name for variant in variants}) < len(variants):
            [(repeated, _)] = Counter(sorted(variant.name for variant in variants)).most_common(1)
            raise UsageError(
                f"generates {repeated} twice.\n"
                "Remove the repeated value, or give distinct names with name_fn or subtest."
            )
        return variants
    except NothingToRun as reason:
        mark: Mark = Decorate(unittest.skip(str(reason)))
    except UsageError as error:
        mark = Misuse(str(error))
    return _product(template, [[ParamSet("", {}, [mark])]])


def _param_sets_by_axis(template: Template, on_class: Sequence[Mark]) -> list[Sequence[ParamSet]]:
    on_test = list(with_torch_axes(all_marks(template.function)))
    axes = axes_of(template, on_test, list(with_torch_axes(on_class)))
    by_axis = [axis.param_sets(template) for axis in axes]
    supplied: set[str] = set()
    for param_sets in by_axis:
        names = {name for param_set in param_sets for name in param_set.arguments}
        if twice := names & supplied:
            raise UsageError(f"gets `{min(twice)}` from two decorators.\nKeep only one of them.")
        supplied |= names
    return by_axis


def _product(template: Template, axes: list[Sequence[ParamSet]]) -> list[Variant]:
    """Make a variant for each combination, named by its labels, its device and its dtypes."""
    base, labels = template.test_name, _combine(_label_suffix, axes)
    if device := template.device_type:
        suffixes = zip(labels, _combine(_dtype_suffix, axes), strict=True)
        names = [f"{base}{label}_{device}{dtype}" for label, dtype in suffixes]
    else:  # Without a device, torch writes the separator even before an empty label.
        names = [base + (label or "_") for label in labels]
    combinations = zip(names, itertools.product(*axes), strict=True)
    return [Variant(name, template, param_sets) for name, param_sets in combinations]


def _combine(suffix_of: Callable[[ParamSet], str], axes: list[Sequence[ParamSet]]) -> Iterable[str]:
    """Join the suffixes of each combination, computing that of a parameter set only once."""
    return map("".join, itertools.product(*(map(suffix_of, axis) for axis in axes)))


def _label_suffix(param_set: ParamSet) -> str:
    """Replace only the characters that unittest cannot load, so that other names match torch's."""
    label = param_set.label
    if not label.isprintable():
        label = "".join(character if character.isprintable() else "_" for character in label)
    return label and "_" + label.replace(".", "_")


def _dtype_suffix(param_set: ParamSet) -> str:
    names = map(str, dtypes_in(param_set.arguments))
    return "".join("_" + name.split(".")[1] for name in names if "." in name)


def _add_device(arguments: dict[str, Any], function: Function, device_type: str) -> list[Mark]:
    """Add ``device`` and ``devices`` to the arguments, if the function takes them.

    Return a skip instead if ``device`` is parametrized, and is of another type.
    """
    chosen = arguments.get("device", device_type)
    if chosen is not device_type and type_of(chosen) != device_type:
        return [Decorate(unittest.skip(f"Parametrized for {chosen}, not for {device_type}"))]
    parameters, backend = parameter_names(function), type_named(device_type)
    assert backend is not None
    if "device" in parameters and "device" not in arguments:
        arguments["device"] = devices_of(backend)[0]
    if "devices" in parameters and "devices" not in arguments:
        arguments["devices"] = devices_of(backend)
    return []


def _make_method(function: Function, arguments: dict[str, Any], variant: Variant) -> Function:
    def test(self: unittest.TestCase, /, **fixtures: object) -> None:
        try:
            result = function(self, **arguments, **fixtures)
        except TypeError as error:
            invoke.check_type_error(self, function, error, is_generated=True)
            raise
        invoke.check_result(self, function, result)

    async def test_async(self: unittest.TestCase, /, **fixtures: object) -> None:
        result = await function(self, **arguments, **fixtures)
        invoke.check_result(self, function, result)

    if invoke.has_event_loop(variant.owner) and inspect.iscoroutinefunction(function):
        test = test_async  # type: ignore[assignment]
    functools.update_wrapper(test, function)  # Its __name__ stays the template's, as in torch.
    setattr(test, VARIANT, variant)
    vars(test).pop(MARKS, None)
    return test


class GeneratedClass(abc.ABCMeta):
    """The metaclass of a class that is generated from a template class, and derives from it.

    It hides the inherited templates. A variant builds its method when it is first accessed, so that
    selecting one test out of thousands builds only that one.
    """

    template_name: str
    """The name of the class in the source."""

    def replace_tests(cls, templates: Iterable[str], variants: Iterable[Variant]) -> None:
        """Hide the inherited tests with the names ``templates``, and add ``variants`` instead."""
        for name in templates:
            setattr(cls, name, _HiddenTemplate(name))
        for variant in claim_names(cls, variants, dir(cls)):
            setattr(cls, variant.name, variant)

    def __dir__(cls) -> Iterable[str]:
        """Leave out the templates, since unittest and pytest find tests through ``dir``."""
        members: dict[str, Any] = {}
        for base in reversed(cls.__mro__):
            members.update(own_members(base))
        return [name for name, member in members.items() if type(member) is not _HiddenTemplate]

    @property  # type: ignore[misc]
    def __dict__(cls) -> Mapping[str, Any]:  # type: ignore[override]
        """Show ordinary methods, not variants, to code that reads ``vars(cls)``."""
        return {
            name: getattr(cls, name) if type(member) is Variant else member
            for name, member in own_members(cls).copy().items()
            if type(member) is not _HiddenTemplate
        }


class _HiddenTemplate:
    """Hides an inherited template. An override of it can still reach it through ``super()``."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, instance: object, owner: type) -> NoReturn:
        raise AttributeError(
            f"{self._name} is a template. Its tests in {owner.__name__} have longer names."
        )


def variant_of(cls: type, name: str) -> Variant | None:
    """Return the variant behind a test of ``cls``, without building its method."""
    for base in cls.__mro__:
        if (member := own_members(base).get(name)) is not None:
            return member if type(member) is Variant else variant_behind(member)
    return None


def generated_device_type(cls: type, name: str) -> str | None:
    """Return the device type that a test was generated for: its class's, or else its own."""
    if hasattr(cls, "template_name"):
        return getattr(cls, "device_type", None)
    variant = variant_of(cls, name)
    return variant.template.device_type if variant else None


def claim_names(cls: type, variants: Iterable[Variant], used: Iterable[str]) -> list[Variant]:
    """Make ``cls`` the owner of each variant. Raise if its name is already in use."""
    claimed, taken = list(variants), set(used)
    for variant in claimed:
        if variant.name in taken:
            template = variant.template
            raise UsageError(
                f"{template.class_name}.{template.test_name} generates {variant.name}, "
                "which is already the name of another test.\nRename one of the two."
            )
        taken.add(variant.name)
        variant.owner = cls
    return claimed


@functools.cache
def metaclass_for(own: type) -> type[GeneratedClass]:
    """Return a metaclass that derives from ``GeneratedClass`` and from a template's ``own``."""
    if issubclass(own, GeneratedClass):
        return own
    if issubclass(GeneratedClass, own):
        return GeneratedClass
    return type(f"Generated{own.__name__}", (GeneratedClass, own), {})
