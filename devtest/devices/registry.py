"""The device types that this process knows, by name."""

import functools
import os
import sys
from importlib import metadata

import torch

from devtest._base import settings
from devtest.devices.device_type import Accelerator, Cpu, DeviceType, Lazy
from devtest.errors import UsageError, suggestion
from devtest.expectations.table import ExpectationTable, load_table

PRIVATEUSE1 = "privateuse1"
SIM = settings.SIM

# A suite may name these on a machine that lacks them: torch's own, then some vendors' back ends.
_OTHER_NAMES = ("meta", "xla", "ipu", "maia", "vulkan", "gcu", "mlu", "musa", "npu", "openreg")

_types: dict[str, DeviceType] = {
    device_type.name: device_type
    for device_type in (Cpu(), *map(Accelerator, ("cuda", "mps", "xpu", "hpu", "mtia")), Lazy())
}
_registered: set[str] = set()
_preferred: int | None = None


def register_device_type(device_type: DeviceType) -> None:
    """Generate tests for ``device_type`` in every class that is instantiated from now on."""
    name = getattr(device_type, "name", None)
    if not (isinstance(device_type, DeviceType) and name and name == name.strip().casefold()):
        raise UsageError(
            f"register_device_type was given {device_type!r}. "
            "Pass an instance of a DeviceType subclass that sets `name`, in lower case."
        )
    _types[name] = device_type
    _registered.add(name)
    _active.cache_clear()


def privateuse1_name() -> str:
    """Return the name under which a vendor registered its back end, or torch's placeholder."""
    return str(torch._C._get_privateuse1_backend_name())


def device_types() -> dict[str, DeviceType]:
    """Return every type that has an implementation, available or not."""
    for name in installed_plugins():
        if name not in _registered and _is_wanted(name):
            load_plugin(name)
    vendor = privateuse1_name()
    if vendor not in _types and vendor in vars(torch):  # hasattr is slow when it fails.
        register_device_type(Accelerator(vendor))
    return _types


def type_named(name: str) -> DeviceType | None:
    """Look one type up. This is quick enough for every test to do."""
    return _types.get(name) or device_types().get(name)


def load_plugin(name: str) -> None:
    """Register the installed plug-in of this name, unless there is none or code has taken it."""
    if name in installed_plugins() and name not in _registered:
        if _is_being_imported(name):
            return
        device_type = _import_plugin(name)
        if name not in _registered:
            register_device_type(device_type)


def start_sim() -> None:
    """Bring up the simulated device, or raise. Nothing of it is imported before this."""
    from devtest.sim.activation import enable_sim

    enable_sim()


def environment_names_sim() -> bool:
    """Say whether a variable asks for sim now: a flag may set one after the tests are imported."""
    return SIM in settings.devices_in_environment()


def active_types() -> tuple[DeviceType, ...]:
    """Return the types, other than the CPU, that each test must seed and check for faults."""
    return _active(torch._C._get_privateuse1_backend_name())


@functools.cache
def _active(vendor: str) -> tuple[DeviceType, ...]:
    """The vendor's name is only a key: a back end may be imported at any time."""
    if environment_names_sim():  # A plain TestCase selects nothing.
        start_sim()
    return tuple(
        device_type
        for device_type in device_types().values()
        if device_type.name not in ("cpu", "lazy")
        and (device_type.is_available() or device_type.is_initialized())
    )


def prefer_device(number: int) -> None:
    """From now on, make device ``number % count`` the primary one of every type.

    This touches no device. A worker calls it before it imports any test.
    """
    global _preferred
    _preferred = number


def devices_of(device_type: DeviceType) -> list[str]:
    """Return the devices of a type as tests get them, the primary one first."""
    devices = device_type.devices()
    if _preferred is None:
        return devices
    by_index = sorted(devices, key=lambda device: (len(device), device))
    return [by_index.pop(_preferred % len(by_index)), *by_index]


def prepare(device_type: DeviceType) -> None:
    """Set a type up for a class of tests, with its primary device as the current one."""
    device_type.set_up()
    if _preferred is not None:
        device_type.make_current(devices_of(device_type)[0])


