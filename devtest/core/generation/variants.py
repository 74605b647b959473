"""The one generator: a template and a device type in, named variants out."""

import abc
import functools
import inspect
import unittest
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NoReturn

from devtest._base.introspection import own_members, parameter_names
from devtest.core import invoke
from devtest.core.generation.axes import (
    Axis,
    Dtypes,
    NothingToRun,
    ParamSet,
    Template,
    choose_dtypes,
)
from devtest.core.generation.torch_decorators import all_marks, with_tolerance
from devtest.core.marks import (
    MARKS,
    Decorate,
    Function,
    Mark,
    MarkContext,
    Misuse,
    class_marks,
    device_type_of,
)
from devtest.devices.registry import devices_of, type_named, type_of
from devtest.errors import UsageError

__unittest = __tracebackhide__ = True


class Variant:
    """One generated test. On a class, it replaces itself by its method at the first look."""

    __slots__ = ("method", "name", "owner", "param_sets", "template")

    owner: type
    method: Function

    def __init__(self, name: str, site: Template, options: tuple[ParamSet, ...]) -> None:
        self.name, self.template, self.param_sets = name, site, options

    @property
    def arguments(self) -> dict[str, Any]:
        """What the axes pass to the template."""
        arguments: dict[str, Any] = {}
        for option in self.param_sets:
            arguments.update(option.arguments)
        return arguments

    @property
    def operators(self) -> list[Any]:
        return [value for value in self.arguments.values() if hasattr(value, "sample_inputs")]

    @property
    def operator_names(self) -> set[str]:
        """Every name by which its operators can be asked for."""
        return {n for op in self.operators for n in (op.name, op.full_name, op.formatted_name)}

    @property
    def dtypes(self) -> Sequence[Any]:
        return dtypes_in(self.arguments)

    @property
    def is_misuse(self) -> bool:
        """Whether it stands for a template that could not be expanded."""
        return any(isinstance(mark, Misuse) for option in self.param_sets for mark in option.marks)

    def install(self) -> Function:
        self.method = self.build(self.owner)
        setattr(self.owner, self.name, self.method)
        return self.method

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self.install().__get__(instance, owner)

    def build(self, holder: object) -> Function:
        """Make the method. Without a device of its own, it has the one that ``holder`` names."""
        class_name, test_name, device_type, template = self.template
        arguments = self.arguments
        found = all_marks(template) + class_marks(self.owner)
        marks = [mark for mark in found if not isinstance(mark, Axis)]
        for option in self.param_sets:
            marks += option.marks
        if device_type:
            marks += _give_device(arguments, template, device_type)
        function = template
        if marks:
            device_type = device_type or device_type_of(holder, arguments)
            context = MarkContext(class_name, test_name, device_type, arguments)
            function = with_tolerance(
                invoke.resolve_or_report(template, marks, context), self.owner
            )
        return _bound_to(arguments, function, self)


def dtypes_in(arguments: Mapping[str, Any]) -> Sequence[Any]:
    """Return the dtypes among a test's arguments, which end its name."""
    value = arguments.get("dtypes", arguments.get("dtype"))
    return () if value is None else value if isinstance(value, (list, tuple)) else (value,)


def variants_of(site: Template, on_class: Sequence[Mark]) -> list[Variant]:
    """Expand a template. One that cannot be expanded gives a single test that says why."""
    try:
        axes = _axes(site, on_class)
        variants = _product(site, [[o for o in axis if not o.stands_alone] for axis in axes])
        if alone := [option for axis in axes for option in axis if option.stands_alone]:
            variants += _product(site, [alone[:1]])
        if len({variant.name for variant in variants}) < len(variants):
            names = [variant.name for variant in variants]
            twice = next(
                a for a, b in zip(sorted(names), sorted(names)[1:], strict=False) if a == b
            )
            raise UsageError(
                f"generates {twice} twice.\nRemove the repeated value, or give distinct names "
                "with name_fn or subtest."
            )
        return variants
    except NothingToRun as reason:
        mark: Mark = Decorate(unittest.skip(str(reason)))
    except UsageError as error:
        mark = Misuse(str(error))
    return _product(site, [[ParamSet("", {}, [mark])]])


def _axes(site: Template, on_class: Sequence[Mark]) -> list[Sequence[ParamSet]]:
    """Return the options of each axis, in the order of the name: outermost decorator first."""
    on_test = all_marks(site.function)
    if not (on_test or on_class):
        return []
    marks = (*on_test, *on_class)
    for mark in marks:
        if isinstance(mark, Misuse):
            raise UsageError(mark.complaint)
    axes = [m for m in reversed(marks) if isinstance(m, Axis) and not isinstance(m, Dtypes)]
    tables = [axis.param_sets(site) for axis in axes + choose_dtypes(on_test, on_class, site)]
    taken: set[str] = set()
    for options in tables:
        names = {name for option in options for name in option.arguments}
        if twice := sorted(names & taken):
            raise UsageError(f"gets `{twice[0]}` from two decorators.\nKeep only one of them.")
        taken |= names
    return tables


def _product(site: Template, axes: list[Sequence[ParamSet]]) -> list[Variant]:
    device = f"_{site.device_type}" if site.device_type else ""
    rows: list[tuple[str, str, tuple[ParamSet, ...]]] = [("", "", ())]
    for options in axes:
        steps = [
            (_loadable(o.label), _dtype_suffix(o.arguments) if device else "", (o,))
            for o in options
        ]
        rows = [
            (label + next_label, dtype + next_dtype, chosen + option)
            for label, dtype, chosen in rows
            for next_label, next_dtype, option in steps
        ]
    # Without a device, torch writes the separator even before an empty label.
    blank = "" if device else "_"
    return [
        Variant(f"{site.test_name}{label or blank}{device}{dtype}", site, options)
        for label, dtype, options in rows
    ]


