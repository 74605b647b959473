"""What ``migrate --check`` asks of the fork that collects a file, and what the fork answers."""

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from devtest._base.settings import RunConfig
from devtest.runner.supervisor.discovery import discover

RUNS = "runs"
"""The state of a test that nothing is known to keep from running."""


class CollectionRequest(NamedTuple):
    """A file to collect, and how."""

    path: Path
    uses_pytest: bool
    sources: Mapping[Path, bytes]
    """What to import in place of the files on disk."""

    @classmethod
    def for_file(cls, path: Path) -> "CollectionRequest":
        return cls(path, discover([str(path)], RunConfig()).uses_pytest, {})


class Inventory(NamedTuple):
    """The tests of one file."""

    states: Mapping[str, str]
    """For each name, ``RUNS``, or else ``"skipped: REASON"`` or ``"an error: REASON"``."""
    error: str = ""
    """Why the file could not be collected."""
    skip: str = ""
    """Why the whole file is skipped."""
