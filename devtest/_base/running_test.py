"""The state of the test that is running, for code that has no reference to its ``TestCase``.

``assert_close`` needs the tolerance that an expectations file allows, and an operator's sample
generator must record which sample it handed out, so that a failure can name it. Both find what
they need in ``RunningTest.current``.
"""

import contextlib
import dataclasses
import itertools
import traceback
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from types import TracebackType
from typing import Any, ClassVar, NamedTuple, TypeVar

from devtest._base import settings

T = TypeVar("T")

_SEED_STEP = 0x9E3779B9  # Large, so that runs with neighbouring seeds share no sample.

sample_totals: Counter[str] = Counter()
"""Over the whole process: how many samples were "drawn", and how many requests were "unmet"."""


class ToleranceOverride(NamedTuple):
    """A lower bound on a test's tolerances, for one torch dtype or for every inexact one."""

    rtol: float
    atol: float
    origin: str
    dtype: Any = None


@dataclasses.dataclass(slots=True, eq=False)
class RunningTest:
    """One run of one test. Between tests, ``current`` is an instance with the default values."""

    current: ClassVar["RunningTest"]

    samples: "SampleLog | None" = None
    tolerance_floor: ToleranceOverride | None = None
    """The tolerance that an expectations file allows in every floating-point comparison."""
    allows_sample: Callable[[int], bool] | None = None
    """Chooses by index the samples that the test gets. None allows all."""
    ignores_leaks: bool = False
    """Whether leak assertions pass, because this run only serves to fill caches."""

    def with_samples(self, samples: "SampleLog") -> "RunningTest":
        """Like ``dataclasses.replace``, which is too slow to call for every test."""
        return RunningTest(samples, self.tolerance_floor, self.allows_sample, self.ignores_leaks)


RunningTest.current = RunningTest()


@contextlib.contextmanager
def running_with(**changes: Any) -> Iterator[None]:
    """Change fields of ``RunningTest.current``, for the block and the tests that run inside it."""
    previous = RunningTest.current
    RunningTest.current = dataclasses.replace(previous, **changes)
    try:
        yield
    finally:
        RunningTest.current = previous


class DrawnSample(NamedTuple):
    """A sample that was handed to a test."""

    kind: str
    number: int
    sample: Any

    def summary(self) -> str:
        try:
            return str(self.sample.summary() if hasattr(self.sample, "summary") else self.sample)
        except Exception as error:  # It must not replace the failure that is being reported.
            return f"cannot be shown ({error!r})"


class SampleLog:
    """The operator samples that one run of a test has drawn."""

    in_use: DrawnSample | None = None
    """The latest sample of a loop that has not ended."""
    exhausted_reason: str | None = None
    """What to report if the test drew no sample. It is set whenever a sample generator ends."""
    requests = 0
    drew_any = False

    def __init__(self, is_paused: bool = False) -> None:
        self.is_paused = is_paused
        # The references are weak, so that a long loop keeps one sample alive at a time.
        self._earlier: dict[int, tuple[str, int, weakref.ref[Any]]] = {}

    def add(self, drawn: DrawnSample) -> None:
        self.in_use, self.drew_any = drawn, True
        sample_totals["drawn"] += 1
        if hasattr(drawn.sample, "__weakref__"):
            self._earlier[id(drawn.sample)] = (drawn.kind, drawn.number, weakref.ref(drawn.sample))

    def reason_to_skip(self) -> str | None:
        """Return why the test checked nothing, if it asked for samples and never got one."""
        return None if self.drew_any else self.exhausted_reason

    def find_in_traceback(self, trace: TracebackType | None) -> DrawnSample | None:
        """Search a failure's frames, innermost first, for a variable that holds a drawn sample.

        This identifies the sample of a test that made a list of them before looping over it.
        """
        earlier = [DrawnSample(kind, number, ref()) for kind, number, ref in self._earlier.values()]
        for frame, _ in reversed(list(traceback.walk_tb(trace))):
            held = {id(value) for value in frame.f_locals.values() if value is not None}
            found = [drawn for drawn in earlier if id(drawn.sample) in held]
            if len(found) == 1:
                return found[0]
        return None


def untracked_samples() -> contextlib.AbstractContextManager[None]:
    """Exempt the samples that the block draws from ``--sample`` and from the test's log."""
    return running_with(samples=SampleLog(is_paused=True))


def track_samples(
    make: Callable[[], Iterable[T]], *, owner: str, kind: str, seed: Callable[[int], object] | None
) -> Iterator[T]:
    """Yield the samples of ``make()`` that ``--sample`` selects, and log them for the running test.

    Args:
        make: Generates the samples. A failure describes one by its ``summary()``.
        owner: The operator's name.
        kind: What a failure calls an item, such as ``"Sample"``.
        seed: Called before each sample is made, with a seed that depends on the sample's index,
            so that the sample is the same when it is rerun alone.
    """
    running, options = RunningTest.current, settings.run_config()
    log = running.samples or SampleLog()
    if log.is_paused:  # For example, one operator builds its samples from all of another's.
        yield from make()
        return
    log.requests += 1
    samples = None
    for number in itertools.count():
        if seed:
            seed((options.seed + (number + 1) * _SEED_STEP) % settings.SEED_LIMIT)
        log.in_use, log.is_paused = None, True
        try:
            samples = iter(make()) if samples is None else samples
            sample = next(samples)
        except StopIteration:
            wanted = "samples" if options.sample is None else f"sample {options.sample}"
            log.exhausted_reason = f"{owner} has no {wanted}"
            sample_totals["unmet"] += 1
            return
        finally:
            log.is_paused = False
        is_allowed = running.allows_sample is None or running.allows_sample(number)
        if is_allowed and options.sample in (None, number):
            log.add(DrawnSample(kind, number, sample))
            yield sample
            if options.sample is not None:
                return
