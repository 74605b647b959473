"""Flags for what torch was built with and which devices it finds. None initialises a device."""

import re

import torch

from devtest.devices.device_type import Accelerator
from devtest.devices.registry import privateuse1_name
from devtest.torch_names.modes import switch


def _release(version: str | None) -> tuple[int, ...]:
    """Return ``(6, 4, 43482)`` for ``"6.4.43482-0f2d60242"``, and ``(0, 0)`` for None."""
    return tuple(map(int, re.findall(r"\d+", (version or "0.0").partition("-")[0])))


CUDA_RELEASE = _release(torch.version.cuda)
ROCM_RELEASE = _release(torch.version.hip)
ROCM_VERSION = ROCM_RELEASE[:2]

TEST_ACL = bool(
    torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_acl_supported()
)
TEST_MKL = bool(torch.backends.mkl.is_available())
TEST_WITH_ROCM = switch("PYTORCH_TEST_WITH_ROCM", if_unset=torch.version.hip is not None)

TEST_CUDA = Accelerator("cuda").is_available()
TEST_HPU = Accelerator("hpu").is_available()
TEST_MPS = Accelerator("mps").is_available()
TEST_XPU = Accelerator("xpu").is_available()
TEST_MULTIGPU = TEST_CUDA and torch.cuda.device_count() > 1
TEST_PRIVATEUSE1 = Accelerator(privateuse1_name()).is_available()
