"""The device types that this process knows, and which of them a template or a run uses.

The known types are torch's, registered ones, and those of plug-ins. An installed package offers a
plug-in through an entry point in the group ``devtest.devices``.
"""

import contextlib
import functools
import os
import pkgutil
import sys
import warnings
from collections.abc import Collection, Iterable
from importlib import metadata

import torch

from devtest._base import settings, simulation_state
from devtest._base.simulation import Simulation
from devtest._compat.cpython import is_being_imported
from devtest._compat.torch_state import privateuse1_name
from devtest.devices.device_type import Accelerator, Cpu, DeviceType, Lazy
from devtest.errors import UsageError, suggestion
from devtest.expectations.table import ExpectationTable, load_table

Names = str | Iterable[str] | None

PRIVATEUSE1 = "privateuse1"
_ONLY_KEY = settings.PYTORCH_TESTING_DEVICE_ONLY_FOR_KEY
_EXCEPT_KEY = settings.PYTORCH_TESTING_DEVICE_EXCEPT_FOR_KEY

BUILTIN_PLUGINS = {settings.SIM: "devtest.sim.activation:enable_sim"}
"""For each type that ships with devtest and loads on request, the function that registers it."""

# A suite may name these on a machine that lacks them: torch's own, then some vendors' back ends.
_OTHER_NAMES = ("meta", "xla", "ipu", "maia", "vulkan", "gcu", "mlu", "musa", "npu", "openreg")

# As in torch, a template opts in to these with a keyword such as allow_mps, and not by naming them.
_OPT_IN_BY_KEYWORD = frozenset({"mps", "xpu", "lazy"})

used_by_ranks: set[str] = set()
"""The types that the child processes of distributed tests report having used."""

_types: dict[str, DeviceType] = {
    device_type.name: device_type
    for device_type in (Cpu(), *map(Accelerator, ("cuda", "mps", "xpu", "hpu", "mtia")), Lazy())
}
_registered: set[str] = set()
_imported_by_devtest: set[str] = set()
_preferred: int | None = None
"""The number that this worker gave to ``prefer_device``."""


def register_device_type(device_type: DeviceType) -> None:
    """Generate tests for a device type in every class that is instantiated after this call.

    Args:
        device_type: An instance of a ``DeviceType`` subclass. It replaces a type of the same name.

    Raises:
        UsageError: If it is not a ``DeviceType``, or its ``name`` is missing or not in lower case.
    """
    name = getattr(device_type, "name", None)
    if not (isinstance(device_type, DeviceType) and name and name == name.strip().casefold()):
        raise UsageError(
            f"register_device_type was given {device_type!r}. "
            "Pass an instance of a DeviceType subclass that sets `name`, in lower case."
        )
    _types[name] = device_type
    _registered.add(name)
    _active_types.cache_clear()
    if isinstance(hardware := getattr(device_type, "hardware", None), Simulation):
        simulation_state.record_enabled(hardware)


def device_types() -> dict[str, DeviceType]:
    """Return every type that has an implementation, available or not."""
    for name in installed_plugins():
        if name not in _registered and _is_allowed(name):
            _register_installed(name)
    vendor = privateuse1_name()
    if vendor not in _types and vendor in vars(torch):  # hasattr is slow when it fails.
        register_device_type(Accelerator(vendor))
    return _types


def type_named(name: str) -> DeviceType | None:
    """Return the type of this name, or None. Unlike ``device_types``, this suits a hot path."""
    return _types.get(name) or device_types().get(name)


def active_types() -> tuple[DeviceType, ...]:
    """Return the types, other than the CPU, that each test must seed and check for faults."""
    return _active_types(privateuse1_name())


@functools.cache
def _active_types(vendor: str) -> tuple[DeviceType, ...]:
    """Cache the types by the name of the PrivateUse1 back end, which any import may change."""
    load_requested_builtins()  # In a run of plain TestCases, nothing else has loaded them.
    return tuple(
        device_type
        for device_type in device_types().values()
        if device_type.name not in ("cpu", "lazy")
        and (device_type.is_available() or device_type.is_initialized())
    )


