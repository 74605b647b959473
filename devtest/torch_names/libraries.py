"""Skips for the CPU or the CUDA variants of a test that needs a library, such as LAPACK."""

from collections.abc import Sequence

import torch

from devtest.core.marks import Decorator, decorator_factory
from devtest.core.skipping import skipCPUIf, skipCUDAIf
from devtest.torch_names.backends import CUDA_RELEASE, TEST_MKL, TEST_WITH_ROCM
from devtest.torch_names.gpus import TEST_CUDNN, TEST_CUDNN_VERSION
from devtest.torch_names.platforms import IS_WINDOWS
from devtest.torch_names.skips import is_rocm_before, named_skip


def _needs_on_cpu(library: str, present: object) -> Decorator:
    return named_skip(not present, f"torch was built without {library}", skipCPUIf)


skipCPUIfNoFFT = _needs_on_cpu("FFT support", torch._C.has_spectral)
skipCPUIfNoLapack = _needs_on_cpu("LAPACK", torch._C.has_lapack)
skipCPUIfNoMkl = _needs_on_cpu("MKL", TEST_MKL)
skipCPUIfNoMklSparse = _needs_on_cpu("sparse MKL", TEST_MKL and not IS_WINDOWS)
skipCPUIfNoMkldnn = _needs_on_cpu("oneDNN", torch.backends.mkldnn.is_available())

skipCUDAIfNoCudnn = named_skip(lambda: not TEST_CUDNN, "needs cuDNN", skipCUDAIf)
skipCUDAIfNoMagma = named_skip(lambda: not torch.cuda.has_magma, "needs MAGMA", skipCUDAIf)
# Every CUDA build has cuSOLVER, and every ROCm build hipSOLVER.
skipCUDAIfNoCusolver = named_skip(not torch.backends.cuda.is_built(), "needs cuSOLVER", skipCUDAIf)
skipCUDAIfNoMagmaAndNoCusolver = named_skip(
    lambda: TEST_WITH_ROCM and not torch.cuda.has_magma, "needs MAGMA or cuSOLVER", skipCUDAIf
)
skipCUDAIfRocm = named_skip(TEST_WITH_ROCM, "does not work on ROCm", skipCUDAIf)
skipCUDAIfNotRocm = named_skip(not TEST_WITH_ROCM, "needs ROCm", skipCUDAIf)
skipCUDAIfMiopen = named_skip(bool(torch.version.hip), "does not work with MIOpen", skipCUDAIf)
skipCUDAIfNoMiopen = named_skip(
    lambda: not (torch.version.hip and TEST_CUDNN), "needs MIOpen", skipCUDAIf
)


@decorator_factory
def skipCUDAIfCudnnVersionLessThan(version: int = 0) -> Decorator:
    """Skip the CUDA variants without cuDNN, or with one older than ``version``, such as 90100."""
    return skipCUDAIf(
        lambda: not TEST_CUDNN or version > TEST_CUDNN_VERSION, f"needs cuDNN {version} or later"
    )


@decorator_factory
def skipCUDAIfVersionLessThan(versions: Sequence[int]) -> Decorator:
    """Skip the CUDA variants on a toolkit older than ``versions``, such as ``(12, 8)``."""
    too_old = bool(torch.version.cuda) and tuple(versions) > CUDA_RELEASE
    return skipCUDAIf(too_old, f"needs CUDA {versions} or later")


@decorator_factory
def skipCUDAIfRocmVersionLessThan(version: Sequence[int] | None = None) -> Decorator:
    """Skip the CUDA variants except on ROCm ``version`` or later. NVIDIA's GPUs skip too."""
    lacking = not TEST_WITH_ROCM or is_rocm_before(version)
    return skipCUDAIf(lacking, f"needs ROCm {version} or later")
