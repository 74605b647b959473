"""``instantiate_device_type_tests`` and ``instantiate_parametrized_tests``."""

import functools
import types
import weakref
from collections.abc import Collection, Iterable, Iterator, Mapping, MutableMapping, Sequence
from typing import Any, ClassVar, NamedTuple, TypeVar

import torch

from devtest._base.introspection import parameter_names
from devtest._compat.torch_generator import OpsHooks, torch_device_base
from devtest._compat.torch_state import privateuse1_name
from devtest._compat.unittest_api import SKIP_ATTRIBUTES
from devtest.core import marks
from devtest.core.accounting import note_generated
from devtest.core.generation import Axis, DtypeAxis, Template
from devtest.core.generation.torch_decorators import all_marks
from devtest.core.generation.variants import GeneratedClass, claim_names, metaclass_for, variants_of
from devtest.core.global_state import set_rng_seed
from devtest.core.marks import Function, Mark, MarkContext
from devtest.core.skipping import OutcomeMark
from devtest.core.testcase import TestCase
from devtest.devices import registry
from devtest.devices.device_type import DeviceType
from devtest.devices.registry import devices_of, prepare
from devtest.errors import UsageError

_BACK_END_SETTINGS: dict[str, Any] = {
    "op_overrides": Mapping,
    "op_allowlist": Collection,
    "test_exclusions": Mapping,
    "bypass_device_restrictions": object,
}
"""The class attributes by which a back end adjusts its tests, and the type of each."""


class _PrimaryDevice:
    """An attribute that is computed when read, on a class or on a test."""

    def __get__(self, instance: object, owner: type["DeviceTypeTestBase"]) -> str:
        return devices_of(owner._backend)[0]


class DeviceTypeTestBase(TestCase, OpsHooks):
    """The base class of every class that ``instantiate_device_type_tests`` generates."""

    device_type: ClassVar[str]
    """The name of the class's device type, such as ``"cuda"``."""
    primary_device = _PrimaryDevice()
    """The device that tests get as ``device``, such as ``"cuda:0"``."""
    _backend: ClassVar[DeviceType]

    @classmethod
    def set_test_configs(
        cls,
        *,
        op_overrides: Mapping[str, Sequence[Any]] | None = None,
        op_allowlist: Collection[str] | None = None,
        test_exclusions: Mapping[str, Collection[str]] | None = None,
    ) -> None:
        """Replace the three class attributes that adjust the tests generated after this call.

        Args:
            op_overrides: More ``DecorateInfo`` rules for ``@ops`` tests, by operator's full name.
            op_allowlist: The full names of the only operators for which ``@ops`` generates tests.
            test_exclusions: For the name of a template class, the names of the templates to leave
                out, or ``"*"`` for the whole class.
        """
        given = {
            "op_overrides": op_overrides,
            "op_allowlist": op_allowlist,
            "test_exclusions": test_exclusions,
        }
        for name, value in given.items():
            if value is not None:
                setattr(cls, name, value)
            elif name in vars(cls):
                delattr(cls, name)

    @classmethod
    def get_primary_device(cls) -> str:
        """Return the device that tests get as ``device``, such as ``"cuda:0"``."""
        return cls.get_all_devices()[0]

    @classmethod
    def get_all_devices(cls) -> list[str]:
        """Return every device of this type, the primary one first."""
        return devices_of(cls._backend)

    def has_cudnn(self) -> bool:
        """Return whether the test runs on CUDA, with cuDNN available."""
        return self.device_type == "cuda" and bool(torch.backends.cudnn.is_available())

    @property
    def no_cudnn(self) -> bool:
        """Whether cuDNN is unavailable, for ``skipCUDAIf("no_cudnn", reason)``."""
        return not self.has_cudnn()

    @property
    def cudnn_version(self) -> int | None:
        """cuDNN's version, such as 90100, or None if it is unavailable."""
        return torch.backends.cudnn.version() if self.has_cudnn() else None

    @property
    def no_magma(self) -> bool:
        """Whether torch was built without MAGMA, for ``skipCUDAIf("no_magma", reason)``."""
        return not torch.cuda.has_magma

    @classmethod
    def distributed_backend(cls) -> str:
        """Return the usual ``torch.distributed`` back end of this device type."""
        return torch.distributed.get_default_backend_for_device(cls.device_type)


