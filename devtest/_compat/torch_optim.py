"""The private APIs of torch that say which forms of an optimizer a device has."""

from torch.optim import optimizer
from torch.utils import _foreach_utils


def has_foreach_kernels(device_type: str) -> bool:
    """Return whether a device has kernels for lists of tensors. Others loop over the list."""
    return device_type in _foreach_utils._get_foreach_kernels_supported_devices()


def supports_capturable(device_type: str) -> bool:
    return device_type in optimizer._get_capturable_supported_devices()


def may_have_fused_kernels(device_type: str) -> bool:
    """Return whether torch lets an optimizer on a device be constructed with ``fused=True``."""
    return device_type in _foreach_utils._get_fused_kernels_supported_devices()
