"""Streams and events, and the order that they put between pieces of work.

The order is kept with vector clocks. Each launch takes the next number from one counter, and each
stream knows up to which number it has waited for every other. ``races`` asks whether two launches
are ordered. The rules are those of "CUDA semantics" in torch's manual.
"""

import collections
import functools
import itertools
import time
from typing import Any, Protocol, Self

import torch
from torch import _C

from devtest.sim import dispatch
from devtest.sim.dispatch import CallSite, DeviceLike, index_of, simulator
from devtest.sim.status import needing_a_gpu, status

Clock = dict["Timeline", int]
"""For each stream, the number of the last launch that is known to have finished."""
Launch = tuple["Timeline", int, object, CallSite]
"""One kernel or copy: its stream, its number, its operator and the line that called it."""

_POOL_SIZE = 32  # As in torch, new streams come from a pool, and so repeat.
_MAX_FREED_BLOCKS = 64
_SYNC_MESSAGE = "called a synchronizing CUDA operation"

_launch_numbers = itertools.count(1)


class CaptureHooks(Protocol):
    """A graph that is being captured. ``graphs`` has the implementation."""

    def join(self, timeline: "Timeline") -> None: ...
    def forbid(self, what: str, error: str = ...) -> None: ...
    def save_memory(self, buffer: Any) -> None: ...
    def save_generator(self, generator: torch.Generator) -> None: ...
    def add(self, op: object, accesses: list[Any], replay: dispatch.Function) -> None: ...


class Timeline:
    """The state of one stream. Any number of ``Stream`` objects may refer to it."""

    def __init__(self, index: int, stream_id: int) -> None:
        self.index, self.stream_id = index, stream_id
        self.last_launch = 0
        self.completed = 0
        """The last launch that the host has waited for."""
        self.waited_for: Clock = {}
        self.capture: CaptureHooks | None = None
        self.freed_blocks: collections.deque[Any] = collections.deque(maxlen=_MAX_FREED_BLOCKS)
        """Memory that was allocated on this stream, used on another, and then freed."""

    def __str__(self) -> str:
        name = f"stream {self.stream_id}" if self.stream_id else "the default stream"
        return f"{name} of {dispatch.device_at(self.index)}"

    def launch(self, op: object, own_frames: int = 0) -> Launch:
        """Queue a piece of work. The caller may say how many frames above it are devtest's own."""
        self.last_launch = number = next(_launch_numbers)
        return self, number, op, dispatch.call_site(own_frames + 1)

    def comes_after(self, launch: Launch) -> bool:
        """Return whether work that is queued now is sure to start after ``launch`` has ended."""
        other, number, _, _ = launch
        return other is self or number <= max(other.completed, self.waited_for.get(other, 0))

    def clock(self) -> Clock:
        return {**self.waited_for, self: self.last_launch}

    def wait_for(self, clock: Clock) -> None:
        for other, number in clock.items():
            self.waited_for[other] = max(number, self.waited_for.get(other, 0))


