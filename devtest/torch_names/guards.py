"""Global settings, changed for the length of a block or a test and then put back."""

import contextlib
import gc
import os
import warnings
from collections.abc import Iterator

import torch

from devtest.core.global_state import (
    DeterministicGuard,
    ScopeDecorator,
    override_setting,
    scope_decorator,
)
from devtest.torch_names.platforms import IS_JETSON


@scope_decorator
def set_default_dtype(dtype: torch.dtype) -> Iterator[None]:
    """Make ``dtype`` torch's default floating dtype."""
    with override_setting(torch.get_default_dtype, torch.set_default_dtype, dtype):
        yield


@scope_decorator
def set_cwd(path: str | os.PathLike[str]) -> Iterator[None]:
    """Work in the directory ``path``."""
    with contextlib.chdir(path):
        yield


@scope_decorator
def disable_gc() -> Iterator[None]:
    """Pause Python's collector of reference cycles."""
    with override_setting(gc.isenabled, lambda on: gc.enable() if on else gc.disable(), False):
        yield


@scope_decorator
def CudaSyncGuard(sync_debug_mode: int | str) -> Iterator[None]:
    """Make CUDA operations that synchronize ``"warn"``, ``"error"`` or act as by ``"default"``."""
    with override_setting(
        torch.cuda.get_sync_debug_mode, torch.cuda.set_sync_debug_mode, sync_debug_mode
    ):
        yield


@scope_decorator
def AlwaysWarnTypedStorageRemoval(always_warn: bool) -> Iterator[None]:
    """Say whether each use of ``TypedStorage`` warns, or only the first."""
    read = torch.storage._get_always_warn_typed_storage_removal
    with override_setting(read, torch.storage._set_always_warn_typed_storage_removal, always_warn):
        yield


@scope_decorator
def _determinism_restored() -> Iterator[None]:
    from unittest import mock  # It brings in asyncio.

    as_it_is = DeterministicGuard(
        torch.are_deterministic_algorithms_enabled(),
        warn_only=torch.is_deterministic_algorithms_warn_only_enabled(),
    )
    # cuBLAS is deterministic only with a workspace of fixed size.
    with as_it_is, mock.patch.dict("os.environ", CUBLAS_WORKSPACE_CONFIG=":4096:8"):
        yield


@scope_decorator
def _memory_freed_on_jetson() -> Iterator[None]:
    if IS_JETSON:  # Its CPU and GPU share one small memory.
        gc.collect()
        torch.cuda.empty_cache()
    yield


gcIfJetson = _memory_freed_on_jetson()
wrapDeterministicFlagAPITest = _determinism_restored()
suppress_warnings = ScopeDecorator(lambda: warnings.catch_warnings(action="ignore"))

# The properties in torch.backends refuse to be set once torch's own framework has been imported.
disablecuDNN = ScopeDecorator(
    lambda: override_setting(torch._C._get_cudnn_enabled, torch._C._set_cudnn_enabled, False)
)
disableMkldnn = ScopeDecorator(
    lambda: override_setting(torch._C._get_mkldnn_enabled, torch._C._set_mkldnn_enabled, False)
)
