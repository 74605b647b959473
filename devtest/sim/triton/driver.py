"""The object behind ``triton.runtime.driver.active``, which libraries ask about the GPU."""

from typing import Any

import torch

from devtest._base.simulation_errors import NeedsRealGpu
from devtest.sim.triton.device import HostDevice


class TritonDriver:
    """Answers the queries of Triton's CUDA driver. It cannot load compiled code."""

    def __init__(self, device: HostDevice) -> None:
        self._device = device
        self.utils = self
        self.get_current_target = device.target
        self.get_active_torch_device = device.current

    def is_active(self) -> bool:
        return True

    def get_current_device(self) -> int:
        return self._device.current().index or 0

    def set_current_device(self, device: Any) -> None:
        self.get_device_interface().set_device(device)

    def get_current_stream(self, device: Any = None) -> int:
        return getattr(self.get_device_interface().current_stream(device), "cuda_stream", 0)

    def get_device_interface(self) -> Any:
        return torch.get_device_module(self._device.current())

    def get_device_capability(self, device: Any = None) -> tuple[int, int]:
        return self._device.hardware.capability

    def get_device_properties(self, device: Any) -> dict[str, int]:
        properties = self._device.properties()
        return {
            "max_shared_mem": properties.shared_memory_per_block_optin,
            "max_num_regs": properties.regs_per_multiprocessor,
            "multiprocessor_count": properties.multi_processor_count,
            "warpSize": properties.warp_size,
            "sm_clock_rate": properties.clock_rate,
            "mem_clock_rate": properties.memory_clock_rate,
            "mem_bus_width": properties.memory_bus_width,
        }

    def get_benchmarker(self) -> Any:
        from triton.testing import do_bench

        return do_bench

    def get_empty_cache_for_benchmark(self) -> torch.Tensor:
        return torch.empty(0, device=self._device.current())

    def clear_cache(self, cache: torch.Tensor) -> None:
        """Do nothing: there is no L2 cache to flush."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        raise NeedsRealGpu.for_kernel(f"Triton's driver.{name}")
