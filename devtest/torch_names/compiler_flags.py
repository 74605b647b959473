"""Flags and skips for the devices that ``torch.compile`` can generate code for.

The compiler is imported only when a flag that depends on it is evaluated. Without a GPU, the flags
about GPUs are plain ``False``.
"""

from typing import Any

import torch

from devtest._compat import torch_compiler
from devtest.devices import registry
from devtest.devices.device_type import Accelerator
from devtest.torch_names.device_flags import TEST_CUDA, TEST_MPS, TEST_XPU, LazyFlag
from devtest.torch_names.skips import named_skip

_GPU_TYPES = ("cuda", "mps", "xpu", "mtia")
_PRESENT = [name for name in _GPU_TYPES if Accelerator(name).is_available()]

GPU_TYPE = _PRESENT[0] if _PRESENT else "cuda"
HAS_MULTIGPU = any(getattr(torch, name).device_count() > 1 for name in _PRESENT)
HAS_MPS = TEST_MPS

HAS_CPU = LazyFlag(torch_compiler.can_compile_cpp)
HAS_TRITON = LazyFlag(torch_compiler.has_triton)
HAS_CUDA_AND_TRITON = TEST_CUDA and HAS_TRITON
HAS_XPU_AND_TRITON = TEST_XPU and HAS_TRITON
HAS_GPU = HAS_GPU_AND_TRITON = (TEST_CUDA or TEST_XPU) and HAS_TRITON


def _is_selected(*names: str) -> bool:
    """Return whether tests are generated for one of these device types."""
    return any(each.name in names for each in registry.select(opted_in={"xpu"}))


RUN_CPU = LazyFlag(lambda: _is_selected("cpu") and HAS_CPU)
RUN_GPU = LazyFlag(lambda: _is_selected(*_GPU_TYPES) and HAS_GPU)


def _needs(flag: object, what: str) -> Any:
    return named_skip(LazyFlag(lambda: not flag), f"needs {what}")


requires_triton = _needs(HAS_TRITON, "Triton and a device that it supports")
requires_cuda_and_triton = _needs(HAS_CUDA_AND_TRITON, "CUDA and Triton")
requires_xpu_and_triton = _needs(HAS_XPU_AND_TRITON, "an XPU and Triton")
requires_gpu_and_triton = _needs(HAS_GPU, "a GPU and Triton")


def requires_gpu(func: Any = None) -> Any:
    """Skip a test unless there is a GPU that Triton supports.

    torch has two decorators of this name. As there, ``@requires_gpu()`` also accepts Apple's GPUs,
    and ``@requires_gpu`` does not.

    Args:
        func: The test or class to decorate. Without it, a decorator is returned.
    """
    if func is None and HAS_MPS:
        return lambda test: test
    return requires_gpu_and_triton(func)
