"""torch's private API for single back ends: oneDNN's precisions, cuBLAS and CUDA's busy wait."""

import contextlib
from collections.abc import Callable, Iterator

import torch

from devtest._compat.torch_state import _precision, _precisions_restored, clear_cublas_workspaces


def onednn_reduced_formats() -> list[str]:
    """Return the narrower formats in which oneDNN can compute float32 on this processor."""
    if not torch.backends.mkldnn.is_available():
        return []
    checks: dict[str, Callable[[], bool]] = {
        "bf16": torch.ops.mkldnn._is_mkldnn_bf16_supported,
        "tf32": torch.cpu._is_amx_fp16_supported,
    }
    return [name for name, is_supported in checks.items() if is_supported()]


@contextlib.contextmanager
def onednn_precision(format_name: str) -> Iterator[None]:
    """Have oneDNN compute float32 products and convolutions in a format, such as ``"bf16"``."""
    with _precisions_restored():
        for operation in ("matmul", "conv"):
            _precision(("mkldnn", operation)).set(format_name)
        yield


def reset_cublas_workspaces() -> None:
    """Free the scratch memory of cuBLAS and cuBLASLt, and restore its default size."""
    for library in ("Cublas", "CublasLt"):
        if reset := getattr(torch._C, f"_cuda_reset{library}WorkspaceSize", None):
            reset()
    clear_cublas_workspaces()


def spin_on_gpu(cycles: int) -> None:
    """Queue a kernel that keeps the current CUDA stream busy for a number of clock cycles."""
    torch.cuda._sleep(cycles)