def canonical_name(name: str, source: str) -> str:
    """Trim and case-fold a device type's name, or raise. ``source`` says where it came from."""
    folded = str(name).strip().casefold()
    known = [*device_types(), *installed_plugins(), SIM]
    if folded in (PRIVATEUSE1, "privateuseone"):
        return privateuse1_name()
    if folded not in (*known, *_OTHER_NAMES, privateuse1_name()):
        raise UsageError(
            f"{source} names {name!r}, which is not a device type."
            f"{suggestion(folded, known)} "
            "If it is a vendor's back end, import its package first."
        )
    return folded


def type_of(device: str | torch.device) -> str:
    """Return ``"cuda"`` for ``"cuda:1"``, also for types that torch does not know."""
    return str(device).partition(":")[0]


ENTRY_POINT_GROUP = "devtest.devices"

_imported_here: set[str] = set()


@functools.cache
def installed_plugins() -> dict[str, list[metadata.EntryPoint]]:
    """Return the entry points by name, in an order that every process agrees on. None is loaded."""
    found: dict[str, list[metadata.EntryPoint]] = {}
    for entry in metadata.entry_points(group=ENTRY_POINT_GROUP):
        found.setdefault(entry.name.casefold(), []).append(entry)
    return dict(sorted(found.items()))


def _is_wanted(name: str) -> bool:
    """Say whether the environment lets a run use the type. If not, its package stays unloaded."""
    only, excepted = (
        settings.split_names(settings.text(key).casefold())
        for key in (
            settings.PYTORCH_TESTING_DEVICE_ONLY_FOR_KEY,
            settings.PYTORCH_TESTING_DEVICE_EXCEPT_FOR_KEY,
        )
    )
    # Only loading a plug-in tells whether it is the PrivateUse1 back end.
    named = not only or any(each == name or each.startswith("privateuse") for each in only)
    return named and name not in excepted


def was_imported_by_others(name: str) -> bool:
    """Say whether torch or the user's code imported a plug-in, so that devtest did not have to."""
    return _module_name(name) in sys.modules and name not in _imported_here


def _is_being_imported(name: str) -> bool:
    """Say whether we were called from the plug-in's own module, which is not complete yet."""
    module = sys.modules.get(_module_name(name))
    return getattr(getattr(module, "__spec__", None), "_initializing", False)


def _import_plugin(name: str) -> DeviceType:
    """Import a plug-in and return its type, or raise a ``UsageError`` that names its package."""
    entry, *rivals = installed_plugins()[name]
    if rivals:
        raise _broken(entry, f"has the same name as one of {_package(rivals[0])}")
    if _module_name(name) not in sys.modules:
        _imported_here.add(name)
    try:
        offered = entry.load()
        device_type = offered() if callable(offered) else offered
        if isinstance(device_type, DeviceType):
            device_type.is_available()
    except Exception as error:
        raise _broken(entry, f"cannot be loaded: {type(error).__name__}: {error}") from error
    if not isinstance(device_type, DeviceType):
        raise _broken(entry, f"gives {device_type!r}, which is not a DeviceType")
    if (own_name := getattr(device_type, "name", None)) != name:
        raise _broken(entry, f"gives a DeviceType whose name is {own_name!r}, and not {name!r}")
    return device_type


def _module_name(name: str) -> str:
    return installed_plugins()[name][0].value.partition(":")[0].strip()


def _package(entry: metadata.EntryPoint) -> str:
    return entry.dist.name if entry.dist else "an unknown package"


def _broken(entry: metadata.EntryPoint, complaint: str) -> UsageError:
    return UsageError(
        f"The device plug-in `{entry.name} = {entry.value}` of {_package(entry)} {complaint}.\n"
        "Repair or uninstall that package, or leave it out with "
        f"{settings.PYTORCH_TESTING_DEVICE_EXCEPT_FOR_KEY}={entry.name}."
    )


def expectation_tables(device: str) -> tuple[ExpectationTable, ...]:
    supplied = getattr(type_named(device), "expectations", None)
    named = settings.run_config().expectations
    return _tables(device, supplied and os.fspath(supplied), named) if supplied or named else ()


def also_runs(device: str) -> list[str]:
    """Return the device types whose ``@onlyX`` tests ``device`` has opted in to."""
    return [name for table in expectation_tables(device) for name in table.also_runs(device)]


@functools.cache
def _tables(device: str, supplied: str | None, named: str | None) -> tuple[ExpectationTable, ...]:
    if supplied and named and os.path.realpath(supplied) == os.path.realpath(named):
        return (load_table(named, device),)
    return tuple(
        load_table(path, owner) for path, owner in ((named, ""), (supplied, device)) if path
    )
