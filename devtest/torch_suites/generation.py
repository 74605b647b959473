"""Making torch's generator produce the classes of the requested devices, and labelling their tests.

torch still generates every test, so names, decorators and vendors' patches work as they do there.
"""

import re
from collections.abc import Callable, Iterable, MutableMapping
from typing import Any

from devtest._base import settings
from devtest._compat import torch_framework
from devtest._compat.torch_state import privateuse1_name
from devtest.core.generation import ParamSet, Template
from devtest.core.generation.variants import Variant
from devtest.core.marks import VARIANT
from devtest.devices import registry
from devtest.devices.device_type import DeviceType
from devtest.torch_suites import Adaptation
from devtest.torch_suites.also_runs import resolved

_ADDED_BY_KEYWORD = ("mps", "xpu", "hpu", "lazy")
"""The types for which torch has a base class that is not in its default list."""
_DEVICE_ARGUMENTS = ("device", "devices")


def adapt_generator(module: Any, adaptation: Adaptation) -> None:
    """Adapt ``instantiate_device_type_tests``, which is in ``module``."""
    generator = DeviceClassGenerator(module, adaptation)
    adaptation.wrap(module, "instantiate_device_type_tests", generator.instantiate)
    adaptation.wrap(module, "get_desired_device_type_test_bases", generator.select_bases)


def adapt_parametrization(module: Any, adaptation: Adaptation) -> None:
    """Adapt ``instantiate_parametrized_tests``, which is in ``module``."""

    def instantiate(original: Callable[..., Any], generic_cls: type) -> Any:
        result = original(generic_cls)
        _label_tests(generic_cls, generic_cls.__name__, None)
        return result

    adaptation.wrap(module, "instantiate_parametrized_tests", instantiate)


class DeviceClassGenerator:
    """Wraps the functions of torch's module ``common_device_type`` that generate device classes."""

    def __init__(self, module: Any, adaptation: Adaptation) -> None:
        self._module, self._adaptation = module, adaptation
        self._modules_seen: set[str | None] = set()

    def instantiate(
        self,
        original: Callable[..., Any],
        generic_test_class: type,
        scope: MutableMapping[str, Any],
        *args: Any,
        **kwargs: Any,
    ) -> None:
        """Call torch's ``instantiate_device_type_tests``, and label what it adds to ``scope``."""
        self._add_bases()
        self._name_privateuse1(scope.get("__name__"))
        before = dict(scope)
        original(generic_test_class, scope, *args, **kwargs)
        for name, value in scope.items():
            is_new = value is not before.get(name) and isinstance(value, type)
            if is_new and issubclass(value, self._module.DeviceTypeTestBase):
                _finish_class(value, generic_test_class.__name__)

    def select_bases(
        self,
        original: Callable[..., list[Any]],
        except_for: registry.Names = None,
        only_for: registry.Names = None,
        *args: Any,
        **kwargs: Any,
    ) -> list[Any]:
        """Return torch's bases and those that ``also_runs`` adds, for the requested types only."""
        self._add_bases()
        bases = original(except_for, only_for, *args, **kwargs)
        only, excepted = _names_in(only_for), _names_in(except_for)
        requested = self._requested()
        for name in requested or list(registry.device_types()):
            others = set(registry.also_runs(name)) - excepted
            if name not in excepted and (others & only if only else others):
                bases += original(None, [name], allow_mps=True, allow_xpu=True)
        bases = list(dict.fromkeys(bases))
        return [base for base in bases if not requested or resolved(base.device_type) in requested]

    def _requested(self) -> list[str]:
        """Return the requested types. Only now may the PrivateUse1 back end have been imported."""
        return list(map(resolved, self._adaptation.devices))

    def _add_bases(self) -> None:
        """Give torch a base class for each requested type that it has none for."""
        module, adaptation = self._module, self._adaptation
        for name in self._requested():
            bases, backend = module.device_type_test_bases, registry.type_named(name)
            has_base = name in (*_ADDED_BY_KEYWORD, *(resolved(b.device_type) for b in bases))
            if has_base or not (backend and backend.is_available()):
                continue
            if name == privateuse1_name():  # It was registered after torch's framework looked.
                base = module.PrivateUse1TestBase
                adaptation.set(module, "NATIVE_DEVICES", (*module.NATIVE_DEVICES, name))
            else:
                base = _base_for(backend, module.DeviceTypeTestBase)
            bases.append(base)
            adaptation.callback(bases.remove, base)

    def _name_privateuse1(self, module_name: str | None) -> None:
        """Keep the names of a file's classes from depending on the files that were loaded before.

        torch names the first class of a process ``TestFooPRIVATEUSE1``, and the later ones after
        the back end. Vendors' skip lists have those names, so each file starts afresh. No such list
        exists for sim, whose classes all end in ``SIM``, as they do after migration.
        """
        base = self._module.PrivateUse1TestBase
        if privateuse1_name() == settings.SIM:
            base.setUpClass()
        elif module_name not in self._modules_seen:
            torch_framework.unresolve_privateuse1(base)
        self._modules_seen.add(module_name)


def _names_in(names: registry.Names) -> set[str]:
    """Read ``only_for`` or ``except_for``. torch searches a string for each type's name."""
    listed: Iterable[str] = re.findall(r"\w+", names) if isinstance(names, str) else names or ()
    return set(map(resolved, listed))


def _base_for(backend: DeviceType, root: type) -> type:
    """Return a base class of torch's kind for a plug-in, such as ``ACMETestBase``."""
    members = {
        "device_type": backend.name,
        "primary_device": registry.devices_of(backend)[0],
        "get_primary_device": classmethod(lambda cls: cls.primary_device),
        "get_all_devices": classmethod(lambda cls: registry.devices_of(backend)),
    }
    return type(f"{backend.name.upper()}TestBase", (root,), members)


def _finish_class(cls: Any, template_name: str) -> None:
    """Give a class that torch has generated the attributes and the set-up of devtest's own."""
    base, set_up_class = cls.__bases__[0], cls.setUpClass.__func__
    cls.template_name, cls.device_type = template_name, resolved(cls.device_type)

    def setUpClass(owner: type) -> None:
        if backend := registry.type_named(cls.device_type):
            backend.set_up()
        base.setUpClass()  # torch's own method sets up the last base of its loop, and not this one.
        set_up_class(owner)

    cls.setUpClass = classmethod(setUpClass)
    _label_tests(cls, template_name, cls.device_type)


def _label_tests(cls: type, template_name: str, device_type: str | None) -> None:
    """Attach a ``Variant`` to each test that torch has generated on a class."""
    for name, member in vars(cls).items():
        if (arguments := torch_framework.generated_arguments(member)) is None:
            continue
        if device_type:
            arguments = {key: arguments[key] for key in arguments if key not in _DEVICE_ARGUMENTS}
        template = Template(template_name, member.__name__, device_type, member)
        variant = Variant(name, template, (ParamSet("", arguments),))
        variant.owner = object  # The marks on its class have not been applied to it.
        setattr(member, VARIANT, variant)
