"""The device types that this process knows, by name."""

import functools

import torch

from devtest._base import settings
from devtest.devices import plugins
from devtest.devices.device_type import Accelerator, Cpu, DeviceType, Lazy
from devtest.errors import UsageError, suggestion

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
    for name in plugins.installed():
        if name not in _registered and plugins.is_wanted(name):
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
    if name in plugins.installed() and name not in _registered:
        if plugins.is_being_imported(name):
            return
        device_type = plugins.load(name)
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
    known = [*device_types(), *plugins.installed(), SIM]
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
