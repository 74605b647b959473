"""Flags for what torch was built with, which devices it finds, and what the GPU supports.

Importing them initializes no device. Those that must ask the GPU are evaluated on first use.
"""

import functools
import operator
import re
from collections.abc import Callable, Iterable
from typing import Any

import torch

from devtest._base import settings
from devtest._compat import torch_state
from devtest.devices.device_type import Accelerator
from devtest.torch_names.host_flags import IS_WINDOWS, TEST_SKIP_CUDAGRAPH, flag_or_default


def _forward(operation: Callable[..., Any]) -> Callable[..., Any]:
    return lambda self, *others: operation(self.value, *others)


class LazyFlag:
    """A value that ``compute()`` gives on first use.

    It works in conditions, comparisons, ``&``, ``|`` and text. Where a real ``bool`` is required,
    as by torch's functions, write ``bool(flag)``.
    """

    def __init__(self, compute: Callable[[], object]) -> None:
        self._compute = compute

    @functools.cached_property
    def value(self) -> object:
        found = self._compute()
        return found.value if isinstance(found, LazyFlag) else found

    __bool__ = _forward(bool)
    __index__ = _forward(int)
    __hash__ = _forward(hash)
    __repr__ = _forward(repr)
    __format__ = _forward(format)
    __eq__ = _forward(operator.eq)
    __lt__ = _forward(operator.lt)
    __le__ = _forward(operator.le)
    __gt__ = _forward(operator.gt)
    __ge__ = _forward(operator.ge)
    __and__ = __rand__ = _forward(operator.and_)
    __or__ = __ror__ = _forward(operator.or_)
    __floordiv__ = _forward(operator.floordiv)


def _parse_version(version: str | None) -> tuple[int, ...]:
    """Return ``(6, 4, 43482)`` for ``"6.4.43482-0f2d60242"``, and ``(0, 0)`` for None."""
    return tuple(map(int, re.findall(r"\d+", (version or "0.0").partition("-")[0])))


CUDA_RELEASE = _parse_version(torch.version.cuda)
ROCM_RELEASE = _parse_version(torch.version.hip)
ROCM_VERSION = ROCM_RELEASE[:2]

TEST_ACL = torch_state.has_arm_compute_library()
TEST_MKL = bool(torch.backends.mkl.is_available())
TEST_WITH_ROCM = flag_or_default("PYTORCH_TEST_WITH_ROCM", default=torch.version.hip is not None)

TEST_CUDA = Accelerator("cuda").is_available()
TEST_HPU = Accelerator("hpu").is_available()
TEST_MPS = Accelerator("mps").is_available()
TEST_XPU = Accelerator("xpu").is_available()
TEST_MULTIGPU = TEST_CUDA and torch.cuda.device_count() > 1
CUDA_DEVICE = torch.device("cuda:0") if TEST_CUDA else None
TEST_CUSPARSE_GENERIC = not TEST_WITH_ROCM
TEST_HIPSPARSE_GENERIC = TEST_WITH_ROCM and torch.version.hip is not None
TEST_PRIVATEUSE1 = Accelerator(torch_state.privateuse1_name()).is_available()
TEST_CUDA_CUDSS = TEST_CUDA and torch.version.cuda is not None
TEST_CUDA_GRAPH = TEST_CUDA and not TEST_SKIP_CUDAGRAPH
TEST_ACCELERATOR = LazyFlag(lambda: torch.accelerator.is_available())
TEST_MULTIACCELERATOR = LazyFlag(lambda: torch.accelerator.device_count() > 1)
custom_device_mod = getattr(torch, torch_state.privateuse1_name(), None)


def _get_torch_cuda_version() -> tuple[int, ...]:
    """Return the CUDA release that torch was built with, such as ``(12, 8)``, or ``(0, 0)``."""
    return CUDA_RELEASE


def _get_torch_rocm_version() -> tuple[int, ...]:
    """Return the ROCm release that is being tested, such as ``(6, 4, 43482)``, or ``(0, 0)``."""
    return ROCM_RELEASE if TEST_WITH_ROCM else (0, 0)


MI200_ARCH = ("gfx90a",)
MI300_ARCH = ("gfx942",)
MI350_ARCH = ("gfx950",)
NAVI3_ARCH = ("gfx1100", "gfx1101")
NAVI4_ARCH = ("gfx1200", "gfx1201")
NAVI_ARCH = ("gfx1030", *NAVI3_ARCH, *NAVI4_ARCH)

_ATTENTION_ARCH = (*MI200_ARCH, *MI300_ARCH, *MI350_ARCH, "gfx1100", "gfx1201")
_EXPERIMENTAL_ATTENTION_ARCH = ("gfx1101", "gfx1102", "gfx1150", "gfx1151", "gfx1200")
# The PCI device IDs of Intel's Battlemage GPUs, the first of the Xe2 architecture.
_XE2_DEVICES = {0xE202, *range(0xE20B, 0xE20E), *range(0xE210, 0xE213), 0xE215, 0xE216}
_XE2_DEVICES.update(range(0xE220, 0xE224))
_FP8_SINCE_ROCM = {"gfx94": (0, 0), "gfx120": (6, 3), "gfx95": (6, 5)}


def isRocmArchAnyOf(arch: str | Iterable[str]) -> bool:
    """Return whether the first GPU is an AMD GPU with one of the given architectures.

    Args:
        arch: One or more prefixes of architecture names, such as ``"gfx94"`` or ``MI300_ARCH``.
    """
    if not (TEST_CUDA and torch.version.hip):
        return False
    name: str = torch.cuda.get_device_properties(0).gcnArchName
    return name.startswith(arch if isinstance(arch, str) else tuple(arch))


