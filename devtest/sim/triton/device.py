"""Where kernels run when CUDA is not simulated: on the host, with ``TRITON_INTERPRET=1``.

``cuda_device`` has the subclasses for simulated CUDA. Neither module imports Triton, since the
driver is needed while Triton is being imported.
"""

import pkgutil
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from devtest._base.simulation import Simulation
from devtest.sim.properties import DeviceProperties, properties_of

if TYPE_CHECKING:
    from devtest.sim.triton.pointers import RegionTable

__tracebackhide__ = True

Execute = Callable[["RegionTable"], None]


class HostLaunch:
    """Gives one launch host memory for its tensors. Those on an accelerator are copied."""

    def __init__(self) -> None:
        self._copies: dict[tuple[torch.device, int], tuple[Any, Any]] = {}

    def place(self, position: int, name: str, tensor: torch.Tensor) -> torch.Tensor:
        """Return a tensor over host memory, for an argument."""
        if tensor.is_cpu:
            return tensor
        storage = tensor.untyped_storage()
        if (key := (tensor.device, storage.data_ptr())) not in self._copies:
            self._copies[key] = storage, storage.cpu()
        layout = tensor.storage_offset(), tensor.shape, tensor.stride()
        return torch.empty(0, dtype=tensor.dtype, device="cpu").set_(self._copies[key][1], *layout)

    def run(self, regions: "RegionTable", execute: Execute) -> None:
        execute(regions)
        for storage, copy in self._copies.values():
            if any(r.writes.size and r.address == copy.data_ptr() for r in regions.by_tag.values()):
                storage.copy_(copy)


class HostDevice:
    """The host. Kernels and libraries that ask are told of the default simulated GPU."""

    hardware = Simulation()

    def __init__(self) -> None:
        self._properties = properties_of(self.hardware, 0)

    def properties(self) -> DeviceProperties:
        return self._properties

    def target(self) -> Any:
        major, minor = self.hardware.capability
        target = pkgutil.resolve_name("triton.backends.compiler:GPUTarget")
        return target("cuda", 10 * major + minor, self._properties.warp_size)

    def current(self) -> torch.device:
        return torch.device("cpu")

    def can_reach(self, tensor: torch.Tensor) -> bool:
        """Return whether a kernel can use the address of a tensor that is not an argument."""
        return tensor.is_cpu

    def begin_launch(self, kernel_name: str, allows_host_pointers: bool) -> HostLaunch:
        return HostLaunch()
