"""The base that every class generated for a device has."""

import functools
from typing import ClassVar

import torch

from devtest.core.base import TestCase
from devtest.devices.device_type import DeviceType
from devtest.devices.registry import devices_of


class DeviceTypeTestBase(TestCase):
    device_type: ClassVar[str]
    """The name of the class's device type, such as ``"cuda"``."""
    _backend: ClassVar[DeviceType]

    @classmethod
    def get_primary_device(cls) -> str:
        """Return the device that tests get as ``device``, such as ``"cuda:0"``."""
        return cls.get_all_devices()[0]

    @classmethod
    def get_all_devices(cls) -> list[str]:
        """Return every device of this type, the primary one first."""
        return devices_of(cls._backend)

    def has_cudnn(self) -> bool:
        return self.device_type == "cuda" and bool(torch.backends.cudnn.is_available())

    @property
    def no_cudnn(self) -> bool:
        """For ``skipCUDAIf("no_cudnn", reason)``."""
        return not self.has_cudnn()

    @property
    def no_magma(self) -> bool:
        """For ``skipCUDAIf("no_magma", reason)``."""
        return not torch.cuda.has_magma

    @classmethod
    def distributed_backend(cls) -> str:
        """Return the usual ``torch.distributed`` back end of this device type."""
        return torch.distributed.get_default_backend_for_device(cls.device_type)


@functools.cache
def base_for(device_type: DeviceType) -> type[DeviceTypeTestBase]:
    """Return the base class of one device type, such as ``CPUTestBase``."""
    members = {"device_type": device_type.name, "_backend": device_type, "__module__": __name__}
    return type(f"{device_type.name.upper()}TestBase", (DeviceTypeTestBase,), members)