def _capability() -> tuple[int, int]:
    return torch.cuda.get_device_capability() if TEST_CUDA else (0, 0)


SM53OrLater = LazyFlag(lambda: _capability() >= (5, 3))
SM60OrLater = LazyFlag(lambda: _capability() >= (6, 0))
SM70OrLater = LazyFlag(lambda: _capability() >= (7, 0))
SM75OrLater = LazyFlag(lambda: _capability() >= (7, 5))
SM80OrLater = LazyFlag(lambda: _capability() >= (8, 0))
SM89OrLater = LazyFlag(lambda: _capability() >= (8, 9))
SM90OrLater = LazyFlag(lambda: _capability() >= (9, 0))
SM100OrLater = LazyFlag(lambda: _capability() >= (10, 0))
SM120OrLater = LazyFlag(lambda: _capability() >= (12, 0))
IS_SM89 = LazyFlag(lambda: _capability() == (8, 9))
IS_SM90 = LazyFlag(lambda: _capability() == (9, 0))
IS_SM100 = LazyFlag(lambda: _capability() == (10, 0))
IS_SM10X = LazyFlag(lambda: _capability()[0] == 10)
IS_SM12X = LazyFlag(lambda: _capability()[0] == 12)
# CUDA 13 gave Jetson Thor a new compute capability.
IS_THOR = LazyFlag(
    lambda: (
        not torch.version.hip and _capability() == ((11, 0) if CUDA_RELEASE >= (13,) else (10, 1))
    )
)

# On ROCm, these two describe MIOpen.
TEST_CUDNN = LazyFlag(lambda: TEST_CUDA and torch.backends.cudnn.is_available())
TEST_CUDNN_VERSION = LazyFlag(lambda: (TEST_CUDNN and torch.backends.cudnn.version()) or 0)


def _supports_attention(*, on_nvidia: object) -> object:
    if not TEST_WITH_ROCM:
        return on_nvidia if TEST_CUDA else TEST_XPU
    experimental = settings.env_text("TORCH_ROCM_AOTRITON_ENABLE_EXPERIMENTAL") not in ("", "0")
    return isRocmArchAnyOf(_ATTENTION_ARCH + (_EXPERIMENTAL_ATTENTION_ARCH if experimental else ()))


def _supports_bf16() -> object:
    return SM80OrLater if torch.version.cuda else bool(torch.version.hip) or TEST_XPU


def _supports_fp8() -> object:
    if not TEST_CUDA:
        return True  # The CPU and XPU kernels take float8.
    if torch.version.hip:
        return isRocmArchAnyOf(
            arch for arch, since in _FP8_SINCE_ROCM.items() if since <= ROCM_VERSION
        )
    return SM89OrLater


def _supports_fp8_sparse() -> object:
    if torch.version.hip:
        return isRocmArchAnyOf(MI350_ARCH)
    return SM89OrLater and (torch.backends.cusparselt.version() or 0) >= 602


def _has_mslk() -> bool:
    """Return whether torch was built with MSLK, a library of GPU kernels."""
    return "USE_MSLK" in torch.__config__.show()


def _supports_fp8_grouped_gemm() -> object:
    if torch.version.hip:
        return _has_mslk() and isRocmArchAnyOf(MI300_ARCH + MI350_ARCH)
    return _capability()[0] == 9


def _supports_mx_gemm() -> object:
    if torch.version.hip:
        return ROCM_VERSION >= (7, 0) and isRocmArchAnyOf(MI350_ARCH)
    return SM100OrLater


PLATFORM_SUPPORTS_BF16 = LazyFlag(_supports_bf16)
PLATFORM_SUPPORTS_BF16_ATOMICS = LazyFlag(
    lambda: SM80OrLater if torch.version.cuda else ROCM_VERSION >= (8, 0)
)
PLATFORM_SUPPORTS_HALF_ATOMICS = not torch.version.hip or ROCM_VERSION >= (8, 0)
PLATFORM_SUPPORTS_FUSED_SDPA = TEST_CUDA and not TEST_WITH_ROCM
PLATFORM_SUPPORTS_FP8 = LazyFlag(_supports_fp8)
PLATFORM_SUPPORTS_FP8_GROUPED_GEMM = LazyFlag(_supports_fp8_grouped_gemm)
PLATFORM_SUPPORTS_MXFP8_GROUPED_GEMM = LazyFlag(
    lambda: not torch.version.hip and IS_SM100 and _has_mslk()
)
PLATFORM_SUPPORTS_FP8_SPARSE = LazyFlag(_supports_fp8_sparse)
PLATFORM_SUPPORTS_MX_GEMM = LazyFlag(_supports_mx_gemm)
PLATFORM_SUPPORTS_FLASH_ATTENTION = LazyFlag(
    lambda: _supports_attention(on_nvidia=not IS_WINDOWS and SM80OrLater)
)
PLATFORM_SUPPORTS_FLASH_ATTENTION_XPU = LazyFlag(
    lambda: (
        TEST_XPU
        and not IS_WINDOWS
        and torch.xpu.get_device_capability()["device_id"] in _XE2_DEVICES
    )
)
PLATFORM_SUPPORTS_MEM_EFF_ATTENTION = LazyFlag(lambda: _supports_attention(on_nvidia=True))
PLATFORM_SUPPORTS_CUDNN_ATTENTION = LazyFlag(
    lambda: not TEST_WITH_ROCM and SM80OrLater and TEST_CUDNN_VERSION >= 90000
)
# The memory-efficient kernel runs wherever one of the other two does.
PLATFORM_SUPPORTS_FUSED_ATTENTION = PLATFORM_SUPPORTS_MEM_EFF_ATTENTION
