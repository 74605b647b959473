"""Choosing the files and tests that this machine runs, for ``--suite`` and ``--shard``.

A suite is a named group of files. A file joins one with a call such as
``register_cpu_ci(est_time=10, suite="quick")``, which is read from the file's source.

Each machine computes the same division into shards on its own, from the names of the files, their
estimated times and a timings file. Neither step imports a test file or torch, so a shard imports
only the files in which it has tests.
"""

import ast
import bisect
import contextlib
import dataclasses
import hashlib
import heapq
import inspect
import math
import os.path
import re
import sys
import warnings
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol
from zlib import crc32

from devtest._base.events import TestsCollected
from devtest._base.parsing import excerpt, means_no
from devtest._base.settings import RunConfig
from devtest.errors import UsageError, suggestion
from devtest.report.reader import Timings, read_timings
from devtest.runner.protocol import TestFile

BACKENDS = ("cpu", "cuda", "amd", "npu", "xpu", "mps", "hpu")
"""The back ends that have a ``register_<backend>_ci`` function."""


class Registrar(Protocol):
    def __call__(
        self, est_time: float, suite: str, nightly: bool = False, disabled: str | None = None
    ) -> None: ...


def _registrar(backend: str) -> Registrar:
    def register(
        est_time: float, suite: str, nightly: bool = False, disabled: str | None = None
    ) -> None:
        """Declare that this file belongs to a suite, on the back end in the function's name.

        ``devtest run --suite NAME`` reads the call from the source, so it must be a top-level
        statement with constant arguments. When it is executed, it does nothing.

        Args:
            est_time: About how many seconds the file takes.
            suite: The suite's name.
            nightly: Whether the file runs only with ``--nightly``.
            disabled: If given, the file is reported as skipped, with this reason.
        """

    register.__name__ = register.__qualname__ = f"register_{backend}_ci"
    return register


register_cpu_ci = _registrar("cpu")
register_cuda_ci = _registrar("cuda")
register_amd_ci = _registrar("amd")
register_npu_ci = _registrar("npu")
register_xpu_ci = _registrar("xpu")
register_mps_ci = _registrar("mps")
register_hpu_ci = _registrar("hpu")


_BACKEND_OF = {f"register_{backend}_ci": backend for backend in BACKENDS}
_DEVICE_OF = {"amd": "cuda"}
_SIGNATURE = inspect.signature(register_cpu_ci)


class Registration(NamedTuple):
    backend: str
    est_time: float
    suite: str
    nightly: bool = False
    disabled: str | None = None


def registrations_of(file: str) -> list[Registration]:
    """Read a file's ``register_*_ci`` calls. A conditional or computed one is a ``UsageError``."""
    try:
        source = Path(file).read_bytes()
        if b"_ci" not in source and b"\0" not in source:  # UTF-16 hides the name behind NULs.
            return []
        with warnings.catch_warnings(action="ignore"):  # The import will show any warnings.
            tree = ast.parse(source, file)
    except OSError as error:
        raise UsageError(f"Cannot read {file}: {error.strerror}.") from None
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        line = getattr(error, "lineno", None) or 1
        cause = "save it as UTF-8." if b"\0" in source else str(error) or "it is nested too deep."
        raise UsageError(f"{file}:{line}: its registrations cannot be read: {cause}") from None
    nodes = list(ast.walk(tree))
    backends = _BACKEND_OF | {
        node.asname: _BACKEND_OF[node.name]
        for node in nodes
        if isinstance(node, ast.alias) and node.asname and node.name in _BACKEND_OF
    }
    statements = {node.value for node in tree.body if isinstance(node, ast.Expr)}
    found = []
    for call in sorted((n for n in nodes if isinstance(n, ast.Call)), key=lambda n: n.lineno):
        name = getattr(call.func, "id", None) or getattr(call.func, "attr", "")
        try:
            if name in backends and call not in statements:
                raise UsageError("it must be a statement at the top level, under no condition")
            if name in backends:
                found.append(Registration(backends[name], **_arguments(call)))
            elif call in statements and name.startswith("register_") and name.endswith("_ci"):
                raise UsageError(f"there is no such back end.{suggestion(name, _BACKEND_OF)}")
        except UsageError as error:
            raise UsageError(f"{file}:{call.lineno}: {name}: {error}") from None
    return found


