"""The metaclass that gives a class its tests for each device, with no call to instantiate it."""

import functools
from collections.abc import Iterable
from typing import Any

from devtest._base import introspection
from devtest._base.introspection import own_members
from devtest.core.generation.axes import Template
from devtest.core.generation.variants import (
    GeneratedClass,
    Variant,
    claim_names,
    variant_of,
    variants_of,
)
from devtest.core.instantiate import DeviceTypeTestBase, note_instantiated, tests_of
from devtest.core.marks import MARKS, Function, class_marks
from devtest.devices import selection
from devtest.devices.device_type import DeviceType

__unittest = __tracebackhide__ = True

_SETTINGS = (MARKS, "__name__", "only_for", "except_for", "allow_mps", "allow_xpu")


class SelfInstantiating(GeneratedClass):
    """``test_it`` gives ``test_it_cpu`` and so on in the same class, which stays a usable base.

    Runners go by ``dir``, which leaves out the templates and the variants of the bases. A template
    can still be called, also through ``super()``.
    """

    only_for: selection.Names
    except_for: selection.Names
    allow_mps: bool
    allow_xpu: bool

    _templates: frozenset[str] = frozenset()
    _generated: frozenset[str] = frozenset()

    def __init__(cls, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        note_instantiated(cls)
        cls._expand()

    def __setattr__(cls, name: str, value: Any) -> None:
        """A class may yet be decorated or renamed, or be given another test."""
        super().__setattr__(name, value)
        is_template = name.startswith("test") and name not in cls._generated
        if (is_template or name in _SETTINGS) and "_generated" in own_members(cls):
            cls._expand()

    def __dir__(cls) -> Iterable[str]:
        own = own_members(cls)
        inherited = (own_members(base).get("_generated", ()) for base in cls.__mro__[1:])
        hidden = set(own.get("_templates", ())).union(*inherited)
        return [
            name
            for name in super().__dir__()
            if name not in hidden or (name in own and variant_of(cls, name))
        ]

    def selected_devices(cls) -> list[DeviceType]:
        opted_in = ["mps"] * cls.allow_mps + ["xpu"] * cls.allow_xpu
        return selection.select(cls.only_for, cls.except_for, opted_in)

    def _expand(cls) -> None:
        if DeviceTypeTestBase in cls.__mro__:  # It was instantiated after all.
            return
        for name in own_members(cls).get("_generated", ()):
            delattr(cls, name)
        templates = {name: test for name, _, test in tests_of(cls)}
        variants = [
            variant
            for device_type in (cls.selected_devices() if templates else ())
            for name, test in templates.items()
            for variant in variants_of(
                Template(cls.__name__, name, device_type.name, test), class_marks(cls)
            )
        ]
        for variant in variants:
            template = variant.site.template
            if "dtype" in variant.arguments and not _takes_dtype(template):
                variant.site = variant.site._replace(template=_without_dtype(template))
        cls._templates = frozenset(templates)
        cls._generated = frozenset(variant.name for variant in variants)
        for variant in claim_names(cls, variants, templates):
            setattr(cls, variant.name, _decorated_in_a_base(cls, variant) or variant)


def _decorated_in_a_base(cls: type, variant: Variant) -> Function | None:
    """Return the inherited test of this name, if a decorator on its class has wrapped it."""
    for base in cls.__mro__:
        members = own_members(base)
        method: Any = members.get(variant.name)
        if hasattr(method, "variant") and method is not method.variant.method:
            return method  # type: ignore[no-any-return]
        if variant.site.test_name in members:  # A base further up has another template.
            break
    return None


def _takes_dtype(template: Function) -> bool:
    parameters = introspection.signature(template).parameters.values()
    return any(each.name == "dtype" or each.kind is each.VAR_KEYWORD for each in parameters)


def _without_dtype(template: Function) -> Function:
    """A test need not take the argument, since it has ``self.dtype``."""

    @functools.wraps(template)
    def test(*args: Any, dtype: object, **kwargs: Any) -> Any:
        return template(*args, **kwargs)

    return test