def canonical_name(name: str, source: str) -> str:
    """Trim and case-fold a device type's name, or raise. ``source`` says where it came from."""
    folded = str(name).strip().casefold()
    known = [*device_types(), *installed_plugins(), *BUILTIN_PLUGINS]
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


# Choosing types, from the arguments of a template, --device and the environment


def parse_names(names: Names, source: str) -> set[str]:
    """Return canonical names from a comma-separated string or an iterable."""
    listed = settings.split_names(names) if isinstance(names, str) else names or ()
    return {canonical_name(name, source) for name in listed}


def parse_required(names: Names, source: str) -> set[str]:
    """Like ``parse_names``, for types that the user asked for: an absent one is an error."""
    required = parse_names(names, source)
    for name in sorted(required):
        load_plugin(name)
    present = [name for name, device_type in device_types().items() if device_type.is_available()]
    if absent := sorted(required.difference(present)):
        raise UsageError(
            f"{source} asks for {', '.join(absent)}, which this machine does not have. "
            f"Choose from {', '.join(dict.fromkeys([*present, *BUILTIN_PLUGINS]))}."
        )
    return required


def try_load_plugins(names: Iterable[str]) -> None:
    """Load the plug-ins among ``names``, before any of the user's code is imported.

    Errors are ignored here, because a name may be that of a back end which that code will register.
    ``parse_required`` tries again after the import, and reports a failure.
    """
    for name in dict.fromkeys(name.casefold() for name in names):
        with contextlib.suppress(UsageError):
            load_plugin(name)


def early_plugins(device_option: Iterable[str]) -> list[str]:
    """Return the requested plug-ins that devtest must load before it imports the user's code.

    These are all the built-in ones, and the installed ones that no other code has imported.
    """
    requested = [*map(str.casefold, device_option), *settings.devices_in_environment()]
    return [
        name
        for name in dict.fromkeys(requested)
        if name in BUILTIN_PLUGINS
        or (name in installed_plugins() and not _was_imported_by_others(name))
    ]


def used_types() -> set[str]:
    """Return the types for which ``was_used`` is true in this process, or in one of its ranks."""
    return used_by_ranks | {each.name for each in active_types() if each.was_used()}


def unused_types(device_option: Iterable[str], with_tests: Collection[str | None]) -> list[str]:
    """Return the names in ``--device``, other than the CPU, that have no test and were not used."""
    names = sorted({name.casefold() for name in device_option} - {"cpu"})
    covered = {*with_tests, *used_types()} if names else set()
    if privateuse1_name() in covered:
        covered.update((PRIVATEUSE1, "privateuseone"))
    return [name for name in names if name not in covered]


def requested_by_environment() -> tuple[set[str], set[str]]:
    """Return the names in the ONLY_FOR and EXCEPT_FOR variables."""
    only = parse_required(settings.env_text(_ONLY_KEY), _ONLY_KEY)
    excepted = parse_names(settings.env_text(_EXCEPT_KEY), _EXCEPT_KEY)
    _check_disjoint(only, excepted, f"{_ONLY_KEY} and {_EXCEPT_KEY}")
    return only, excepted


def select(
    only_for: Names = None, except_for: Names = None, opted_in: Collection[str] = ()
) -> list[DeviceType]:
    """Return the available types that both the arguments and the environment allow."""
    only, excepted = parse_names(only_for, "only_for"), parse_names(except_for, "except_for")
    _check_disjoint(only, excepted, "only_for and except_for")
    custom = settings.CUSTOM_DEVICES_KEY
    opted_in = {*opted_in, *parse_names(settings.env_text(custom), custom)}
    if only:
        only |= parse_required(settings.env_text(custom), custom)
        only |= {"lazy"}.intersection(opted_in)  # include_lazy adds to only_for, as in torch.
    env_only, env_excepted = requested_by_environment()
    opted_in |= (only | env_only) - _OPT_IN_BY_KEYWORD
    if added := _also_running(only, excepted):
        only, opted_in = only and only | added, opted_in | added
    return [
        device_type
        for device_type in available_types(opted_in)
        if (not only or device_type.name in only)
        and (not env_only or device_type.name in env_only)
        and device_type.name not in excepted | env_excepted
    ]


