"""Flags for what the GPU can do. Asking initialises CUDA, so each waits until it is used."""

from collections.abc import Iterable

import torch

from devtest._base import settings
from devtest.torch_names.backends import ROCM_VERSION, TEST_CUDA, TEST_WITH_ROCM, TEST_XPU
from devtest.torch_names.deferred import Deferred
from devtest.torch_names.platforms import IS_WINDOWS

MI200_ARCH = ("gfx90a",)
MI300_ARCH = ("gfx942",)
MI350_ARCH = ("gfx950",)
NAVI3_ARCH = ("gfx1100", "gfx1101")
NAVI4_ARCH = ("gfx1200", "gfx1201")
NAVI_ARCH = ("gfx1030", *NAVI3_ARCH, *NAVI4_ARCH)

_ATTENTION_ARCH = (*MI200_ARCH, *MI300_ARCH, *MI350_ARCH, "gfx1100", "gfx1201")
_EXPERIMENTAL_ATTENTION_ARCH = ("gfx1101", "gfx1102", "gfx1150", "gfx1151", "gfx1200")
_FP8_SINCE_ROCM = {"gfx94": (0, 0), "gfx120": (6, 3), "gfx95": (6, 5)}


def isRocmArchAnyOf(arch: str | Iterable[str]) -> bool:
    """Say whether the first GPU is AMD's, with an architecture that starts with one of ``arch``."""
    if not (TEST_CUDA and torch.version.hip):
        return False
    name: str = torch.cuda.get_device_properties(0).gcnArchName
    return name.startswith(arch if isinstance(arch, str) else tuple(arch))


def _capability() -> tuple[int, int]:
    return torch.cuda.get_device_capability() if TEST_CUDA else (0, 0)


SM53OrLater = Deferred(lambda: _capability() >= (5, 3))
SM60OrLater = Deferred(lambda: _capability() >= (6, 0))
SM70OrLater = Deferred(lambda: _capability() >= (7, 0))
SM75OrLater = Deferred(lambda: _capability() >= (7, 5))
SM80OrLater = Deferred(lambda: _capability() >= (8, 0))
SM89OrLater = Deferred(lambda: _capability() >= (8, 9))
SM90OrLater = Deferred(lambda: _capability() >= (9, 0))
SM100OrLater = Deferred(lambda: _capability() >= (10, 0))
SM120OrLater = Deferred(lambda: _capability() >= (12, 0))
IS_SM89 = Deferred(lambda: _capability() == (8, 9))
IS_SM90 = Deferred(lambda: _capability() == (9, 0))
IS_SM100 = Deferred(lambda: _capability() == (10, 0))

# On ROCm, these two speak of MIOpen.
TEST_CUDNN = Deferred(lambda: TEST_CUDA and torch.backends.cudnn.is_available())
TEST_CUDNN_VERSION = Deferred(lambda: (TEST_CUDNN and torch.backends.cudnn.version()) or 0)


def _attention(*, on_nvidia: object) -> object:
    if not TEST_WITH_ROCM:
        return on_nvidia if TEST_CUDA else TEST_XPU
    experimental = settings.text("TORCH_ROCM_AOTRITON_ENABLE_EXPERIMENTAL") not in ("", "0")
    return isRocmArchAnyOf(_ATTENTION_ARCH + (_EXPERIMENTAL_ATTENTION_ARCH if experimental else ()))


def _bf16() -> object:
    return SM80OrLater if torch.version.cuda else bool(torch.version.hip) or TEST_XPU


def _fp8() -> object:
    if not TEST_CUDA:
        return True  # The CPU and XPU kernels take float8.
    if torch.version.hip:
        return isRocmArchAnyOf(
            arch for arch, since in _FP8_SINCE_ROCM.items() if since <= ROCM_VERSION
        )
    return SM89OrLater


def _fp8_sparse() -> object:
    if torch.version.hip:
        return isRocmArchAnyOf(MI350_ARCH)
    return SM89OrLater and (torch.backends.cusparselt.version() or 0) >= 602


def _mx_gemm() -> object:
    if torch.version.hip:
        return ROCM_VERSION >= (7, 0) and isRocmArchAnyOf(MI350_ARCH)
    return SM100OrLater


PLATFORM_SUPPORTS_BF16 = Deferred(_bf16)
PLATFORM_SUPPORTS_FP8 = Deferred(_fp8)
PLATFORM_SUPPORTS_FP8_SPARSE = Deferred(_fp8_sparse)
PLATFORM_SUPPORTS_MX_GEMM = Deferred(_mx_gemm)
PLATFORM_SUPPORTS_FLASH_ATTENTION = Deferred(
    lambda: _attention(on_nvidia=not IS_WINDOWS and SM80OrLater)
)
PLATFORM_SUPPORTS_MEM_EFF_ATTENTION = Deferred(lambda: _attention(on_nvidia=True))
PLATFORM_SUPPORTS_CUDNN_ATTENTION = Deferred(
    lambda: not TEST_WITH_ROCM and SM80OrLater and TEST_CUDNN_VERSION >= 90000
)
# The memory-efficient kernel runs wherever one of the other two does.
PLATFORM_SUPPORTS_FUSED_ATTENTION = PLATFORM_SUPPORTS_MEM_EFF_ATTENTION
