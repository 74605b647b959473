"""The ``DeviceType`` interface, and its implementations for the back ends in torch."""

import contextlib
import gc
import os
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from devtest._compat import torch_state


class DeviceType:
    """What devtest needs to know about one kind of device.

    Subclass it, set ``name``, and override what differs from the defaults, which describe a single
    synchronous device that is always present. Then name the class in an entry point of the group
    ``devtest.devices``, or pass an instance to ``register_device_type``. For a back end that has a
    device module like ``torch.cuda``, start from ``Accelerator``.

    Attributes:
        name: The type's name in lower case. It is used in ``--device``, in ``only_for`` and in the
            names of generated tests.
        expectations: The path of the back end's file of expected failures, skips and tolerances.
        exclusive: Whether each process has a private copy of the devices, as with ``sim``. If so,
            every parallel worker uses the first device. Otherwise the workers are spread over the
            devices. It is unrelated to a GPU's exclusive mode, which admits only one process.

    Example:
        >>> import torch
        >>> from devtest import DeviceType
        >>> class Meta(DeviceType):
        ...     name = "meta"
        ...     opt_in = True
        ...     def memory_allocated(self, device):
        ...         return 0
        >>> torch.ones(2, device=Meta().devices()[0]).is_meta
        True

        After ``register_device_type(Meta())``, a template ``TestFoo`` that is instantiated with
        ``only_for="meta"`` generates ``TestFooMETA``.
    """

    name: str
    expectations: str | os.PathLike[str] | None = None
    exclusive: bool = False

    @property
    def opt_in(self) -> bool:
        """Whether a template gets tests for this type only on request.

        Naming the type in ``only_for`` or ``PYTORCH_TESTING_DEVICE_ONLY_FOR`` requests it, but mps,
        xpu and lazy need a keyword of ``instantiate_device_type_tests``, such as ``allow_mps``.
        This suits a type on which few suites pass. A subclass may set it as a class attribute.
        """
        return self.name in ("mps", "xpu", "mtia", "lazy")

    def is_available(self) -> bool:
        """Return whether this machine has the device. This must not initialize the device."""
        return True

    def devices(self) -> list[str]:
        """Return the device strings, the primary one first. This must not initialize a device."""
        return [self.name]

    def set_up(self) -> None:
        """Prepare the device. This runs before the ``setUpClass`` of each class for this type."""

    def make_current(self, device: str) -> None:
        """Make a device the one that the type's name refers to when it has no index.

        Args:
            device: One of the strings from ``devices``.
        """

    def seed(self, seed: int) -> None:
        """Seed the device's own random number generators.

        Args:
            seed: The running test's seed.
        """

    def save_state(self) -> Any:
        """Return what ``restore_state`` needs, or None for nothing. This runs before each test.

        It must not initialize the device.
        """

    def restore_state(self, state: Any) -> None:
        """Undo a test's changes to settings such as the current device. This runs after each test.

        Args:
            state: The result of ``save_state``.
        """

    def is_initialized(self) -> bool:
        """Return whether this process has initialized the device, which may then hold a fault."""
        return True

    def was_used(self) -> bool:
        """Return whether this process is known to have used the device.

        A run fails if ``--device`` names a type that has no tests and was not used. By default this
        is ``is_initialized()`` if the subclass overrides that, and otherwise False.
        """
        can_tell = type(self).is_initialized is not DeviceType.is_initialized
        return can_tell and self.is_initialized()

    def synchronize(self) -> None:
        """Wait for the work on each device in use. Raise if an error has left one unusable."""

    def free_memory(self, device: str) -> int | None:
        """Return how many bytes a test could allocate, or None if that is unknown.

        Args:
            device: One of the strings from ``devices``.
        """
        return None

    def memory_allocated(self, device: str) -> int | None:
        """Return how many bytes live tensors occupy, or None if that is not tracked.

        Args:
            device: One of the strings from ``devices``.
        """
        return None

    def release_workspaces(self) -> None:
        """Free the scratch memory that libraries keep, which the leak check must not count."""

    def recoverable_errors(self) -> contextlib.AbstractContextManager[None]:
        """Return a context in which invalid input raises an error and leaves the device usable.

        The default context does nothing.
        """
        return contextlib.nullcontext()


class Cpu(DeviceType):
    """The host processor."""

    name = "cpu"

    def free_memory(self, device: str) -> int:
        import psutil

        return int(psutil.virtual_memory().available)


class Lazy(DeviceType):
    """torch's lazy tensors, on their TorchScript back end."""

    name = "lazy"

    def set_up(self) -> None:
        torch_state.start_lazy_backend()


class _AcceleratorState(NamedTuple):
    """The settings that a test may change. The defaults are those of a new process."""

    device: int = 0
    streams: Mapping[int, object] = {}
    """The current stream of each device that was in use. The others have their default stream."""
    sync_debug_mode: int = 0


class Accelerator(DeviceType):
    """A device type that is implemented by a device module, such as ``torch.cuda``.

    Functions that the module lacks are treated as unsupported.

    Args:
        name: The name of the module in ``torch``. A subclass may set it as a class attribute.
    """

    _left_current: frozenset[int] = frozenset()
    """The devices that a test has left as the current one, and so is known to have used."""

    def __init__(self, name: str | None = None) -> None:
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
        if self.is_available() and not torch_state.is_in_bad_fork(self.name):
            seeds_all = hasattr(getattr(torch, self.name), "manual_seed_all")
            self._call("manual_seed_all" if seeds_all else "manual_seed", seed)

    def save_state(self) -> Any:
        if not self.is_initialized():
            return _AcceleratorState()
        return _AcceleratorState(
            self._call("current_device", default=0),
            {index: self._call("current_stream", index) for index in self._indices_in_use()},
            self._call("get_sync_debug_mode", default=0),
        )

    def restore_state(self, state: Any) -> None:
        if not self.is_initialized():
            return
        now = Accelerator.save_state(self)
        if now.device != state.device:
            self._left_current |= {now.device}
        if now.sync_debug_mode != state.sync_debug_mode:
            self._call("set_sync_debug_mode", state.sync_debug_mode)
        for index, stream in now.streams.items():
            wanted = state.streams.get(index) or self._call("default_stream", index)
            if wanted is not None and wanted != stream:
                self._call("set_stream", wanted)  # This also changes the current device.
        if self._call("current_device", default=0) == state.device:
            return
        if self.name == "cuda":
            torch_state.select_cuda_device(state.device)
        else:
            self._call("set_device", state.device)

    def _indices_in_use(self) -> list[int]:
        """Return the devices that this process has initialized. Only CUDA can list them all."""
        if self.name == "cuda":
            return [*filter(torch_state.has_cuda_context, range(self._call("device_count")))]
        return sorted({self._call("current_device", default=0), *self._left_current})

    def is_initialized(self) -> bool:
        answer = self._call("is_initialized")
        return self.is_available() if answer is None else bool(answer)

    def synchronize(self) -> None:
        current = self._call("current_device", default=0)
        for index in self._indices_in_use():
            # The function of a back end with one device, such as MPS, takes no argument.
            self._call("synchronize", *([] if index == current else [index]))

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
        if self.name == "cuda":
            torch_state.clear_cublas_workspaces()


def _index_of(device: str) -> int:
    return int(device.partition(":")[2] or 0)
