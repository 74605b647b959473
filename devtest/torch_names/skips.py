"""Skips and expected failures that depend on the machine and on how torch was built.

Most are unittest's own, so they work on the methods, classes and helper functions of any suite.
``skipCPUIf...`` and ``skipCUDAIf...`` are marks, which skip only one device's variants of a test.
"""

import sys
import unittest
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import torch

from devtest._compat import torch_state
from devtest.core.marks import (
    Decorate,
    Decorator,
    Function,
    Misuse,
    copy_function,
    decorator_factory,
)
from devtest.core.skipping import expectedFailureMPS, skipCPUIf, skipCUDAIf
from devtest.errors import UsageError, suggestion
from devtest.torch_names import device_flags, host_flags
from devtest.torch_names.device_flags import TEST_CUDNN, TEST_WITH_ROCM, isRocmArchAnyOf

Class = TypeVar("Class", bound=type)

_NEEDS_NHWC = "needs PYTORCH_MIOPEN_SUGGEST_NHWC=1"


def named_skip(applies: object, reason: str, device: str | None = None) -> Function:
    """Make a skip for every test, or for the variants of a ``device``: "CPU" or "CUDA"."""
    skip_if: Any = {None: unittest.skipIf, "CPU": skipCPUIf, "CUDA": skipCUDAIf}[device]

    def skip(func: object = None, condition: object = applies, *, msg: str = reason) -> Any:
        if func is None or isinstance(func, str):
            return skip_if(condition, func or msg)
        if not callable(func):
            return Misuse(f"gives a skip {func!r} as its reason.\nPass a string, or nothing.")
        return skip_if(condition, msg)(func)

    tests = f"the {device} variants of a test" if device else "a test"
    skip.__doc__ = f"""Skip {tests} on a machine where this reason applies: "{reason}".

    Write it as ``@skip``, ``@skip()``, ``@skip("reason")`` or ``@skip(msg="reason")``.

    Args:
        func: The test or class to decorate, or a reason in place of the default.
        condition: Whether to skip, in place of the check of the machine.
        msg: The reason to report.
    """
    return skip


def _named_xfail(applies: object, where: str) -> Function:
    def xfail(test: Any) -> Any:
        return unittest.expectedFailure(test) if applies else test

    xfail.__doc__ = f"""Expect the test to fail {where}. Passing there counts as a failure.

    Args:
        test: The test method or class to decorate.
    """
    return xfail


skipIfWindows = named_skip(host_flags.IS_WINDOWS, "does not work on Windows")
skipIfRocm = named_skip(TEST_WITH_ROCM, "does not work on ROCm")
runOnRocm = named_skip(not TEST_WITH_ROCM, "needs ROCm")
skipIfHpu = named_skip(device_flags.TEST_HPU, "does not work with an HPU")
skipIfXpu = named_skip(device_flags.TEST_XPU, "does not work with an XPU")
skipIfNoXPU = named_skip(not device_flags.TEST_XPU, "needs an XPU")
requires_cuda = named_skip(not device_flags.TEST_CUDA, "needs CUDA")
skipIfNoLapack = named_skip(not torch_state.has_lapack(), "torch was built without LAPACK")
skipIfNoDill = named_skip(not host_flags.TEST_DILL, "needs dill")
skipIfNoSciPy = named_skip(not host_flags.TEST_SCIPY, "needs SciPy")
skipIfCrossRef = named_skip(host_flags.TEST_WITH_CROSSREF, "does not work under crossref")
skipIfTorchDynamo = named_skip(host_flags.TEST_WITH_TORCHDYNAMO, "does not work under dynamo")
skipIfTorchInductor = named_skip(host_flags.TEST_WITH_TORCHINDUCTOR, "does not work under inductor")
skipIfNNModuleInlined = named_skip(True, "does not work now that dynamo inlines modules")
skipIfNotMiopenSuggestNHWC = named_skip(not host_flags.TEST_WITH_MIOPEN_SUGGEST_NHWC, _NEEDS_NHWC)
skipRocmIfTorchInductor = named_skip(
    TEST_WITH_ROCM and host_flags.TEST_WITH_TORCHINDUCTOR,
    "does not work under inductor on ROCm",
)


def _is_rocm_before(version: Sequence[int] | None) -> bool:
    """Return whether this is a ROCm older than ``version``. Every ROCm is older than None."""
    return TEST_WITH_ROCM and (version is None or tuple(version) > device_flags.ROCM_RELEASE)


@decorator_factory
def skipIfRocmVersionLessThan(version: Sequence[int] | None = None) -> Decorator:
    """Skip on a ROCm that is too old. Without ROCm, the test runs.

    Args:
        version: The oldest release that will do, such as ``(6, 4)``. None skips on every ROCm.
    """
    return unittest.skipIf(_is_rocm_before(version), f"needs ROCm {version} or later")


