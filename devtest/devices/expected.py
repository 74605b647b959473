"""The expectations files that hold for a device type: its plug-in's, and the run's."""

import functools
import os

from devtest._base import settings
from devtest.devices.registry import type_named
from devtest.expectations.table import ExpectationTable, load_table


def tables_for(device: str) -> tuple[ExpectationTable, ...]:
    supplied = getattr(type_named(device), "expectations", None)
    named = settings.run_config().expectations
    return _tables(device, supplied and os.fspath(supplied), named) if supplied or named else ()


def also_runs(device: str) -> list[str]:
    """Return the device types whose ``@onlyX`` tests ``device`` has opted in to."""
    return [name for table in tables_for(device) for name in table.also_runs(device)]


@functools.cache
def _tables(device: str, supplied: str | None, named: str | None) -> tuple[ExpectationTable, ...]:
    if supplied and named and os.path.realpath(supplied) == os.path.realpath(named):
        return (load_table(named, device),)
    return tuple(
        load_table(path, owner) for path, owner in ((named, ""), (supplied, device)) if path
    )
