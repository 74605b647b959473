"""Which files a suite has."""

import contextlib
import re
from collections.abc import Collection, Sequence

from devtest.errors import UsageError, suggestion
from devtest.runner.supervisor.suites.reading import Registration, registrations_of

_DEVICE_OF = {"amd": "cuda"}


def members(
    files: Sequence[str], suite: str, *, nightly: bool, devices: Collection[str]
) -> dict[str, Registration]:
    """Return the registration by which each file of the suite is in it.

    If some are for the back ends of ``devices``, only those count.
    """
    registered = {file: registrations_of(file) for file in files}
    if bare := [file for file in files if not registered[file]]:
        others = f", nor do {len(bare) - 1} more, such as {bare[-1]}" * (len(bare) > 1)
        raise UsageError(
            f"{bare[0]} belongs to no suite{others}, so CI would never run it. Add a line such as "
            f"register_cpu_ci(est_time=10, suite={suite!r})."
        )
    pairs = [(file, each) for file in files for each in registered[file]]
    known = sorted({each.suite for _, each in pairs})
    if suite not in known:
        hint = suggestion(suite, known) or f" The suites here are: {', '.join(known) or 'none'}."
        raise UsageError(f"No file is registered for the suite {suite!r}.{hint}")
    for file, each in pairs:
        if each.suite != suite and _words(each.suite) == _words(suite):
            raise UsageError(
                f"{file} is registered for the suite {each.suite!r}, so it would not run with "
                f"{suite!r}. Spell the name in one way."
            )
    pairs = [(file, each) for file, each in pairs if each.suite == suite]
    on_device = [(f, e) for f, e in pairs if _DEVICE_OF.get(e.backend, e.backend) in devices]
    chosen: dict[str, Registration] = {}
    for file, each in on_device or pairs:
        if (nightly or not each.nightly) and (file not in chosen or chosen[file].disabled):
            chosen[file] = each
    return chosen


def _words(suite: str) -> list[str]:
    """Only letter case and separators are ignored, since `1-gpu` and `2-gpu` are two suites."""
    return re.split(r"[-_\s]+", suite.strip().casefold())


def estimate_of(file: str) -> float | None:
    """Return a file's longest ``est_time``. Outside a suite, a bad registration is no estimate."""
    with contextlib.suppress(UsageError):
        return max((each.est_time for each in registrations_of(file)), default=None)
    return None
