"""This machine's part of a run: ``--suite`` and ``--shard``."""

import argparse
import hashlib
import os.path
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from devtest._base import settings
from devtest._base.events import TestsCollected
from devtest.errors import UsageError, suggestion
from devtest.report.timings import read_timings
from devtest.runner import shards, suites
from devtest.runner.protocol import Request, TestFile


class RunPlan:
    def __init__(
        self, sources: Sequence[TestFile], arguments: argparse.Namespace, request: Request
    ) -> None:
        part: tuple[int, int] = arguments.shard or (0, 0)
        self.shard, self.count = part
        if self.count and getattr(arguments, "last_failed", False):
            raise UsageError("--last-failed differs between machines. Use it without --shard.")
        self.timings, remarks = _timings(arguments.timings)
        self.disabled: dict[str, str] = {}
        """The reason for each file that is to be a skip, without being imported."""
        files = [source.file for source in sources]
        self.estimates = estimates = self._estimates(files, arguments, request)
        self._divisions = shards.divide(estimates, self.timings, self.count) if self.count else {}
        names = sorted((source.file, source.names) for source in sources if source.names)
        choice = request.selection, request.options.sample, request.options.seed, names
        plan = shards.fingerprint(self._divisions, *choice) if self.count else ""
        self.facts: dict[str, Any] = {
            "shard": self.shard,
            "shards": self.count,
            "plan": plan,
            "remarks": remarks,
        }
        """Keywords for ``Reports``."""
        self.sources = [
            source
            for source in sources
            if source.file in estimates
            and (not self.count or self._divisions[source.file].has_tests_for(self.shard))
        ]

    def share(
        self, file: str, module: str, names: list[str], numbering: dict[str, str]
    ) -> TestsCollected:
        """Return the event for those of a file's tests that are to run here."""
        if not self.count:
            return TestsCollected(file, module, names)
        ours = self._divisions[file].tests_of(names, self.shard)
        digest = hashlib.sha256(ascii(sorted(names)).encode()).hexdigest()[:12]
        return TestsCollected(
            file, module, [name for name in names if name in ours], len(names), digest, numbering
        )

    def _estimates(
        self, files: list[str], arguments: argparse.Namespace, request: Request
    ) -> dict[str, float | None]:
        """Return the files of the whole run, with their seconds where that matters."""
        if arguments.suite is None:
            if arguments.nightly:
                raise UsageError("--nightly adds to a suite. Name one with --suite.")
            return {file: suites.estimate_of(file) if self.count else None for file in files}
        only_for = settings.split_names(settings.text(settings.PYTORCH_TESTING_DEVICE_ONLY_FOR_KEY))
        devices = [name.casefold() for name in request.selection.devices or only_for]
        members = suites.members(files, arguments.suite, nightly=arguments.nightly, devices=devices)
        self.disabled = {file: each.disabled for file, each in members.items() if each.disabled}
        return {file: 1e-5 if each.disabled else each.est_time for file, each in members.items()}


def _timings(path: Path | None) -> tuple[dict[str, dict[str, float]], list[str]]:
    """Return the timings, and any remark on them.

    A project has no file before its first run. If only some shards lack it, their plans differ,
    and ``devtest report`` fails.
    """
    if path is None:
        return {}, []
    if os.path.exists(path):
        return read_timings(path), []
    neighbours = (other.name for other in path.parent.glob("*.json*"))
    return {}, [
        f"--timings: {path} does not exist, so tests are divided without timings. "
        f"`devtest report --timings {path}` writes it.{suggestion(path.name, neighbours)}"
    ]
