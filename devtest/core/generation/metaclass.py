"""The metaclass of generated classes: it installs the variants and hides their templates."""

import abc
import functools
from collections.abc import Collection, Iterable, Mapping
from typing import Any, NoReturn

from devtest._base.introspection import own_members
from devtest.core.generation.variants import Variant
from devtest.errors import UsageError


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


def generated_for(cls: type, name: str) -> str | None:
    """Return the device type that a test was generated for: its class's, or else its own."""
    if hasattr(cls, "template_name"):
        return getattr(cls, "device_type", None)
    variant = variant_of(cls, name)
    return variant.site.device_type if variant else None


def claim_names(cls: type, variants: Iterable[Variant], used: Iterable[str]) -> list[Variant]:
    """Make ``cls`` the owner of each variant. A name that is already another's is an error."""
    claimed, taken = list(variants), set(used)
    for variant in claimed:
        if variant.name in taken:
            raise UsageError(
                f"{variant.site.class_name}.{variant.site.test_name} generates {variant.name}, "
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
