"""The one generator: a template and a device type in, named variants out."""

import inspect
import unittest
from collections.abc import Mapping, Sequence
from typing import Any

from devtest._base.introspection import parameter_names
from devtest.core import calling
from devtest.core.generation.axes import Axis, NothingToRun, Option, Site
from devtest.core.generation.dtype_axis import Dtypes, choose_dtypes
from devtest.core.generation.foreign import all_marks, with_tolerance
from devtest.core.marks import (
    MARKS,
    Context,
    Decorate,
    Function,
    Mark,
    Misuse,
    class_marks,
    device_type_of,
)
from devtest.devices.registry import devices_of, type_named, type_of
from devtest.errors import UsageError

__unittest = __tracebackhide__ = True


class Variant:
    """One generated test. On a class, it replaces itself by its method at the first look."""

    __slots__ = ("method", "name", "options", "owner", "site")

    owner: type
    method: Function

    def __init__(self, name: str, site: Site, options: tuple[Option, ...]) -> None:
        self.name, self.site, self.options = name, site, options

    @property
    def arguments(self) -> dict[str, Any]:
        """What the axes pass to the template."""
        arguments: dict[str, Any] = {}
        for option in self.options:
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
        return any(isinstance(mark, Misuse) for option in self.options for mark in option.marks)

    def install(self) -> Function:
        self.method = self.build(self.owner)
        setattr(self.owner, self.name, self.method)
        return self.method

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self.install().__get__(instance, owner)

    def build(self, holder: object) -> Function:
        """Make the method. Without a device of its own, it has the one that ``holder`` names."""
        class_name, test_name, device_type, template = self.site
        arguments = self.arguments
        found = all_marks(template) + class_marks(self.owner)
        marks = [mark for mark in found if not isinstance(mark, Axis)]
        for option in self.options:
            marks += option.marks
        if device_type:
            marks += _give_device(arguments, template, device_type)
        function = template
        if marks:
            device_type = device_type or device_type_of(holder, arguments)
            context = Context(class_name, test_name, device_type, arguments)
            function = with_tolerance(calling.resolved(template, marks, context), self.owner)
        return _bound_to(arguments, function, self)


def dtypes_in(arguments: Mapping[str, Any]) -> Sequence[Any]:
    """Return the dtypes among a test's arguments, which end its name."""
    value = arguments.get("dtypes", arguments.get("dtype"))
    return () if value is None else value if isinstance(value, (list, tuple)) else (value,)


def variants_of(site: Site, on_class: Sequence[Mark]) -> list[Variant]:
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
    return _product(site, [[Option("", {}, [mark])]])


def _axes(site: Site, on_class: Sequence[Mark]) -> list[Sequence[Option]]:
    """Return the options of each axis, in the order of the name: outermost decorator first."""
    on_test = all_marks(site.template)
    if not (on_test or on_class):
        return []
    marks = (*on_test, *on_class)
    for mark in marks:
        if isinstance(mark, Misuse):
            raise UsageError(mark.complaint)
    axes = [m for m in reversed(marks) if isinstance(m, Axis) and not isinstance(m, Dtypes)]
    tables = [axis.options(site) for axis in axes + choose_dtypes(on_test, on_class, site)]
    taken: set[str] = set()
    for options in tables:
        names = {name for option in options for name in option.arguments}
        if twice := sorted(names & taken):
            raise UsageError(f"gets `{twice[0]}` from two decorators.\nKeep only one of them.")
        taken |= names
    return tables


def _product(site: Site, axes: list[Sequence[Option]]) -> list[Variant]:
    device = f"_{site.device_type}" if site.device_type else ""
    rows: list[tuple[str, str, tuple[Option, ...]]] = [("", "", ())]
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
            calling.check_type_error(self, function, error, arguments)
            raise
        if result is not None:
            calling.check_result(self, function, result)

    async def awaited(self: unittest.TestCase, /, **fixtures: object) -> None:
        if (result := await function(self, **arguments, **fixtures)) is not None:
            calling.check_result(self, function, result)

    if calling.awaits_tests(variant.owner) and inspect.iscoroutinefunction(function):
        test = awaited  # type: ignore[assignment]
    # As functools.wraps, at a third of its cost. The name stays the template's, as in torch.
    attributes = vars(test)
    attributes.update(vars(function), __wrapped__=function, variant=variant)
    attributes.pop(MARKS, None)
    test.__name__ = getattr(function, "__name__", variant.site.test_name)
    test.__doc__, test.__module__ = function.__doc__, function.__module__
    return test