class StreamScheduler:
    """Every stream of the process, and what happens when the host waits for one."""

    def __init__(self) -> None:
        self.timelines: dict[tuple[int, int], Timeline] = {}
        self.has_side_streams = False
        self.sync_debug_mode = 0
        self.after_host_wait: dispatch.Function | None = None
        self._pool_positions = collections.defaultdict[tuple[int, bool], int](int)

    def timeline(self, index: int, stream_id: int) -> Timeline:
        if (found := self.timelines.get((index, stream_id))) is None:
            found = self.timelines.setdefault((index, stream_id), Timeline(index, stream_id))
        return found

    def current(self, index: int) -> Timeline:
        """Return this thread's current stream on a device."""
        stream_id = simulator.current.stream_id(index) if self.has_side_streams else 0
        return self.timelines.get((index, stream_id)) or self.timeline(index, stream_id)

    def new_stream_id(self, index: int, is_high_priority: bool) -> int:
        self.has_side_streams = True
        position = self._pool_positions[index, is_high_priority]
        self._pool_positions[index, is_high_priority] = (position + 1) % _POOL_SIZE
        return 1 + position + (_POOL_SIZE if is_high_priority else 0)

    def wait_on_host(self, clock: Clock) -> None:
        """Make the host wait for some work, and raise the error of any that has failed."""
        for timeline, number in clock.items():
            timeline.completed = max(timeline.completed, number)
        if callback := self.after_host_wait:
            callback()
        status.raise_error()

    def synchronize_stream(self, timeline: Timeline, what: object) -> None:
        """Wait for a stream, as ``.item()`` and a blocking copy do."""
        explanation = f"{what} makes the host wait for the stream"
        if timeline.capture:
            timeline.capture.forbid(explanation)
        if self.sync_debug_mode == 2:
            raise RuntimeError(f"{_SYNC_MESSAGE}: {explanation}")
        if self.sync_debug_mode:
            dispatch.warn(f"{_SYNC_MESSAGE}: {explanation}")
        self.wait_on_host(timeline.clock())

    def synchronize_device(self, device: DeviceLike = None) -> None:
        index = index_of(device)
        for timeline in [each for each in self.timelines.values() if each.index == index]:
            if timeline.capture:
                timeline.capture.forbid("synchronize() makes the host wait for the device")
            self.wait_on_host(timeline.clock())
        status.raise_error()

    def finish_test(self) -> None:
        """Wait for all the work of a test, so that the next one is not blamed for it."""
        if not status.is_unusable:
            self.wait_on_host({t: t.last_launch for t in self.timelines.values() if not t.capture})

    def join_all(self, timeline: Timeline) -> None:
        """Make a stream wait for all the others."""
        for other in list(self.timelines.values()):
            timeline.wait_for(other.clock())


scheduler = StreamScheduler()


def timeline_of(stream: _C.Stream) -> Timeline:
    return scheduler.timeline(stream.device_index, stream.stream_id)


@functools.cache
def device_type_number() -> int:
    return int(getattr(_C._autograd.DeviceType, simulator.dispatch_key))


class Stream(_C.Stream):
    """``torch.cuda.Stream`` and ``torch.sim.Stream``."""

    def __new__(
        cls,
        device: DeviceLike = None,
        priority: int = 0,
        *,
        stream_id: int | None = None,
        device_index: int | None = None,
        device_type: int | None = None,
    ) -> Self:
        is_unset = device is None or (isinstance(device, int) and device < 0)
        index = index_of(device_index if is_unset else device)
        if stream_id is None:
            stream_id = scheduler.new_stream_id(index, priority < 0)
        identity = {"stream_id": stream_id, "device_index": index}
        return super().__new__(cls, **identity, device_type=device_type_number())

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._previous: list[tuple[Stream, Stream]] = []

    def __repr__(self) -> str:
        return f"<torch.{simulator.name}.Stream device={self.device} stream_id={self.stream_id}>"

    def __enter__(self) -> Self:
        self._previous.append((current_stream(self.device_index), current_stream()))
        set_stream(self)
        return self

    def __exit__(self, *exception: object) -> None:
        for stream in self._previous.pop():
            set_stream(stream)

    @property
    def priority(self) -> int:
        return -1 if self.stream_id > _POOL_SIZE else 0

    @staticmethod
    def priority_range() -> tuple[int, int]:
        return 0, -1

    @property
    def cuda_stream(self) -> int:
        return self.stream_id and self.stream_id << 8 | self.device_index

    native_handle = cuda_stream

    def record_event(self, event: Any = None) -> Any:
        event = event or Event()
        event.record(self)
        return event

    def wait_event(self, event: Any) -> None:
        event.wait(self)

    def wait_stream(self, stream: _C.Stream) -> None:
        self.wait_event(Stream.record_event(stream))  # type: ignore[arg-type]

    def synchronize(self) -> None:
        scheduler.synchronize_stream(timeline_of(self), "Stream.synchronize()")

    def query(self) -> bool:
        """Return True. A program that has seen this may rely on the work being done."""
        self.record_event().query()
        return True

    def is_capturing(self) -> bool:
        return timeline_of(self).capture is not None


