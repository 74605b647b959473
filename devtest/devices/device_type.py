"""The interface of a device type, and the types that torch ships."""

import contextlib
import gc
import os
from typing import Any

import torch


class DeviceType:
    """What devtest needs to know about one kind of device.

    Subclass it and set ``name``. Then name the class in an entry point of the group
    ``devtest.devices``, or pass an instance to ``register_device_type``. The defaults describe a
    single synchronous device that is always present.
    """

    name: str

    expectations: str | os.PathLike[str] | None = None
    """The path of the back end's expectations file."""

    def is_available(self) -> bool:
        """Say whether this machine has the device. It must not initialise the device."""
        return True

    def devices(self) -> list[str]:
        """Return the device strings, the primary one first. It must not initialise the device."""
        return [self.name]

    def set_up(self) -> None:
        """Prepare the device. It runs before the ``setUpClass`` of each class on this type."""

    def make_current(self, device: str) -> None:
        """Make ``device`` the one that the bare name of this type stands for."""

    def seed(self, seed: int) -> None:
        """Seed the device's own random generators."""

    def is_initialized(self) -> bool:
        """Say whether this process has used the device, so that it may hold a fault."""
        return True

    def was_used(self) -> bool:
        """Say whether this process is known to have used the device, for ``--device``."""
        can_tell = type(self).is_initialized is not DeviceType.is_initialized
        return can_tell and self.is_initialized()

    def synchronize(self) -> None:
        """Wait for queued work, and raise if the device is poisoned."""

    def free_memory(self, device: str) -> int | None:
        """Return the bytes that a test could allocate on ``device``, or None if unknown."""
        return None

    def memory_allocated(self, device: str) -> int | None:
        """Return the bytes that live tensors hold on ``device``, or None if nobody counts them."""
        return None

    def release_workspaces(self) -> None:
        """Free the scratch memory that libraries keep, which the leak check must not count."""

    def recoverable_errors(self) -> contextlib.AbstractContextManager[None]:
        """Return a context in which bad input raises an error and poisons nothing, if it can."""
        return contextlib.nullcontext()


class Cpu(DeviceType):
    name = "cpu"

    def free_memory(self, device: str) -> int:
        import psutil

        return int(psutil.virtual_memory().available)


class Lazy(DeviceType):
    """torch's lazy tensors, on their TorchScript back end."""

    name = "lazy"
    _started = False

    def set_up(self) -> None:
        import torch._lazy.metrics
        import torch._lazy.ts_backend

        # A second start registers the kernels twice, which torch refuses.
        if not Lazy._started:
            torch._lazy.ts_backend.init()
            Lazy._started = True


class Accelerator(DeviceType):
    """Any back end with a device module such as ``torch.cuda`` or ``torch.npu``."""

    def __init__(self, name: str | None = None) -> None:
        """A subclass may set ``name`` as a class attribute instead."""
        if name is not None:
            self.name = name

    def _call(self, function: str, *args: object, default: Any = None) -> Any:
        """Call into the device module. Vendors' modules implement only part of the interface."""
        found = getattr(getattr(torch, self.name, None), function, None)
        return found(*args) if found else default

    def is_available(self) -> bool:
        return bool(self._call("is_available"))

    def devices(self) -> list[str]:
        # Asking for the current device would create a context.
        primary = self._call("current_device", default=0) if self.is_initialized() else 0
        others = [i for i in range(self._call("device_count", default=1)) if i != primary]
        return [f"{self.name}:{index}" for index in (primary, *others)]

    def make_current(self, device: str) -> None:
        self._call("set_device", _index_of(device))

    def seed(self, seed: int) -> None:
        if self.is_available() and not self._call("_is_in_bad_fork"):
            seeds_all = hasattr(getattr(torch, self.name), "manual_seed_all")
            self._call("manual_seed_all" if seeds_all else "manual_seed", seed)

    def is_initialized(self) -> bool:
        answer = self._call("is_initialized")
        return self.is_available() if answer is None else bool(answer)

    def synchronize(self) -> None:
        self._call("synchronize")

    def free_memory(self, device: str) -> int | None:
        if not self.is_available():
            return 0
        if self.name == "mps":  # It shares the host's memory.
            return Cpu().free_memory("cpu")
        gc.collect()
        self._call("empty_cache")
        free, _total = self._call("mem_get_info", device, default=(None, None))
        return None if free is None else int(free)

    def memory_allocated(self, device: str) -> int | None:
        size = self._call("memory_allocated", _index_of(device))
        if size is None:
            size = self._call("current_allocated_memory")  # MPS's name for it.
        return None if size is None else int(size)

    def release_workspaces(self) -> None:
        if self.name == "cuda" and (
            clear := getattr(torch._C, "_cuda_clearCublasWorkspaces", None)
        ):
            clear()


def _index_of(device: str) -> int:
    return int(device.partition(":")[2] or 0)
