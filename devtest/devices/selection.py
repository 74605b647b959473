"""Which device types a template is instantiated for."""

import contextlib
from collections.abc import Collection, Iterable

from devtest._base import settings
from devtest.devices import registry
from devtest.devices.device_type import DeviceType
from devtest.devices.registry import (
    PRIVATEUSE1,
    SIM,
    active_types,
    canonical_name,
    device_types,
    environment_names_sim,
    load_plugin,
    privateuse1_name,
    start_sim,
)
from devtest.errors import UsageError

Names = str | Iterable[str] | None

# Few suites pass on these, so a template has to opt in.
OPT_IN = frozenset({"mps", "xpu", "mtia", "lazy", SIM})
# These have no keyword such as allow_mps.
_OPT_IN_BY_NAME = frozenset({"mtia", SIM})

used_by_ranks: set[str] = set()


def parse_names(names: Names, source: str) -> set[str]:
    """Return canonical names from a comma-separated string or an iterable."""
    listed = settings.split_names(names) if isinstance(names, str) else names or ()
    return {canonical_name(name, source) for name in listed}


def parse_required(names: Names, source: str) -> set[str]:
    """Like ``parse_names``, for types that the user asked for: an absent one is an error."""
    required = parse_names(names, source)
    if SIM in required:
        start_sim()
    for name in sorted(required):
        load_plugin(name)
    present = [name for name, device_type in device_types().items() if device_type.is_available()]
    if absent := sorted(required.difference(present)):
        raise UsageError(
            f"{source} asks for {', '.join(absent)}, which this machine does not have. "
            f"Choose from {', '.join(dict.fromkeys([*present, SIM]))}."
        )
    return required


def switch_on(names: Iterable[str]) -> None:
    """Start sim and load the plug-ins among ``names``, before any of the user's code is imported.

    A name may be that of a back end which that code will register. So nothing is refused here:
    ``parse_required`` tries again after the import, and explains a failure.
    """
    for name in dict.fromkeys(name.casefold() for name in names):
        with contextlib.suppress(UsageError):
            if name == SIM:
                start_sim()
            else:
                load_plugin(name)


def started_late(flagged: Iterable[str]) -> list[str]:
    """Return the types that were asked for, and that the user's code has been imported without."""
    asked = [*(name.casefold() for name in flagged), *settings.devices_in_environment()]
    return [
        name
        for name in dict.fromkeys(asked)
        if name == SIM
        or (name in registry.installed_plugins() and not registry.was_imported_by_others(name))
    ]


def used_types() -> set[str]:
    """Return the types that this process, or a rank that it started, has put a tensor on."""
    return used_by_ranks | {each.name for each in active_types() if each.was_used()}


def unused(flagged: Iterable[str], with_tests: Collection[str | None]) -> list[str]:
    """Return the names in ``--device``, other than the CPU, that have no test and were not used."""
    names = sorted({name.casefold() for name in flagged} - {"cpu"})
    served = {*with_tests, *used_types()} if names else set()
    if privateuse1_name() in served:
        served.update((PRIVATEUSE1, "privateuseone"))
    return [name for name in names if name not in served]


def requested_by_environment() -> tuple[set[str], set[str]]:
    """Return the names in the ONLY_FOR and EXCEPT_FOR variables."""
    only_key = settings.PYTORCH_TESTING_DEVICE_ONLY_FOR_KEY
    except_key = settings.PYTORCH_TESTING_DEVICE_EXCEPT_FOR_KEY
    only = parse_required(settings.text(only_key), only_key)
    excepted = parse_names(settings.text(except_key), except_key)
    _refuse_overlap(only, excepted, f"{only_key} and {except_key}")
    return only, excepted


def select(
    only_for: Names = None, except_for: Names = None, opted_in: Collection[str] = ()
) -> list[DeviceType]:
    """Return the available types that both the arguments and the environment allow."""
    only, excepted = parse_names(only_for, "only_for"), parse_names(except_for, "except_for")
    _refuse_overlap(only, excepted, "only_for and except_for")
    custom = settings.CUSTOM_DEVICES_KEY
    opted_in = {*opted_in, *parse_names(settings.text(custom), custom)}
    if only:
        only |= parse_required(settings.text(custom), custom)
        only |= {"lazy"}.intersection(opted_in)  # include_lazy adds to only_for, as in torch.
    wanted, unwanted = requested_by_environment()
    return [
        device_type
        for device_type in defaults({*opted_in, *(only | wanted) & _OPT_IN_BY_NAME})
        if (not only or device_type.name in only)
        and (not wanted or device_type.name in wanted)
        and device_type.name not in excepted | unwanted
    ]


def defaults(opted_in: Collection[str] = ()) -> list[DeviceType]:
    """Return the available types, before any filter. sim is one only if it was asked for."""
    if environment_names_sim():
        start_sim()
        opted_in = {*opted_in, SIM}
    return [
        device_type
        for name, device_type in device_types().items()
        if (name not in OPT_IN or name in opted_in) and device_type.is_available()
    ]


def get_all_device_types() -> list[str]:
    """Return ``["cpu"]``, and ``"cuda"`` too where it is available."""
    return [name for name in ("cpu", "cuda") if device_types()[name].is_available()]


def _refuse_overlap(only: set[str], excepted: set[str], sources: str) -> None:
    if both := sorted(only & excepted):
        raise UsageError(f"{sources} both name {', '.join(both)}. Remove it from one of them.")
