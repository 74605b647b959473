"""Skips and expected failures that depend on the machine alone, whatever the test's device.

They are unittest's own, so they work on methods, classes and helper functions of any suite.
"""

import sys
import unittest
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import torch

from devtest.core.marks import Decorator, Function, Misuse, copy_function, decorator_factory
from devtest.errors import UsageError, suggestion
from devtest.torch_names import backends, modes, platforms
from devtest.torch_names.gpus import isRocmArchAnyOf

Class = TypeVar("Class", bound=type)


def named_skip(
    holds: object, reason: str, skip_if: Callable[[Any, str], Decorator] = unittest.skipIf
) -> Function:
    """Make a skip that can be written ``@skip``, ``@skip()``, ``@skip("why")`` or with ``msg=``.

    A ``condition`` given there takes the place of ``holds``.
    """

    def skip(func: object = None, condition: object = holds, *, msg: str = reason) -> Any:
        if func is None or isinstance(func, str):
            return skip_if(condition, func or msg)
        if not callable(func):
            return Misuse(f"gives a skip {func!r} as its reason.\nPass a string, or nothing.")
        return skip_if(condition, msg)(func)

    return skip


skipIfWindows = named_skip(platforms.IS_WINDOWS, "does not work on Windows")
skipIfRocm = named_skip(backends.TEST_WITH_ROCM, "does not work on ROCm")
runOnRocm = named_skip(not backends.TEST_WITH_ROCM, "needs ROCm")
skipIfHpu = named_skip(backends.TEST_HPU, "does not work with an HPU")
skipIfXpu = named_skip(backends.TEST_XPU, "does not work with an XPU")
skipIfNoXPU = named_skip(not backends.TEST_XPU, "needs an XPU")
requires_cuda = named_skip(not backends.TEST_CUDA, "needs CUDA")
skipIfNoLapack = named_skip(not torch._C.has_lapack, "torch was built without LAPACK")
skipIfNoDill = named_skip(not platforms.TEST_DILL, "needs dill")
skipIfNoSciPy = named_skip(not platforms.TEST_SCIPY, "needs SciPy")
skipIfCrossRef = named_skip(modes.TEST_WITH_CROSSREF, "does not work under crossref")
skipIfTorchDynamo = named_skip(modes.TEST_WITH_TORCHDYNAMO, "does not work under dynamo")
skipIfTorchInductor = named_skip(modes.TEST_WITH_TORCHINDUCTOR, "does not work under inductor")
skipRocmIfTorchInductor = named_skip(
    backends.TEST_WITH_ROCM and modes.TEST_WITH_TORCHINDUCTOR,
    "does not work under inductor on ROCm",
)


def is_rocm_before(version: Sequence[int] | None) -> bool:
    """Say whether this is a ROCm older than ``version``. None stands for one yet to come."""
    return backends.TEST_WITH_ROCM and (version is None or tuple(version) > backends.ROCM_RELEASE)


@decorator_factory
def skipIfRocmVersionLessThan(version: Sequence[int] | None = None) -> Decorator:
    """Skip on a ROCm older than ``version``, such as ``(6, 4)``."""
    return unittest.skipIf(is_rocm_before(version), f"needs ROCm {version} or later")


@decorator_factory
def skipIfRocmArch(arch: str | Sequence[str]) -> Decorator:
    """Skip on the AMD architectures in ``arch``, such as ``MI300_ARCH``."""
    return unittest.skipIf(isRocmArchAnyOf(arch), f"does not work on {arch}")


@decorator_factory
def runOnRocmArch(arch: str | Sequence[str]) -> Decorator:
    """On ROCm, skip unless the architecture is in ``arch``. Elsewhere, run."""
    return unittest.skipIf(backends.TEST_WITH_ROCM and not isRocmArchAnyOf(arch), f"needs {arch}")


@decorator_factory
def skip_but_pass_in_sandcastle(reason: str) -> Decorator:
    """Skip. Despite the name, a test that did not run is never reported as passed."""
    return unittest.skip(reason)


@decorator_factory
def skip_but_pass_in_sandcastle_if(condition: object, reason: str) -> Decorator:
    """Skip if ``condition`` holds. A test that did not run is never reported as passed."""
    return unittest.skipIf(condition, reason)


@unittest.skip("derives from NoTest")
class NoTest(unittest.TestCase):
    """A base class whose tests are all skipped, for ``if not TEST_CUDA: TestCase = NoTest``."""


@decorator_factory
def xfailIf(condition: object) -> Decorator:
    """Expect the test to fail if ``condition`` holds. Passing then counts as a failure."""
    return unittest.expectedFailure if condition else lambda test: test


xfailIfLinux = xfailIf(platforms.IS_LINUX and not (backends.TEST_WITH_ROCM or modes.IS_FBCODE))
xfailIfWindows = xfailIf(platforms.IS_WINDOWS)
xfailIfS390X = xfailIf(platforms.IS_S390X)
xfailIfROCm = xfailIf(torch.version.hip)
xfailIfTorchDynamo = xfailIf(modes.TEST_WITH_TORCHDYNAMO)
xfailIfPy312Plus = xfailIf(sys.version_info >= (3, 12))


@decorator_factory
def xfail_inherited_tests(tests: Iterable[str]) -> Callable[[Class], Class]:
    """Expect the named tests to fail in the decorated class, but not in its bases."""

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