@functools.cache
def _base_class_for(device_type: DeviceType) -> type[DeviceTypeTestBase]:
    """Return the base class of one device type, such as ``CPUTestBase``."""
    members = {"device_type": device_type.name, "_backend": device_type, "__module__": __name__}
    return type(f"{device_type.name.upper()}TestBase", (DeviceTypeTestBase,), members)


C = TypeVar("C", bound=type)

_instantiated: weakref.WeakSet[type] = weakref.WeakSet()


def instantiate_device_type_tests(
    generic_test_class: type,
    scope: MutableMapping[str, Any],
    except_for: registry.Names = None,
    only_for: registry.Names = None,
    include_lazy: bool = False,
    allow_mps: bool = False,
    allow_xpu: bool = False,
) -> None:
    """Replace a template class in ``scope`` by one class for each selected device type.

    ``TestFoo.test_bar`` becomes ``TestFooCPU.test_bar_cpu``, ``TestFooCUDA.test_bar_cuda`` and so
    on, for each device type that is available. A test gets the primary device as ``device``, and
    all of them as ``devices``, if it has those parameters. Inherited templates are instantiated
    too. The template class itself is not changed.

    Args:
        generic_test_class: The template class.
        scope: The namespace in which to replace it, normally ``globals()``.
        except_for: A device type, or several, to leave out.
        only_for: The only device type, or types, to use. One that is absent gets no class.
        include_lazy: Whether to use the lazy device too.
        allow_mps: Whether to use MPS too.
        allow_xpu: Whether to use XPU too.

    Raises:
        UsageError: If a device type is unknown, or two tests would get the same name.

    Example:
        >>> import torch, devtest
        >>> class TestAbs(devtest.TestCase):
        ...     def test_negative(self, device):
        ...         self.assertEqual(torch.tensor(-2, device=device).abs(), 2)
        >>> devtest.instantiate_device_type_tests(TestAbs, globals(), only_for="cpu")
        >>> TestAbsCPU("test_negative_cpu").run().wasSuccessful()
        True
    """
    template = generic_test_class
    if not isinstance(template, type) or not isinstance(scope, MutableMapping):
        raise UsageError(
            f"instantiate_device_type_tests was given {template!r} and a {type(scope).__name__}.\n"
            "Write instantiate_device_type_tests(TheClass, globals())."
        )
    opt_ins = {"lazy": include_lazy, "mps": allow_mps, "xpu": allow_xpu}
    opted_in = [name for name in opt_ins if opt_ins[name]]
    selected = registry.select(only_for, except_for, opted_in)
    _instantiated.add(template)
    tests = tests_of(template)
    templates = {name: test for name, owner, test in tests if _is_template(test, owner, template)}
    for name, test in templates.items():
        for mark in marks.marks_of(test):
            if isinstance(mark, Axis):
                mark.warn_if_unused(template.__name__, name, templates, scope)
    if scope.get(template.__name__) is template:
        del scope[template.__name__]
    module = scope.get("__name__") or template.__module__
    made = (_generate_class(template, templates, each, module) for each in selected)
    classes = [generated for generated in made if generated is not None]
    note_generated(scope, template, classes)
    scope.update({generated.__name__: generated for generated in classes})


def note_instantiated(cls: type) -> None:
    """Record that a class generates its own variants, as ``OpTest`` does."""
    _instantiated.add(cls)


def instantiate_parametrized_tests(generic_cls: C) -> C:
    """Replace each ``@parametrize`` template of a class by its variants, in place.

    Args:
        generic_cls: The class.

    Returns:
        The same class, so that this function also works as a decorator.
    """
    if generic_cls in _instantiated:  # Its parameters have been expanded for each device.
        return generic_cls
    on_class = marks.class_marks(generic_cls)
    variants = []
    for name, owner, test in tests_of(generic_cls):
        # A test with only dtypes is left for a later call of instantiate_device_type_tests.
        if _has_axis(m for m in all_marks(test) + on_class if not isinstance(m, DtypeAxis)):
            template = Template(generic_cls.__name__, name, None, test, generic_cls)
            variants += variants_of(template, on_class)
            if owner is generic_cls:
                delattr(generic_cls, name)
            if hasattr(generic_cls, name):  # It is inherited. Runners do not collect a None.
                setattr(generic_cls, name, None)
    for variant in claim_names(generic_cls, variants, vars(generic_cls)):
        variant.install()
    return generic_cls