@decorator_factory
def skipIfRocmArch(arch: str | Sequence[str]) -> Decorator:
    """Skip on some architectures of AMD GPU.

    Args:
        arch: One or more prefixes of architecture names, such as ``"gfx94"`` or ``MI300_ARCH``.
    """
    return unittest.skipIf(isRocmArchAnyOf(arch), f"does not work on {arch}")


@decorator_factory
def runOnRocmArch(arch: str | Sequence[str]) -> Decorator:
    """On ROCm, skip unless the GPU has one of some architectures. Without ROCm, the test runs.

    Args:
        arch: One or more prefixes of architecture names, such as ``"gfx94"`` or ``MI300_ARCH``.
    """
    return unittest.skipIf(TEST_WITH_ROCM and not isRocmArchAnyOf(arch), f"needs {arch}")


@decorator_factory
def skip_but_pass_in_sandcastle(reason: str) -> Decorator:
    """Skip a test. Despite the name, it is always reported as skipped.

    Args:
        reason: The reason to report.
    """
    return unittest.skip(reason)


@decorator_factory
def skip_but_pass_in_sandcastle_if(condition: object, reason: str) -> Decorator:
    """Skip a test if ``condition`` is true. Despite the name, it is reported as skipped.

    Args:
        condition: Whether to skip.
        reason: The reason to report.
    """
    return unittest.skipIf(condition, reason)


@unittest.skip("derives from NoTest")
class NoTest(unittest.TestCase):
    """A base class whose tests are all skipped, for ``if not TEST_CUDA: TestCase = NoTest``.

    Args:
        methodName: The test method to run, as for ``unittest.TestCase``.
    """


@decorator_factory
def xfailIf(condition: object) -> Decorator:
    """Expect the test to fail if ``condition`` is true. Passing then counts as a failure.

    Args:
        condition: Whether a failure is expected.
    """
    return unittest.expectedFailure if condition else lambda test: test


def xfailIfLinux(test_item: Any) -> Any:
    """Expect the test to fail on Linux, except with ROCm. Passing then counts as a failure.

    Args:
        test_item: The test or the class to decorate.
    """
    applies = host_flags.IS_LINUX and not (TEST_WITH_ROCM or host_flags.IS_FBCODE)
    return xfailIf(applies)(test_item)


xfailIfWindows = _named_xfail(host_flags.IS_WINDOWS, "on Windows")
xfailIfS390X = _named_xfail(host_flags.IS_S390X, "on s390x")
xfailIfROCm = _named_xfail(torch.version.hip, "on ROCm")
xfailIfTorchDynamo = _named_xfail(host_flags.TEST_WITH_TORCHDYNAMO, "under dynamo")
xfailIfPy312Plus = _named_xfail(sys.version_info >= (3, 12), "on Python 3.12 and later")
xfailIfDistributedNotSupported = _named_xfail(
    host_flags.IS_MACOS or host_flags.IS_JETSON, "on macOS and on a Jetson"
)

# These ask the GPU when they decorate a test. An AMD GPU reports a compute capability too.
xfailIfSM89 = _named_xfail(device_flags.IS_SM89, "on compute capability 8.9")
xfailIfSM89PreCUDA13 = _named_xfail(
    device_flags.CUDA_RELEASE < (13, 0) and device_flags.IS_SM89,
    "on compute capability 8.9 before CUDA 13",
)
xfailIfSM90 = _named_xfail(device_flags.IS_SM90, "on compute capability 9.0")
xfailIfSM12X = _named_xfail(device_flags.IS_SM12X, "on compute capability 12.x")
xfailIfSM100OrLater = _named_xfail(
    not TEST_WITH_ROCM and device_flags.SM100OrLater, "on NVIDIA's compute capability 10.0 and up"
)
xfailIfSM120OrLater = _named_xfail(
    not TEST_WITH_ROCM and device_flags.SM120OrLater, "on NVIDIA's compute capability 12.0 and up"
)


def xfailCUDAIfSM89OrLaterOnWindows(test_fn: Any) -> Any:
    """Expect a test to fail on Windows with compute capability 8.9 and up.

    The variants of a template for other device types are not affected.

    Args:
        test_fn: The test method to decorate. One that takes no device counts as a CUDA test.
    """
    if not (host_flags.IS_WINDOWS and device_flags.SM89OrLater):
        return test_fn
    on_cuda = Decorate(unittest.expectedFailure, lambda test: test.device_type in (None, "cuda"))
    return on_cuda(test_fn)


