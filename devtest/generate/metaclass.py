"""The metaclass of generated classes: it installs the variants and hides their templates."""

import abc
import functools
from collections.abc import Collection, Iterable

from devtest.errors import UsageError
from devtest.generate.variants import Variant


class GeneratedClass(abc.ABCMeta):
    """The type of a class that was made from a template class, which it derives from.

    The templates are inherited, and so stay callable through ``super()``. They are only left out
    of ``dir()``, which is where unittest and pytest look for tests.
    """

    template_name: str
    """The name of the class in the source."""
    _template_names: Collection[str] = ()

    def __dir__(cls) -> Iterable[str]:
        hidden = cls._template_names
        return [name for name in super().__dir__() if name not in hidden or _is_new(cls, name)]

    def adopt(cls, template: type, names: Collection[str], variants: Iterable[Variant]) -> None:
        """Stand for ``template``, whose tests ``names`` are replaced by ``variants``."""
        cls.template_name, cls._template_names = template.__name__, frozenset(names)
        install(cls, variants)


def install(cls: type, variants: Iterable[Variant]) -> None:
    """Set each variant on ``cls``. A name that is already another test's is an error."""
    taken = set(vars(cls)).union(dir(cls) if isinstance(cls, GeneratedClass) else ())
    for variant in variants:
        name = variant.name
        if name in taken:
            raise UsageError(
                f"{variant.site.class_name}.{variant.site.test_name} generates {name}, which is "
                "already the name of another test.\nRename one of the two."
            )
        taken.add(name)
        variant.owner = cls
        setattr(cls, name, variant)


@functools.cache
def metaclass_for(own: type) -> type[GeneratedClass]:
    """Return a metaclass that is both ours and ``own``, the metaclass of a template."""
    if issubclass(own, GeneratedClass):
        return own
    if issubclass(GeneratedClass, own):
        return GeneratedClass
    return type(f"Generated{own.__name__}", (GeneratedClass, own), {})


def _is_new(cls: type, name: str) -> bool:
    """Say whether a generated class, or a subclass of one, has its own test by this name."""
    return any(isinstance(base, GeneratedClass) and name in vars(base) for base in cls.__mro__)