def get_device_type_test_bases() -> list[type[DeviceTypeTestBase]]:
    """Return a base class for each device type that is instantiated by default."""
    return [_base_class_for(device_type) for device_type in registry.available_types()]


def _has_axis(found: Iterable[Mark]) -> bool:
    return any(isinstance(mark, Axis) for mark in found)


def tests_of(cls: type) -> Iterator[tuple[str, type, Function]]:
    """Yield the name, the defining class and the function of each test that was not generated."""
    members = {k: (base, v) for base in reversed(cls.__mro__) for k, v in vars(base).items()}
    for name, (owner, value) in members.items():
        if name.startswith("test") and not hasattr(value, marks.VARIANT):
            test = getattr(cls, name)
            if callable(test) and not isinstance(test, type):
                # A copy, so that later changes to the template do not affect its variants.
                yield name, owner, marks.recover_marks(marks.copy_function(test), name, cls)


def _is_template(test: Function, owner: type, cls: type) -> bool:
    """Return whether to expand a test. As in torch, an inherited one without arguments is not."""
    return (
        owner in _instantiated
        or _has_axis(all_marks(test) + marks.class_marks(cls))
        or not {"device", "devices"}.isdisjoint(parameter_names(test))
    )


def _settings_for(template: type, device_type: DeviceType) -> dict[str, Any]:
    """Return a back end's settings: the template's, or else those of devtest's base or torch's."""
    torch_base = torch_device_base(device_type.name, device_type.name == privateuse1_name())
    found = {
        name: value
        for holder in (torch_base, _base_class_for(device_type), template)
        for name in _BACK_END_SETTINGS
        if (value := getattr(holder, name, None)) is not None and not callable(value)
    }
    for name, value in found.items():
        if isinstance(value, str) or not isinstance(value, _BACK_END_SETTINGS[name]):
            raise UsageError(
                f"`{name}` is {value!r} for {template.__name__} on {device_type.name}.\n"
                "Give op_allowlist a list of names, and op_overrides and test_exclusions a dict."
            )
    return found


def _generate_class(
    template: type, templates: dict[str, Function], device_type: DeviceType, module: str
) -> GeneratedClass | None:
    """Return the class for one device type, or None if its back end excludes the template."""
    settings = _settings_for(template, device_type)
    excluded = settings.pop("test_exclusions", {}).get(template.__name__, ())
    if "*" in excluded:
        return None
    name = template.__name__ + device_type.name.upper()

    def setUpClass(cls: Any) -> None:
        prepare(device_type)
        set_rng_seed()
        super(generated, cls).setUpClass()

    on_class = marks.class_marks(template)
    members: dict[str, Any] = {
        "__module__": module,
        "__doc__": template.__doc__,
        "device_type": device_type.name,
        "setUpClass": classmethod(setUpClass),
        **settings,  # Tests are built later, when the base class may have other settings.
    }
    # With unittest's own attributes, a class that is skipped does not run its setUpClass.
    if conditions := [mark for mark in on_class if isinstance(mark, OutcomeMark)]:
        context = MarkContext(template.__name__, "", device_type.name, {})
        members |= {key: _ClassSkip(key, template, conditions, context) for key in SKIP_ATTRIBUTES}
    bases = (template, _base_class_for(device_type))
    options = {"metaclass": metaclass_for(type(template))}
    generated: Any = types.new_class(name, bases, options, lambda body: body.update(members))
    variants = []
    for test_name, test in templates.items():
        source = Template(template.__name__, test_name, device_type.name, test, template, generated)
        if test_name not in excluded:
            variants += variants_of(source, on_class)
    generated.template_name = template.__name__
    generated.replace_tests(templates, variants)
    return generated  # type: ignore[no-any-return]


class _ClassSkip(NamedTuple):
    """A skip attribute that is computed when read, since ``--expectations`` may lift the skip."""

    name: str
    template: type
    conditions: list[OutcomeMark]
    context: MarkContext

    def __get__(self, instance: object, owner: type) -> Any:
        context = self.context._replace(test_class=owner)
        probe = marks.resolve(lambda: None, self.conditions, context)
        return getattr(probe, self.name, getattr(self.template, self.name, False))