def current_stream(device: DeviceLike = None) -> Stream:
    index = index_of(device)
    return Stream(index, stream_id=simulator.current.stream_id(index))


def default_stream(device: DeviceLike = None) -> Stream:
    return Stream(index_of(device), stream_id=0)


def set_stream(stream: _C.Stream | None) -> None:
    if stream is not None:
        simulator.current.set_stream(stream)


class Event(_C.Event):
    """``torch.cuda.Event`` and ``torch.sim.Event``. Its times are those of the host's clock."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        return super().__new__(cls, simulator.name)

    def __init__(
        self,
        enable_timing: bool = False,
        blocking: bool = False,
        interprocess: bool = False,
        external: bool = False,
    ) -> None:
        self._is_timed, self._is_external = enable_timing, external
        self._timeline: Timeline | None = None
        self._clock: Clock = {}
        self._capture: CaptureHooks | None = None
        self._seconds = 0.0

    def __repr__(self) -> str:
        return f"<torch.{simulator.name}.Event {'recorded' if self._timeline else 'uninitialized'}>"

    @property
    def device(self) -> torch.device | None:  # type: ignore[override]
        return dispatch.device_at(self._timeline.index) if self._timeline else None

    @property
    def cuda_event(self) -> int:
        return id(self) if self._timeline else 0

    def record(self, stream: _C.Stream | None = None) -> None:
        timeline = timeline_of(stream or current_stream())
        if self._is_external and timeline.capture:
            timeline.capture.add("Event.record", [], self.record)
        else:
            self.record_on(timeline)

    def record_on(self, timeline: Timeline) -> None:
        if self._timeline and self._timeline.index != timeline.index:
            raise RuntimeError(
                f"Event device {self._timeline.index} does not match recording stream's device "
                f"{timeline.index}."
            )
        self._timeline, self._clock, self._capture = timeline, timeline.clock(), timeline.capture
        self._seconds = time.perf_counter()

    def wait(self, stream: _C.Stream | None = None) -> None:
        timeline = timeline_of(stream or current_stream())
        if timeline.capture and self._is_external:
            timeline.capture.add("Event.wait", [], self.wait)
        elif timeline.capture and self._timeline and self._capture is not timeline.capture:
            timeline.capture.forbid(
                f"it waits for {self._timeline}, which is not being captured",
                "dependency created on uncaptured work in another stream",
            )
        self.block(timeline)

    def block(self, timeline: Timeline) -> None:
        """Make a stream wait for this event. An event that was never recorded has no effect."""
        if self._capture:
            self._capture.join(timeline)
        timeline.wait_for(self._clock)

    def synchronize(self) -> None:
        if self._capture:
            self._capture.forbid("the host waits for an event that was recorded in the capture")
        scheduler.wait_on_host(self._clock)

    def query(self) -> bool:
        """Return True. A program that has seen this may rely on the work being done."""
        self.synchronize()
        return True

    def elapsed_time(self, end_event: "Event") -> float:  # type: ignore[override]
        """Return the milliseconds from this event to ``end_event``."""
        if not (self._is_timed and end_event._is_timed):
            raise ValueError("Both events must be created with argument 'enable_timing=True'.")
        if not (self._timeline and end_event._timeline):
            raise ValueError("Both events must be recorded before calculating elapsed time.")
        clocks = (*self._clock.items(), *end_event._clock.items())
        if any(number > timeline.completed for timeline, number in clocks):
            raise RuntimeError(
                "Both events must be completed before calculating elapsed time. "
                "Call synchronize() on the end event first."
            )
        return (end_event._seconds - self._seconds) * 1000

    ipc_handle = needing_a_gpu("Event.ipc_handle")
