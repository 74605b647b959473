"""The properties of a simulated GPU, as torch and Triton report them."""

import dataclasses
import uuid

from devtest._base.simulation import Simulation


@dataclasses.dataclass(frozen=True)
class DeviceProperties:
    """The result of ``torch.cuda.get_device_properties``. Its fixed values are an A100's."""

    major: int
    minor: int
    total_memory: int
    uuid: uuid.UUID
    pci_bus_id: int
    name: str = "devtest simulated GPU"
    multi_processor_count: int = 108
    max_threads_per_multi_processor: int = 2048
    max_threads_per_block: int = 1024
    regs_per_multiprocessor: int = 65536
    shared_memory_per_block: int = 49152
    shared_memory_per_block_optin: int = 166912
    shared_memory_per_multiprocessor: int = 167936
    L2_cache_size: int = 40 * 2**20
    warp_size: int = 32
    clock_rate: int = 1410000
    memory_clock_rate: int = 1215000
    memory_bus_width: int = 5120
    is_integrated: int = 0
    is_multi_gpu_board: int = 0
    pci_device_id: int = 0
    pci_domain_id: int = 0
    gcnArchName: str = name


def properties_of(hardware: Simulation, gpu: int) -> DeviceProperties:
    return DeviceProperties(*hardware.capability, hardware.memory, uuid.UUID(int=gpu + 1), gpu)
