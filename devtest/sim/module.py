"""``torch.sim``: the part of ``torch.cuda``'s interface that device-generic code calls."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any, NoReturn

import torch

from devtest._base.settings import SIM
from devtest.sim import memory
from devtest.sim.backend import exchange_device, set_device as set_device
from devtest.sim.dispatch import DeviceLike, index_of, simulator
from devtest.sim.generators import default_generators
from devtest.sim.status import status
from devtest.sim.streams import (
    Event as Event,
    Stream as Stream,
    current_stream as current_stream,
    default_stream as default_stream,
    scheduler,
    set_stream as set_stream,
)

_initialized = True  # Without it, checkpointing would not replay this device's random numbers.


def is_available() -> bool:
    return True


def is_initialized() -> bool:
    return not status.is_in_bad_fork


def _is_in_bad_fork() -> bool:
    return status.is_in_bad_fork


def is_bf16_supported() -> bool:
    return True


def get_amp_supported_dtype() -> list[torch.dtype]:
    return [torch.float16, torch.bfloat16]


def device_count() -> int:
    return simulator.count


def get_device_name(device: DeviceLike = None) -> str:
    return "devtest sim"


def current_device() -> int:
    return simulator.current.device()


@contextlib.contextmanager
def device(device: DeviceLike) -> Iterator[None]:
    previous = exchange_device(device if isinstance(device, int) else index_of(device))
    try:
        yield
    finally:
        set_device(previous)


synchronize = scheduler.synchronize_device


def stream(stream: Stream | None) -> contextlib.AbstractContextManager[object]:
    return contextlib.nullcontext() if stream is None else stream


def manual_seed(seed: int) -> None:
    default_generators[current_device()].manual_seed(seed)


def manual_seed_all(seed: int) -> None:
    for generator in default_generators:
        generator.manual_seed(seed)


def initial_seed() -> int:
    return default_generators[current_device()].initial_seed()


def get_rng_state(device: DeviceLike = None) -> torch.Tensor:
    if status.is_in_bad_fork:
        status.raise_error()
    return default_generators[index_of(device)].get_state()


def set_rng_state(new_state: torch.Tensor, device: DeviceLike = None) -> None:
    default_generators[index_of(device)].set_state(new_state)


def get_rng_state_all() -> list[torch.Tensor]:
    return [generator.get_state() for generator in default_generators[: simulator.count]]


def set_rng_state_all(new_states: Iterable[torch.Tensor]) -> None:
    for index, state in enumerate(new_states):
        set_rng_state(state, index)


def memory_allocated(device: DeviceLike = None) -> int:
    """Return the bytes of the storages that are alive on ``device``, with no rounding."""
    return memory.usage_of(device).current


def max_memory_allocated(device: DeviceLike = None) -> int:
    return memory.usage_of(device).peak


memory_reserved, max_memory_reserved = memory_allocated, max_memory_allocated


def reset_peak_memory_stats(device: DeviceLike = None) -> None:
    memory.usage_of(device).reset_peak()


def empty_cache() -> None:
    """Do nothing: freed memory goes straight back to the host."""


mem_get_info = memory.free_and_total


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

    common.register_device_op_overrides(SIM, common.DeviceOpOverrides())
    return _UnsupportedCodegen
