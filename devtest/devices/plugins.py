"""Device types that installed packages offer, through the entry points of ``devtest.devices``."""

import functools
import sys
from importlib import metadata

from devtest._base import settings
from devtest.devices.device_type import DeviceType
from devtest.errors import UsageError

GROUP = "devtest.devices"

_imported_here: set[str] = set()


@functools.cache
def installed() -> dict[str, list[metadata.EntryPoint]]:
    """Return the entry points by name, in an order that every process agrees on. None is loaded."""
    found: dict[str, list[metadata.EntryPoint]] = {}
    for entry in metadata.entry_points(group=GROUP):
        found.setdefault(entry.name.casefold(), []).append(entry)
    return dict(sorted(found.items()))


def is_wanted(name: str) -> bool:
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


def is_being_imported(name: str) -> bool:
    """Say whether we were called from the plug-in's own module, which is not complete yet."""
    module = sys.modules.get(_module_name(name))
    return getattr(getattr(module, "__spec__", None), "_initializing", False)


def load(name: str) -> DeviceType:
    """Import a plug-in and return its type, or raise a ``UsageError`` that names its package."""
    entry, *rivals = installed()[name]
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
    return installed()[name][0].value.partition(":")[0].strip()


def _package(entry: metadata.EntryPoint) -> str:
    return entry.dist.name if entry.dist else "an unknown package"


def _broken(entry: metadata.EntryPoint, complaint: str) -> UsageError:
    return UsageError(
        f"The device plug-in `{entry.name} = {entry.value}` of {_package(entry)} {complaint}.\n"
        "Repair or uninstall that package, or leave it out with "
        f"{settings.PYTORCH_TESTING_DEVICE_EXCEPT_FOR_KEY}={entry.name}."
    )
