"""``torch.sim``: the part of ``torch.cuda``'s interface that device-generic code calls."""

import contextlib
import time
from collections.abc import Iterable, Iterator
from typing import Any, NoReturn

import torch
from torch import Stream as Stream

from devtest.sim import dispatch, memory, operators
from devtest.sim.dispatch import NAME, DeviceLike, index_of
from devtest.sim.launch import default_generators, device_assert

_initialized = True  # Without it, checkpointing would not replay this device's random numbers.


def is_available() -> bool:
    return True


def is_initialized() -> bool:
    return True


def _is_in_bad_fork() -> bool:
    return False


def is_bf16_supported() -> bool:
    return True


def get_amp_supported_dtype() -> list[torch.dtype]:
    return [torch.float16, torch.bfloat16]


def device_count() -> int:
    return dispatch.COUNT


def get_device_name(device: DeviceLike = None) -> str:
    return "devtest sim"


def current_device() -> int:
    return dispatch.current.index


def set_device(device: DeviceLike) -> None:
    """Choose what a bare ``"sim"`` means in this thread. A negative index changes nothing."""
    if not (isinstance(device, int) and device < 0):
        dispatch.current.index = index_of(device)
    if dispatch.current.index:
        operators.follow_current_device()


@contextlib.contextmanager
def device(device: DeviceLike) -> Iterator[None]:
    previous = current_device()
    set_device(device)
    try:
        yield
    finally:
        set_device(previous)


def synchronize(device: DeviceLike = None) -> None:
    """Raise if a device-side assert has failed, on either device."""
    index_of(device)
    device_assert.synchronize()


def current_stream(device: DeviceLike = None) -> Stream:
    return torch.accelerator.current_stream(index_of(device))


default_stream = current_stream


def stream(stream: Stream | None) -> contextlib.AbstractContextManager[None]:
    """Do nothing: every kernel has finished when its call returns, so streams do not matter."""
    return contextlib.nullcontext()


class Event(torch.Event):
    """An event that records the host's clock."""

    _seconds: float | None = None

    def record(self, stream: Stream | None = None) -> None:
        self._seconds = time.perf_counter()

    def synchronize(self) -> None:
        device_assert.synchronize()

    def elapsed_time(self, end_event: "Event") -> float:  # type: ignore[override]
        """Return the milliseconds from this event to ``end_event``."""
        if self._seconds is None or end_event._seconds is None:
            raise ValueError("Both events must be recorded before calculating elapsed time.")
        return (end_event._seconds - self._seconds) * 1000


def manual_seed(seed: int) -> None:
    default_generators[current_device()].manual_seed(seed)


def manual_seed_all(seed: int) -> None:
    for generator in default_generators:
        generator.manual_seed(seed)


def initial_seed() -> int:
    return default_generators[current_device()].initial_seed()


def get_rng_state(device: DeviceLike = None) -> torch.Tensor:
    return default_generators[index_of(device)].get_state()


def set_rng_state(new_state: torch.Tensor, device: DeviceLike = None) -> None:
    default_generators[index_of(device)].set_state(new_state)


def get_rng_state_all() -> list[torch.Tensor]:
    return [generator.get_state() for generator in default_generators]


def set_rng_state_all(new_states: Iterable[torch.Tensor]) -> None:
    for index, state in enumerate(new_states):
        set_rng_state(state, index)


def memory_allocated(device: DeviceLike = None) -> int:
    """Return the bytes of the storages that are alive on ``device``, with no rounding."""
    return memory.usage[index_of(device)].current


def max_memory_allocated(device: DeviceLike = None) -> int:
    return memory.usage[index_of(device)].peak


memory_reserved, max_memory_reserved = memory_allocated, max_memory_allocated


def reset_peak_memory_stats(device: DeviceLike = None) -> None:
    usage = memory.usage[index_of(device)]
    usage.peak = usage.current


def empty_cache() -> None:
    """Do nothing: freed memory goes straight back to the host."""


def mem_get_info(device: DeviceLike = None) -> tuple[int, int]:
    """Return the host's free and total bytes."""
    import psutil

    host = psutil.virtual_memory()
    return host.available, host.total


# inductor looks these up in a back end's device module when it starts.
_INDUCTOR_HOOKS = ("Scheduling", "PythonWrapperCodegen", "CppWrapperCodegen", "WrapperFxCodegen")


class _UnsupportedCodegen:
    """Makes inductor fail with an explanation, instead of with ``KeyError: 'sim'``."""

    supports_caching = False

    def __new__(cls, *args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError(
            'inductor cannot generate code for sim. Compile with backend="aot_eager" there.'
        )

    create = classmethod(__new__)


def __getattr__(name: str) -> type:
    if name not in _INDUCTOR_HOOKS:
        raise AttributeError(f"module 'torch.sim' has no attribute {name!r}")
    from torch._inductor.codegen import common

    common.register_device_op_overrides(NAME, common.DeviceOpOverrides())
    return _UnsupportedCodegen
