"""Which sample of an operator a test is on, so that a failure can name and replay it."""

import contextlib
import itertools
import traceback
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from types import TracebackType
from typing import Any, ClassVar, NamedTuple, TypeVar

from devtest._base import settings
from devtest.core.global_state import set_rng_seed

T = TypeVar("T")

_SEED_STEP = 0x9E3779B9  # Keeps the samples of neighbouring seeds apart.


class Draw(NamedTuple):
    """One sample that was handed to a test."""

    kind: str
    number: int
    sample: Any


class SampleLog:
    """The samples that one running test has drawn."""

    current: "ClassVar[SampleLog | None]" = None
    totals: ClassVar[Counter[str]] = Counter()
    """How many samples this process has "drawn", and how many requests were "unmet"."""

    restriction: ClassVar[Callable[[int], bool] | None] = None
    """Which samples may be handed out, by their index, if not all."""

    open: Draw | None = None
    """The latest draw from a loop that has not ended."""
    shortfall: str | None = None
    """Why a request gave no sample."""
    requests = 0
    drew_any = False
    making_sample = False

    def __init__(self) -> None:
        # Weak, so that a long loop holds one sample at a time.
        self._earlier: dict[int, tuple[str, int, weakref.ref[Any]]] = {}

    def note(self, draw: Draw) -> None:
        self.open, self.drew_any = draw, True
        self.totals["drawn"] += 1
        if hasattr(draw.sample, "__weakref__"):
            self._earlier[id(draw.sample)] = (draw.kind, draw.number, weakref.ref(draw.sample))

    def reason_to_skip(self) -> str | None:
        """Say why the test checked nothing, if it asked for samples and never got one."""
        return None if self.drew_any else self.shortfall

    def held_in(self, trace: TracebackType | None) -> Draw | None:
        """Find the drawn sample that the innermost frame of a failure has in a variable.

        This serves a test that made a list of its samples before looping over them.
        """
        for frame, _ in reversed(list(traceback.walk_tb(trace))):
            held = [
                Draw(known[0], known[1], value)
                for value in {id(value): value for value in frame.f_locals.values()}.values()
                if (known := self._earlier.get(id(value))) and known[2]() is value
            ]
            if len(held) == 1:
                return held[0]
        return None


@contextlib.contextmanager
def untracked_samples() -> Iterator[None]:
    """Keep ``--sample`` and the running test's record away from what draws samples for itself."""
    log = SampleLog()
    log.making_sample = True
    previous, SampleLog.current = SampleLog.current, log
    try:
        yield
    finally:
        SampleLog.current = previous


def track_samples(
    make: Callable[[], Iterable[T]], *, owner: str, kind: str = "Sample", set_seed: bool = True
) -> Iterator[T]:
    """Yield what ``make()`` gives, each item under a seed of its own, and honour ``--sample``.

    ``owner`` is the operator's name. A failure describes an item by its ``summary()``.
    """
    log = SampleLog.current or SampleLog()
    if log.making_sample:  # One operator builds its samples from another's, and needs them all.
        yield from make()
        return
    options = settings.run_config()
    log.requests += 1
    samples = None
    for number in itertools.count():
        if set_seed:
            set_rng_seed((options.seed + (number + 1) * _SEED_STEP) % settings.SEED_LIMIT)
        log.open, log.making_sample = None, True
        try:
            samples = iter(make()) if samples is None else samples
            sample = next(samples)
        except StopIteration:
            wanted = "samples" if options.sample is None else f"sample {options.sample}"
            log.shortfall = f"{owner} has no {wanted}"
            log.totals["unmet"] += 1
            return
        finally:
            log.making_sample = False
        is_allowed = SampleLog.restriction is None or SampleLog.restriction(number)
        if is_allowed and options.sample in (None, number):
            log.note(Draw(kind, number, sample))
            yield sample
            if options.sample is not None:
                return