def _also_running(only: set[str], excepted: set[str]) -> set[str]:
    """Return the types that have opted in to the tests of some type that a template is for."""
    return {
        name
        for name in list(device_types())
        for other in also_runs(name)
        if (not only or other in only) and other not in excepted
    }


def available_types(opted_in: Collection[str] = ()) -> list[DeviceType]:
    """Return the available types, except the ``opt_in`` ones that were not asked for."""
    opted_in = {*opted_in, *load_requested_builtins()}
    return [
        device_type
        for name, device_type in device_types().items()
        if (not device_type.opt_in or name in opted_in) and device_type.is_available()
    ]


def get_all_device_types() -> list[str]:
    """Return ``["cpu"]``, and ``"cuda"`` too where it is available."""
    return [name for name in ("cpu", "cuda") if device_types()[name].is_available()]


def _check_disjoint(only: set[str], excepted: set[str], sources: str) -> None:
    if both := sorted(only & excepted):
        raise UsageError(f"{sources} both name {', '.join(both)}. Remove it from one of them.")


# Spreading parallel workers over the devices of a type


def prefer_device(number: int) -> None:
    """Make device ``number % count`` the primary one of each type that is not ``exclusive``.

    A GPU becomes ``cuda:0``, so that it also gets the tensors that a file makes on import. Other
    types have no such setting, and ``prepare`` makes the device current. This initializes no
    device. A worker calls it before it imports any test.
    """
    global _preferred
    _preferred = number
    if number:
        _rotate_visible_gpus(number)


def _rotate_visible_gpus(steps: int) -> None:
    """Reorder the list of visible GPUs, which CUDA reads when it is initialized."""
    # torch asks the driver's management library, which creates no context, and warns without it.
    with warnings.catch_warnings(action="ignore"):
        count = torch.cuda.device_count()
    if count < 2:
        return
    key = settings.CUDA_VISIBLE_KEY
    # ROCm reads CUDA's variable only if its own is unset.
    if torch.version.hip and (
        settings.env_text(settings.HIP_VISIBLE_KEY) or not settings.env_text(key)
    ):
        key = settings.HIP_VISIBLE_KEY
    listed = settings.split_names(settings.env_text(key)) or list(map(str, range(count)))
    # Entries beyond the count are invalid, and would hide all that follow them. The list is too
    # short if it is -1, which hides only the real GPUs from the simulator.
    if len(listed) >= count:
        first = steps % count
        os.environ[key] = ",".join([*listed[first:count], *listed[:first]])


def _preferred_number(device_type: DeviceType) -> int | None:
    return None if device_type.exclusive or device_type.name == "cuda" else _preferred


def devices_of(device_type: DeviceType) -> list[str]:
    """Return the devices of a type in the order in which tests get them, the primary one first."""
    devices = device_type.devices()
    if (number := _preferred_number(device_type)) is None:
        return devices
    by_index = sorted(devices, key=lambda device: (len(device), device))
    return [by_index.pop(number % len(by_index)), *by_index]


def prepare(device_type: DeviceType) -> None:
    """Set a type up for a class of tests, with its primary device as the current one."""
    device_type.set_up()
    if _preferred_number(device_type) is not None:
        device_type.make_current(devices_of(device_type)[0])


def is_shared(name: str | None) -> bool:
    """Return whether other workers use the same real accelerators as a test for this type.

    None stands for any type that a test may find for itself.
    """
    return any(
        not each.exclusive and (each.name == name if name else not each.opt_in)
        for each in active_types()
    )


# Expectations files


def expectation_tables(device: str) -> tuple[ExpectationTable, ...]:
    """Return the expectations that apply to a device type: the run's, and its plug-in's."""
    own = getattr(type_named(device), "expectations", None)
    named = settings.run_config().expectations
    return _load_tables(device, own and os.fspath(own), named) if own or named else ()


