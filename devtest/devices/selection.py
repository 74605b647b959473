"""Choosing device types, from the arguments of a template, ``--device`` and the environment."""

import contextlib
from collections.abc import Collection, Iterable

from devtest._base import settings
from devtest._compat.torch_state import privateuse1_name
from devtest.devices import registry
from devtest.devices.device_type import DeviceType
from devtest.devices.registry import (
    BUILTIN_PLUGINS,
    PRIVATEUSE1,
    active_types,
    canonical_name,
    device_types,
    load_plugin,
    start_requested_builtins,
)
from devtest.errors import UsageError

Names = str | Iterable[str] | None

# As in torch, a template opts in to these with a keyword such as allow_mps, and not by naming them.
_OPT_IN_BY_KEYWORD = frozenset({"mps", "xpu", "lazy"})

used_by_ranks: set[str] = set()
"""The types that the child processes of distributed tests report having used."""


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


def switch_on(names: Iterable[str]) -> None:
    """Load the plug-ins among ``names``, before any of the user's code is imported.

    Errors are ignored here, because a name may be that of a back end which that code will register.
    ``parse_required`` tries again after the import, and reports a failure.
    """
    for name in dict.fromkeys(name.casefold() for name in names):
        with contextlib.suppress(UsageError):
            load_plugin(name)


def started_late(flagged: Iterable[str]) -> list[str]:
    """Return the requested plug-ins that were not yet loaded when the user's code was imported."""
    asked = [*(name.casefold() for name in flagged), *settings.devices_in_environment()]
    return [
        name
        for name in dict.fromkeys(asked)
        if name in BUILTIN_PLUGINS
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
    _check_disjoint(only, excepted, f"{only_key} and {except_key}")
    return only, excepted


def select(
    only_for: Names = None, except_for: Names = None, opted_in: Collection[str] = ()
) -> list[DeviceType]:
    """Return the available types that both the arguments and the environment allow."""
    only, excepted = parse_names(only_for, "only_for"), parse_names(except_for, "except_for")
    _check_disjoint(only, excepted, "only_for and except_for")
    custom = settings.CUSTOM_DEVICES_KEY
    opted_in = {*opted_in, *parse_names(settings.text(custom), custom)}
    if only:
        only |= parse_required(settings.text(custom), custom)
        only |= {"lazy"}.intersection(opted_in)  # include_lazy adds to only_for, as in torch.
    wanted, unwanted = requested_by_environment()
    return [
        device_type
        for device_type in defaults({*opted_in, *(only | wanted) - _OPT_IN_BY_KEYWORD})
        if (not only or device_type.name in only)
        and (not wanted or device_type.name in wanted)
        and device_type.name not in excepted | unwanted
    ]


def defaults(opted_in: Collection[str] = ()) -> list[DeviceType]:
    """Return the available types, except the ``opt_in`` ones that were not asked for."""
    opted_in = {*opted_in, *start_requested_builtins()}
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
