"""``torch.accelerator`` on sim. Its C functions ask a guard and an allocator that sim lacks."""

from typing import Any

from torch import _C

from devtest.sim import module


def install() -> None:
    replacements = {
        "getDeviceIndex": module.current_device,
        "setDeviceIndex": module.set_device,
        "exchangeDevice": _exchange_device,
        "maybeExchangeDevice": _exchange_device,
        "synchronizeDevice": module.synchronize,
        "isAllocatorInitialized": module.is_initialized,
        "emptyCache": module.empty_cache,
        "emptyHostCache": module.empty_cache,
        "getDeviceStats": _statistics,
        "getMemoryInfo": module.mem_get_info,
        "resetPeakStats": module.reset_peak_memory_stats,
        "resetAccumulatedStats": lambda index: None,
    }
    for name, function in replacements.items():
        setattr(_C, f"_accelerator_{name}", function)


def _exchange_device(index: int) -> int:
    previous = module.current_device()
    module.set_device(index)
    return previous


def _statistics(index: int) -> dict[str, Any]:
    sizes = {"current": module.memory_allocated(index), "peak": module.max_memory_allocated(index)}
    return {"allocated_bytes": {"all": sizes}, "reserved_bytes": {"all": sizes}}