@functools.cache
def _load_tables(device: str, own: str | None, named: str | None) -> tuple[ExpectationTable, ...]:
    if own and named and os.path.realpath(own) == os.path.realpath(named):
        return (load_table(named, device),)
    return tuple(load_table(path, owner) for path, owner in ((named, ""), (own, device)) if path)


def also_runs(device: str) -> list[str]:
    """Return the device types whose tests and dtypes ``device`` has opted in to."""
    return [name for table in expectation_tables(device) for name in table.also_runs(device)]


# Plug-ins


@functools.cache
def installed_plugins() -> dict[str, list[metadata.EntryPoint]]:
    """Return the entry points by name, without loading them, sorted so that processes agree."""
    found: dict[str, list[metadata.EntryPoint]] = {}
    for entry in metadata.entry_points(group="devtest.devices"):
        found.setdefault(entry.name.casefold(), []).append(entry)
    return dict(sorted(found.items()))


def load_plugin(name: str) -> None:
    """Register the built-in or installed plug-in of this name, if there is one, or raise."""
    if name in BUILTIN_PLUGINS:
        pkgutil.resolve_name(BUILTIN_PLUGINS[name])()
    elif name in installed_plugins() and name not in _registered:
        _register_installed(name)


def load_requested_builtins() -> set[str]:
    """Load the built-in plug-ins that an environment variable names, and return their names.

    The variables are read on each call, since a flag may set one after the tests are imported.
    """
    requested = BUILTIN_PLUGINS.keys() & settings.devices_in_environment()
    for name in requested:
        load_plugin(name)
    return requested


def _was_imported_by_others(name: str) -> bool:
    """Return whether torch or the user's code imported a plug-in before devtest needed it."""
    return _module_name(name) in sys.modules and name not in _imported_by_devtest


def _is_allowed(name: str) -> bool:
    """Return whether the environment allows a type. If it does not, its package is not imported."""
    only = settings.names_in(_ONLY_KEY)
    # Only loading a plug-in tells whether it is the PrivateUse1 back end.
    allowed = not only or any(each == name or each.startswith("privateuse") for each in only)
    return allowed and name not in settings.names_in(_EXCEPT_KEY)


def _register_installed(name: str) -> None:
    """Import a plug-in and register its type, or raise a ``UsageError`` that names its package."""
    if is_being_imported(_module_name(name)):  # Its module called devtest, and is not complete yet.
        return
    entry, *duplicates = installed_plugins()[name]
    if duplicates:
        raise _plugin_error(entry, f"has the same name as one of {_package(duplicates[0])}")
    if _module_name(name) not in sys.modules:
        _imported_by_devtest.add(name)
    try:
        offered = entry.load()
        device_type = offered() if callable(offered) else offered
        if isinstance(device_type, DeviceType):
            device_type.is_available()
    except Exception as error:
        raise _plugin_error(entry, f"cannot be loaded: {type(error).__name__}: {error}") from error
    if not isinstance(device_type, DeviceType):
        raise _plugin_error(entry, f"gives {device_type!r}, which is not a DeviceType")
    if (own_name := getattr(device_type, "name", None)) != name:
        problem = f"gives a DeviceType whose name is {own_name!r}, and not {name!r}"
        raise _plugin_error(entry, problem)
    if name not in _registered:  # Its module may have registered the type itself.
        register_device_type(device_type)


def _module_name(name: str) -> str:
    return installed_plugins()[name][0].value.partition(":")[0].strip()


def _package(entry: metadata.EntryPoint) -> str:
    return entry.dist.name if entry.dist else "an unknown package"


def _plugin_error(entry: metadata.EntryPoint, problem: str) -> UsageError:
    return UsageError(
        f"The device plug-in `{entry.name} = {entry.value}` of {_package(entry)} {problem}.\n"
        f"Repair or uninstall that package, or leave it out with {_EXCEPT_KEY}={entry.name}."
    )