def _arguments(call: ast.Call) -> dict[str, Any]:
    keywords = {keyword.arg or "**": keyword.value for keyword in call.keywords}
    try:
        nodes = _SIGNATURE.bind(*call.args, **keywords).arguments
    except TypeError as error:
        raise UsageError(f"{error}. It takes est_time, suite, nightly and disabled.") from None
    values = {}
    for key, node in nodes.items():
        if not isinstance(node, ast.Constant):
            raise UsageError(
                f"{key} must be a constant, since the file is not imported to read it, "
                f"and not {_source_of(node)}."
            )
        is_valid, wanted = _VALIDATORS[key]
        if not is_valid(node.value):
            raise UsageError(f"{key} must be {wanted}, not {excerpt(node.value)}.")
        values[key] = node.value
    return values


def _source_of(node: ast.expr) -> str:
    try:
        return ast.unparse(node)[:80]
    except (RecursionError, ValueError):
        return "an expression"


def _is_seconds(value: Any) -> bool:
    return type(value) in (int, float) and value <= sys.float_info.max


def _is_reason(value: object) -> bool:
    return isinstance(value, str) and not means_no(value)


_VALIDATORS: dict[str, Any] = {
    "est_time": (_is_seconds, "seconds"),
    "suite": (lambda value: isinstance(value, str) and value.strip(), "a name"),
    "nightly": (lambda value: type(value) is bool, "True or False"),
    "disabled": (lambda value: value is None or _is_reason(value), "a reason, or None"),
}


def _suite_members(
    files: Sequence[str], suite: str, nightly: bool, devices: Collection[str]
) -> dict[str, Registration]:
    """Return the files of a suite, each with its registration for that suite.

    If the suite has registrations for any of ``devices``, those for other back ends are ignored.
    """
    registered = {file: registrations_of(file) for file in files}
    if unregistered := [file for file in files if not registered[file]]:
        first, *rest = unregistered
        others = f", nor do {len(rest)} more, such as {rest[-1]}" if rest else ""
        raise UsageError(
            f"{first} belongs to no suite{others}, so CI would never run it. Add a line such as "
            f"register_cpu_ci(est_time=10, suite={suite!r})."
        )
    pairs = [(file, each) for file in files for each in registered[file]]
    known = sorted({each.suite for _, each in pairs})
    if suite not in known:
        hint = suggestion(suite, known) or f" The suites here are: {', '.join(known) or 'none'}."
        raise UsageError(f"No file is registered for the suite {suite!r}.{hint}")
    for file, each in pairs:
        if each.suite != suite and _normalized(each.suite) == _normalized(suite):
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


def _normalized(suite: str) -> list[str]:
    """Return the words of a suite's name, so that letter case and separators do not matter."""
    return re.split(r"[-_\s]+", suite.strip().casefold())


def estimated_seconds(file: str) -> float | None:
    """Return a file's longest ``est_time``. A bad registration gives None, not an error."""
    with contextlib.suppress(UsageError):
        return max((each.est_time for each in registrations_of(file)), default=None)
    return None


# A test that takes more than this fraction of a shard's time is assigned individually.
_LONG_FRACTION = 0.01
_MIN_SECONDS = 1e-5
_GOLDEN_RATIO = (math.sqrt(5) - 1) / 2