def expectedFailureMPSPre14(fn: Any) -> Any:
    """Expect the MPS variants of a test to fail before macOS 14.

    Args:
        fn: The test method to decorate.
    """
    return expectedFailureMPS(fn) if 0 < host_flags.MACOS_VERSION < 14 else fn


@decorator_factory
def xfail_inherited_tests(tests: Iterable[str]) -> Callable[[Class], Class]:
    """Expect some tests to fail in the decorated class, but not in its bases.

    Args:
        tests: The names of the test methods. A name that the class lacks is a ``UsageError``.
    """

    def decorate(cls: Class) -> Class:
        for name in tests:
            if not hasattr(cls, name):
                raise UsageError(
                    f"@xfail_inherited_tests names {name!r}, which {cls.__name__} does not have."
                    + suggestion(name, dir(cls))
                )
            setattr(cls, name, unittest.expectedFailure(copy_function(getattr(cls, name))))
        return cls

    return decorate


def _needs_on_cpu(library: str, present: object) -> Decorator:
    return named_skip(not present, f"torch was built without {library}", "CPU")


skipCPUIfNoFFT = _needs_on_cpu("FFT support", torch_state.has_fft())
skipCPUIfNoLapack = _needs_on_cpu("LAPACK", torch_state.has_lapack())
skipCPUIfNoMkl = _needs_on_cpu("MKL", device_flags.TEST_MKL)
skipCPUIfNoMklSparse = _needs_on_cpu(
    "sparse MKL", device_flags.TEST_MKL and not host_flags.IS_WINDOWS
)
skipCPUIfNoMkldnn = _needs_on_cpu("oneDNN", torch.backends.mkldnn.is_available())

skipCUDAIfNoCudnn = named_skip(lambda: not TEST_CUDNN, "needs cuDNN", "CUDA")
skipCUDAIfNoMagma = named_skip(lambda: not torch.cuda.has_magma, "needs MAGMA", "CUDA")
# Every CUDA build has cuSOLVER, and every ROCm build hipSOLVER.
skipCUDAIfNoCusolver = named_skip(not torch.backends.cuda.is_built(), "needs cuSOLVER", "CUDA")
skipCUDAIfNoMagmaAndNoCusolver = named_skip(
    lambda: TEST_WITH_ROCM and not torch.cuda.has_magma, "needs MAGMA or cuSOLVER", "CUDA"
)
skipCUDAIfRocm = named_skip(TEST_WITH_ROCM, "does not work on ROCm", "CUDA")
skipCUDAIfNotRocm = named_skip(not TEST_WITH_ROCM, "needs ROCm", "CUDA")
skipCUDAIfMiopen = named_skip(bool(torch.version.hip), "does not work with MIOpen", "CUDA")
skipCUDAIfNoMiopen = named_skip(
    lambda: not (torch.version.hip and TEST_CUDNN), "needs MIOpen", "CUDA"
)
skipCUDAIfNotMiopenSuggestNHWC = named_skip(
    not host_flags.TEST_WITH_MIOPEN_SUGGEST_NHWC, _NEEDS_NHWC, "CUDA"
)
skipCUDAIfNoSparseGeneric = named_skip(
    not (device_flags.TEST_CUSPARSE_GENERIC or device_flags.TEST_HIPSPARSE_GENERIC),
    "needs the generic API of cuSPARSE or hipSPARSE",
    "CUDA",
)


@decorator_factory
def skipCUDAIfCudnnVersionLessThan(version: int = 0) -> Decorator:
    """Skip the CUDA variants of a test if cuDNN is missing or too old.

    Args:
        version: The oldest release that will do, such as 90100.
    """
    return skipCUDAIf(
        lambda: not TEST_CUDNN or version > device_flags.TEST_CUDNN_VERSION,
        f"needs cuDNN {version} or later",
    )


@decorator_factory
def skipCUDAIfVersionLessThan(versions: Sequence[int]) -> Decorator:
    """Skip the CUDA variants of a test if torch was built with too old a CUDA toolkit.

    Args:
        versions: The oldest release that will do, such as ``(12, 8)``.
    """
    too_old = bool(torch.version.cuda) and tuple(versions) > device_flags.CUDA_RELEASE
    return skipCUDAIf(too_old, f"needs CUDA {versions} or later")


@decorator_factory
def skipCUDAIfRocmVersionLessThan(version: Sequence[int] | None = None) -> Decorator:
    """Skip the CUDA variants of a test except on a recent ROCm. They skip on NVIDIA GPUs too.

    Args:
        version: The oldest release that will do, such as ``(6, 4)``. None always skips.
    """
    is_missing = not TEST_WITH_ROCM or _is_rocm_before(version)
    return skipCUDAIf(is_missing, f"needs ROCm {version} or later")