def _loadable(label: str) -> str:
    """Replace only what would keep a name from being loaded, so that the rest match torch's."""
    if not label.isprintable():
        label = "".join(character if character.isprintable() else "_" for character in label)
    return label and "_" + label.replace(".", "_")


def _dtype_suffix(arguments: Mapping[str, Any]) -> str:
    suffix = ""
    for dtype in dtypes_in(arguments):
        suffix += "".join(f"_{name}" for name in str(dtype).split(".")[1:2])
    return suffix


def _give_device(arguments: dict[str, Any], template: Function, device_type: str) -> list[Mark]:
    """Add ``device`` or ``devices`` to the arguments, if the template takes them."""
    chosen = arguments.get("device", device_type)
    if chosen is not device_type and type_of(chosen) != device_type:
        return [Decorate(unittest.skip(f"Parametrized for {chosen}, not for {device_type}"))]
    parameters, backend = parameter_names(template), type_named(device_type)
    assert backend is not None
    if "device" in parameters and "device" not in arguments:
        arguments["device"] = devices_of(backend)[0]
    if "devices" in parameters and "devices" not in arguments:
        arguments["devices"] = devices_of(backend)
    return []


def _bound_to(arguments: dict[str, Any], function: Function, variant: Variant) -> Function:
    def test(self: unittest.TestCase, /, **fixtures: object) -> None:
        try:
            result = function(self, **arguments, **fixtures)
        except TypeError as error:
            invoke.check_type_error(self, function, error, arguments)
            raise
        if result is not None:
            invoke.check_result(self, function, result)

    async def awaited(self: unittest.TestCase, /, **fixtures: object) -> None:
        if (result := await function(self, **arguments, **fixtures)) is not None:
            invoke.check_result(self, function, result)

    if invoke.awaits_tests(variant.owner) and inspect.iscoroutinefunction(function):
        test = awaited  # type: ignore[assignment]
    # As functools.wraps, at a third of its cost. The name stays the template's, as in torch.
    attributes = vars(test)
    attributes.update(vars(function), __wrapped__=function, variant=variant)
    attributes.pop(MARKS, None)
    test.__name__ = getattr(function, "__name__", variant.template.test_name)
    test.__doc__, test.__module__ = function.__doc__, function.__module__
    return test


class GeneratedClass(abc.ABCMeta):
    """The type of a class that was made from a template class, which it derives from.

    Its variants become methods when they are first looked at, so that picking one test out of many
    builds one. Nobody else ever meets a variant that is not yet a function.
    """

    template_name: str
    """The name of the class in the source."""

    def adopt(cls, template: type, names: Collection[str], variants: Iterable[Variant]) -> None:
        """Stand for ``template``, whose tests ``names`` are replaced by ``variants``."""
        cls.template_name = template.__name__
        for name in names:
            setattr(cls, name, _Replaced(name))
        for variant in claim_names(cls, variants, dir(cls)):
            setattr(cls, variant.name, variant)

    def __dir__(cls) -> Iterable[str]:
        """Leave out the templates, since this is where unittest and pytest look for tests."""
        members: dict[str, Any] = {}
        for base in reversed(cls.__mro__):
            members.update(own_members(base))
        return [name for name, member in members.items() if type(member) is not _Replaced]

    @property  # type: ignore[misc]
    def __dict__(cls) -> Mapping[str, Any]:  # type: ignore[override]
        members = dict(own_members(cls))
        return {
            name: getattr(cls, name) if type(member) is Variant else member
            for name, member in members.items()
            if type(member) is not _Replaced
        }


class _Replaced:
    """Hides an inherited template. An override of it can still reach it through ``super()``."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, instance: object, owner: type) -> NoReturn:
        raise AttributeError(
            f"{self._name} is a template. Its tests in {owner.__name__} have longer names."
        )


def variant_of(cls: type, name: str) -> Variant | None:
    """Return the variant behind a test of ``cls``, even if someone has wrapped its method since."""
    for base in cls.__mro__:
        member = own_members(base).get(name)
        if member is not None:
            return member if type(member) is Variant else getattr(member, "variant", None)
    return None


def generated_device_type(cls: type, name: str) -> str | None:
    """Return the device type that a test was generated for: its class's, or else its own."""
    if hasattr(cls, "template_name"):
        return getattr(cls, "device_type", None)
    variant = variant_of(cls, name)
    return variant.template.device_type if variant else None


def claim_names(cls: type, variants: Iterable[Variant], used: Iterable[str]) -> list[Variant]:
    """Make ``cls`` the owner of each variant. A name that is already another's is an error."""
    claimed, taken = list(variants), set(used)
    for variant in claimed:
        if variant.name in taken:
            raise UsageError(
                f"{variant.template.class_name}.{variant.template.test_name} generates {variant.name}, "
                "which is already the name of another test.\nRename one of the two."
            )
        taken.add(variant.name)
        variant.owner = cls
    return claimed


@functools.cache
def metaclass_for(own: type) -> type[GeneratedClass]:
    """Return a metaclass that is both ours and ``own``, the metaclass of a template."""
    if issubclass(own, GeneratedClass):
        return own
    if issubclass(GeneratedClass, own):
        return GeneratedClass
    return type(f"Generated{own.__name__}", (GeneratedClass, own), {})