@dataclasses.dataclass
class FileSplit:
    """Which shard runs each test of one file.

    Tests without timings are spaced evenly over [0, 1), starting from ``offset``. That interval is
    cut into segments: the one that ends at ``ends[i]`` belongs to ``shards[i]``.
    """

    shards: list[int] = dataclasses.field(default_factory=list)
    ends: list[float] = dataclasses.field(default_factory=list)
    offset: float = 0.5
    assigned: dict[str, int] = dataclasses.field(default_factory=dict)
    """The shard of each test that has a timing."""

    def has_tests_for(self, shard: int) -> bool:
        return shard in self.shards or shard in self.assigned.values()

    def tests_of(self, names: Collection[str], shard: int) -> set[str]:
        """Return those of the file's tests that ``shard`` runs."""
        # Adjacent tests tend to cost the same, so they are shuffled by a hash.
        new = sorted(
            (name for name in names if name not in self.assigned),
            key=lambda name: (crc32(name.encode(errors="replace")), name),
        )
        places = ((at + self.offset) / len(new) for at in range(len(new)))
        spread = (name for name, at in zip(new, places, strict=True) if self.shard_at(at) == shard)
        return {*spread, *(name for name in names if self.assigned.get(name) == shard)}

    def shard_at(self, place: float) -> int:
        return self.shards[min(bisect.bisect_right(self.ends, place), len(self.shards) - 1)]


def divide(
    estimates: Mapping[str, float | None], timings: Timings, count: int
) -> dict[str, FileSplit]:
    """Divide the files, given with their estimated seconds, among shards 1 to ``count``."""
    files, timed = sorted(estimates), {}
    for file in files:
        if timings.get(file):
            timed[file] = {name: max(s, _MIN_SECONDS) for name, s in sorted(timings[file].items())}
    known = {
        file: math.fsum(timed[file].values()) if file in timed else max(estimate, _MIN_SECONDS)
        for file in files
        if (estimate := estimates[file] or 0) or file in timed
    }
    # A file of unknown cost is split equally. The offsets vary so that the remainders spread out.
    all_shards = list(range(1, count + 1))
    splits = {
        file: FileSplit(
            all_shards, [shard / count for shard in all_shards], number * _GOLDEN_RATIO % 1
        )
        for number, file in enumerate(file for file in files if file not in known)
    }
    splits.update({file: FileSplit() for file in known})
    ideal = math.fsum(known.values()) / count
    long = [(s, f, n) for f in timed for n, s in timed[f].items() if s > _LONG_FRACTION * ideal]
    loads = _place_long_tests(long, splits, count)
    for _, file, name in long:
        del timed[file][name]
    lengths = {f: math.fsum(timed[f].values()) if f in timed else known[f] for f in known}
    _fill_shards(lengths, _capacities(loads, math.fsum(lengths.values())), splits)
    for file, tests in timed.items():
        split, elapsed = splits[file], 0.0
        for name, seconds in tests.items():
            split.assigned[name] = split.shard_at((elapsed + seconds / 2) / lengths[file])
            elapsed += seconds
    return splits


def _short_hash(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:12]


def _place_long_tests(
    tests: Iterable[tuple[float, str, str]], splits: Mapping[str, FileSplit], count: int
) -> list[float]:
    """Assign each test, longest first, to the least loaded shard. Return the shards' loads."""
    heap = [(0.0, shard) for shard in range(1, count + 1)]
    for seconds, file, name in sorted(tests, reverse=True):
        load, shard = heap[0]
        heapq.heapreplace(heap, (load + seconds, shard))
        splits[file].assigned[name] = shard
    return [load for load, _ in sorted(heap, key=lambda entry: entry[1])]


def _capacities(loads: Sequence[float], work: float) -> list[float]:
    """Return how much of ``work`` each shard should take, to make their loads most equal."""
    level = total = work
    for number, load in enumerate(sorted(loads), 1):
        if number > 1 and load >= level:
            break
        total += load
        level = total / number
    return [max(0.0, level - load) for load in loads]


