"""Which device and back end the ranks use, and which GPU each of them gets."""

import unittest

import torch
import torch.distributed as dist

from devtest.distributed import torchrun

_GPU_BACKENDS = ("nccl", "xccl", "hccl")


def gpu_type() -> str | None:
    """Return the type of ``torch.accelerator``, or None if there is none that has collectives."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    return None if accelerator is None or accelerator.type == "mps" else accelerator.type


def gpu_count() -> int:
    """Count the GPUs of this machine, or under torchrun those of all, assuming equal machines."""
    if gpu_type() is None:
        return 0
    place = torchrun.placement()
    return torch.accelerator.device_count() * (place.machines if place else 1)


def too_few_gpus(needed: int) -> str:
    """Return the reason for skipping a test that needs more GPUs."""
    return f"Needs {needed} or more GPUs; found {gpu_count()}"


def require_gpus(needed: int) -> None:
    """Skip the running test unless there are enough GPUs."""
    if gpu_count() < needed:
        raise unittest.SkipTest(too_few_gpus(needed))


def needs_gpus(backend: str) -> bool:
    """Return whether a back end, such as ``"cpu:gloo,cuda:nccl"``, needs a GPU for each rank."""
    return any(name in backend for name in _GPU_BACKENDS)


def default_backend() -> str:
    """Return the usual back end of the GPUs, or of the CPU if there are none."""
    return dist.get_default_backend_for_device(gpu_type() or "cpu")


def use_gpu(local_rank: int) -> torch.device | None:
    """Make a rank's GPU the current one and return it, if there are GPUs."""
    if (kind := gpu_type()) is None:
        return None
    device = torch.device(kind, local_rank % torch.accelerator.device_count())
    torch.accelerator.set_device_index(device.index)
    return device


def get_devtype() -> torch.device:
    """Return the device of FSDP's tests, without an index: the GPU if there is one, or the CPU."""
    return torch.device(gpu_type() or "cpu")


def init_multigpu_helper(world_size: int, backend: str) -> dict[int, list[int]]:
    """Return a list with the index of its GPU for each rank. With too few GPUs, all are empty.

    Args:
        world_size: The number of ranks.
        backend: It is not used.
    """
    has_enough = at_least_x_gpu(world_size)
    return {rank: [rank] if has_enough else [] for rank in range(world_size)}


def at_least_x_gpu(x: int) -> bool:
    """Return whether there are ``x`` GPUs or more.

    Args:
        x: The number to compare with. Under torchrun, the GPUs of all machines count.
    """
    return gpu_count() >= x


def sm_is_or_higher_than(device: torch.device, major: int, minor: int) -> bool:
    """Return whether a CUDA device has a compute capability. AMD's have none.

    Args:
        device: The device. For one of another type, the answer is True.
        major: The major number of the lowest capability that will do.
        minor: Its minor number.
    """
    if device.type != "cuda":
        return True
    return not torch.version.hip and torch.cuda.get_device_capability(device) >= (major, minor)
