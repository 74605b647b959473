"""Kernels on simulated CUDA: which pointers they accept, and their part in streams and graphs."""

import contextlib
import functools
from typing import TYPE_CHECKING, Any

import torch

from devtest._base.simulation_errors import SanitizerError
from devtest.sim import memory, transfers
from devtest.sim.dispatch import device_at, hidden_from_modes, index_of, simulator
from devtest.sim.races import Indexed, geometry_of
from devtest.sim.status import status
from devtest.sim.streams import scheduler
from devtest.sim.triton.device import Execute, HostDevice, HostLaunch

if TYPE_CHECKING:
    from devtest.sim.triton.pointers import Extent, Region, RegionTable

__tracebackhide__ = True


class SimulatedGpu(HostDevice):
    def __init__(self) -> None:
        self.hardware = simulator.hardware
        super().__init__()

    def current(self) -> torch.device:
        return device_at(index_of(None))

    def can_reach(self, tensor: torch.Tensor) -> bool:
        return tensor.is_cuda or _is_pinned(tensor)

    def begin_launch(self, kernel_name: str, allows_host_pointers: bool) -> HostLaunch:
        if status.is_unusable:
            status.raise_error()
        return _StreamLaunch(kernel_name, allows_host_pointers)


class _StreamLaunch(HostLaunch):
    def __init__(self, kernel_name: str, allows_host_pointers: bool) -> None:
        self._name, self._accepts_all = f"the Triton kernel {kernel_name}", allows_host_pointers
        self._stream = scheduler.current(index_of(None))

    def place(self, position: int, name: str, tensor: torch.Tensor) -> torch.Tensor:
        current = device_at(self._stream.index)
        if tensor.device == current or not tensor.data_ptr() or self._accepts_all:
            return tensor
        if _is_pinned(tensor):
            return tensor
        remedy = "Move it to the GPU."
        if tensor.is_cuda:
            remedy = f"Launch the kernel inside `with torch.cuda.device({tensor.device.index}):`."
        raise ValueError(
            f"Pointer argument (at {position}) cannot be accessed from Triton (cpu tensor?)\n"
            f"{name} is on {tensor.device}, and {self._name} runs on {current}. {remedy}"
        )

    def run(self, regions: "RegionTable", execute: Execute) -> None:
        launch, capture = self._stream.launch(self._name), self._stream.capture
        if capture:
            for region in _on_device(regions):
                capture.save_memory(memory.buffer_of(region.storage))
            # A GPU runs nothing now. The data may not be valid yet, so only a replay is judged.
            with contextlib.suppress(SanitizerError):
                execute(regions)
        elif status.failed_assert is None:  # Otherwise nobody can read the result.
            execute(regions)
        accesses = [
            (memory.buffer_of(region.storage), _accessed_view(region, extent), is_write)
            for region in _on_device(regions)
            for extent, is_write in ((region.reads, False), (region.writes, True))
            if extent.size
        ]
        for buffer, view, is_write in accesses:
            buffer.add(launch, view, is_write)
        if capture:
            aliases = [
                (r.name, _host_alias(r.tensor), r.is_whole_storage) for r in regions.by_tag.values()
            ]
            capture.add(self._name, accesses, functools.partial(_replay, execute, aliases))


def _is_pinned(tensor: torch.Tensor) -> bool:
    return tensor.is_cpu and tensor.layout is torch.strided and transfers.is_pinned(tensor)


def _on_device(regions: "RegionTable") -> list["Region"]:
    return [region for region in regions.by_tag.values() if region.tensor.is_cuda]


def _accessed_view(region: "Region", extent: "Extent") -> Any:
    """Return the geometry of what a launch has touched. Streams may use disjoint parts."""
    tensor, length = region.tensor, int(extent.high - extent.low)
    # Atomics on two streams are safe. The stream check never lets two `Indexed()` accesses
    # conflict, but does let one conflict with an access to the whole tensor.
    if extent.is_atomic:
        return (*geometry_of(tensor), Indexed())
    is_covered = extent.size >= tensor.nbytes and length == region.end - region.start
    if is_covered and not region.is_whole_storage:
        return geometry_of(tensor)
    if extent.size >= length and not region.gaps:
        return torch.Size([length]), (1,), int(extent.low - region.base), torch.uint8
    return (*geometry_of(tensor), Indexed())


@hidden_from_modes
def _host_alias(tensor: torch.Tensor) -> torch.Tensor:
    """Return a tensor with the same memory, which does not keep the device's tensor alive."""
    if not tensor.is_cuda:
        return tensor
    return memory.buffer_of(tensor.untyped_storage()).alias(tensor, geometry_of(tensor), True)


def _replay(execute: Execute, aliases: list[tuple[str, torch.Tensor, bool]]) -> None:
    from devtest.sim.triton.pointers import RegionTable

    regions = RegionTable(SimulatedGpu().can_reach)
    for alias in aliases:
        regions.add(*alias)
    execute(regions)