def _fill_shards(
    lengths: Mapping[str, float], capacities: list[float], splits: Mapping[str, FileSplit]
) -> None:
    """Fill one shard after another with the files in order, cutting one where a shard is full."""
    shard, slack = 1, 1e-9 * math.fsum(capacities)
    for file, length in lengths.items():
        split, placed = splits[file], 0.0
        while not split.shards or placed < length - slack:
            while capacities[shard - 1] <= slack and shard < len(capacities):
                shard += 1
            taken = min(
                length - placed, capacities[shard - 1] if shard < len(capacities) else math.inf
            )
            capacities[shard - 1] -= taken
            placed += taken
            split.shards.append(shard)
            split.ends.append(placed / length if length else 1.0)


class RunPlan:
    """The files and tests that this machine runs, given ``--suite`` and ``--shard``.

    Attributes:
        files: The files that have tests for this shard.
        has_every_file: Whether no file is left entirely to other shards.
        estimates: The expected seconds, if known, of each file of all the shards.
        timings: The recorded seconds of each test, by file.
        disabled: The reason for each file that is reported as a skip without being imported.
        fingerprint: A hash that is equal in all shards that divide the tests in the same way.
    """

    def __init__(self, files: Sequence[TestFile], config: RunConfig) -> None:
        if config.shard and config.last_failed:
            raise UsageError("--last-failed differs between machines. Use it without --shard.")
        self.shard, self.shard_count = config.shard or (0, 0)
        self.notices: list[str] = []
        self.disabled: dict[str, str] = {}
        has_use_for_timings = config.shard or config.jobs
        self.timings = self._read_timings(config) if has_use_for_timings else {}
        self.estimates = self._estimate([file.path for file in files], config)
        self.files = [file for file in files if file.path in self.estimates]
        self.fingerprint = ""
        if config.shard:
            self._splits = divide(self.estimates, self.timings, self.shard_count)
            self.files = [f for f in self.files if self._splits[f.path].has_tests_for(self.shard)]
            names = sorted((file.path, file.names) for file in files if file.names)
            filters = config.keywords, config.devices, config.dtypes, config.ops
            samples = config.only_op_tests, config.sample, config.seed
            splits = [(path, *vars(split).values()) for path, split in sorted(self._splits.items())]
            self.fingerprint = _short_hash([splits, (filters, samples, names)])
        self.has_every_file = len(self.files) == len(self.estimates)

    def select(
        self, path: str, module: str, names: list[str], numbering: dict[str, str]
    ) -> TestsCollected:
        """Return the event that lists those of a file's tests that this shard runs."""
        if not self.shard:
            return TestsCollected(path, module, names)
        ours = self._splits[path].tests_of(names, self.shard)
        tests = [name for name in names if name in ours]
        digest = _short_hash(sorted(names))
        return TestsCollected(path, module, tests, len(names), digest, numbering)

    def _read_timings(self, config: RunConfig) -> Timings:
        """Read ``--timings``. The file may be missing, as it is before a project's first run.

        If only some shards lack it, their fingerprints differ and ``devtest report`` fails.
        """
        if config.timings is None:
            return {}
        path = Path(config.timings)
        if os.path.exists(path):
            stored = read_timings(path)
            if found := stored.mismatch(bool(config.simulate)):
                self.notices.append(f"--timings: {path} has {found}, so it is not used.")
            return {} if found else stored.files
        siblings = (other.name for other in path.parent.glob("*.json*"))
        self.notices.append(
            f"--timings: {path} does not exist, so tests are divided without timings. "
            f"`devtest report --timings {path}` writes it.{suggestion(path.name, siblings)}"
        )
        return {}

    def _estimate(self, paths: list[str], config: RunConfig) -> dict[str, float | None]:
        if config.suite is None:
            if config.nightly:
                raise UsageError("--nightly adds to a suite. Name one with --suite.")
            return {path: estimated_seconds(path) if self.shard else None for path in paths}
        chosen = _suite_members(paths, config.suite, config.nightly, config.requested_devices)
        self.disabled = {path: each.disabled for path, each in chosen.items() if each.disabled}
        estimates = {path: each.est_time for path, each in chosen.items()}
        return {**estimates, **dict.fromkeys(self.disabled, _MIN_SECONDS)}
