"""``migrate --check``: comparing the tests of each file before and after a planned migration.

Each file is collected twice, each time in a fork of one process that has imported torch. The
second fork reads the new sources from memory, so no file is changed.
"""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from devtest._base.fileio import TEST_FILE
from devtest.migrate.fork_pool import ForkPool
from devtest.migrate.inventory import RUNS, CollectionRequest, Inventory
from devtest.migrate.rewrite import MigrationPlan
from devtest.runner.protocol import LAZY_IMPORTS, WORKER_MODULE

COLLECTOR = "devtest.migrate.collector"
PRELOAD = (f"{WORKER_MODULE}:preload", *LAZY_IMPORTS, COLLECTOR, "pytest")


class FileVerdict(NamedTuple):
    """How the migration would change the tests of one file."""

    path: Path
    compared: int
    differences: Sequence[str]
    why_not_checked: str = ""


def affected_files(plan: MigrationPlan) -> list[Path]:
    """Return the files that change, and the test files that import one, directly or not."""
    changed = plan.rewritten
    importers = plan.graph.importers_of(changed)
    tests = {path for path in importers if TEST_FILE.fullmatch(path.name)}
    # These cannot be imported alone. The tests below them stand for them.
    return sorted(tests | {x for x in changed if x.name not in ("conftest.py", "__init__.py")})


def check_migration(plan: MigrationPlan, jobs: int, timeout: float | None) -> Iterator[FileVerdict]:
    """Yield a verdict for each affected file, in order, as soon as it is known."""
    paths, rewritten = affected_files(plan), plan.rewritten
    requests = []
    for before in map(CollectionRequest.for_file, paths):
        requests += [before, before._replace(sources=rewritten)]
    with contextlib.closing(ForkPool(PRELOAD, jobs, timeout)) as pool:
        inventories = collect_all(pool, requests)
        for path in paths:
            yield compare(path, next(inventories), next(inventories))


def collect_all(pool: ForkPool, requests: Iterable[CollectionRequest]) -> Iterator[Inventory]:
    for answer in pool.map(f"{COLLECTOR}:main", requests):
        yield Inventory({}, f"its process {answer}") if isinstance(answer, str) else answer


def compare(path: Path, before: Inventory, after: Inventory) -> FileVerdict:
    if before.error:
        return FileVerdict(path, 0, [], f"it cannot be collected as it is: {before.error}")
    if after.error:
        return FileVerdict(path, len(before.states), [f"it no longer loads: {after.error}"])
    if bool(before.skip) != bool(after.skip):
        change = f"now skipped: {after.skip}" if after.skip else f"no longer skipped: {before.skip}"
        return FileVerdict(path, len(before.states), [f"the whole file is {change}"])
    if before.skip:
        return FileVerdict(path, 0, [], f"the whole file is skipped: {before.skip}")
    names = sorted({*before.states, *after.states})
    if not names and TEST_FILE.fullmatch(path.name):
        return FileVerdict(path, 0, [], "it has no test on this machine")
    changes = ((name, _change(before.states.get(name), after.states.get(name))) for name in names)
    return FileVerdict(path, len(names), [f"{name} {change}" for name, change in changes if change])


def _change(before: str | None, after: str | None) -> str:
    """Describe what happens to one test. The two frameworks word their reasons differently."""
    if before is None:
        return "appears" if after == RUNS else f"appears, and is {after}"
    if after is None:
        return "vanishes"
    if before.partition(":")[0] == after.partition(":")[0]:
        return ""
    return f"now runs, but was {before}" if after == RUNS else f"is now {after}"
