"""Decorators and helpers for distributed tests.

First come the skips for tests that need several GPUs or a back end, and then the ways to run a
test under other settings of ``torch.distributed``.
"""

import atexit
import functools
import importlib
import itertools
import os
import shutil
import sys
import unittest
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist

from devtest._base import settings
from devtest._base.processes import temporary_folder
from devtest._compat import torch_state
from devtest.core.global_state import scope_decorator
from devtest.core.marks import Decorator, Function, decorator_factory, each_test
from devtest.distributed.gpus import gpu_count, require_gpus, too_few_gpus
from devtest.distributed.ranks import current_rank_config
from devtest.distributed.results import TEST_SKIPS
from devtest.errors import UsageError

__unittest = __tracebackhide__ = True

_ASYNC_ERRORS_KEY = "TORCH_NCCL_ASYNC_ERROR_HANDLING"


@decorator_factory
def skip_if_lt_x_gpu(x: int, *, allow_cpu: bool = False) -> Decorator:
    """Skip unless there are ``x`` GPUs or more.

    Args:
        x: The number of GPUs that the test needs. Under torchrun, those of all machines count.
        allow_cpu: Also run the test if there is no GPU at all.
    """
    count = gpu_count()
    return unittest.skipUnless(count >= x or (allow_cpu and count == 0), too_few_gpus(x))


@each_test
def skip_if_no_gpu(target: Function) -> Function:
    """Skip unless each rank can have a GPU.

    The number of ranks is the variable ``WORLD_SIZE``, or else the test's ``world_size``.

    Args:
        target: The test method or class to decorate.
    """

    @functools.wraps(target)
    def guarded(self: unittest.TestCase, *args: Any, **kwargs: Any) -> Any:
        given = settings.env_text("WORLD_SIZE")
        require_gpus(int(given) if given else getattr(self, "world_size", 1))
        return target(self, *args, **kwargs)

    return skip_if_lt_x_gpu(1)(guarded)  # type: ignore[no-any-return]


@decorator_factory
def nccl_skip_if_lt_x_gpu(backend: str, x: int) -> Decorator:
    """Skip if ``backend`` is NCCL and there are fewer than ``x`` GPUs.

    Args:
        backend: The back end that the test uses, such as ``"nccl"`` or ``"gloo"``.
        x: The number of GPUs that the test needs. Under torchrun, those of all machines count.
    """
    return skip_if_lt_x_gpu(x if backend == "nccl" else 0)


@decorator_factory
def require_n_gpus_for_nccl_backend(n: int, backend: str) -> Decorator:
    """Skip if ``backend`` is NCCL and there are fewer than ``n`` GPUs.

    Args:
        n: The number of GPUs that the test needs. Under torchrun, those of all machines count.
        backend: The back end that the test uses, such as ``"nccl"`` or ``"gloo"``.
    """
    return nccl_skip_if_lt_x_gpu(backend, n)


def has_backend(name: str) -> bool:
    """Return whether torch was built with a back end, or an extension has registered it."""
    if not dist.is_available():
        return False
    return bool(getattr(dist, f"is_{name}_available", lambda: dist.is_backend_available(name))())


@decorator_factory
def requires_nccl() -> Decorator:
    """Skip unless torch was built with NCCL."""
    return unittest.skipUnless(has_backend("nccl"), TEST_SKIPS["nccl"].message)


@decorator_factory
def requires_gloo() -> Decorator:
    """Skip unless torch was built with Gloo."""
    return unittest.skipUnless(has_backend("gloo"), "torch was built without Gloo")


@decorator_factory
def requires_mpi() -> Decorator:
    """Skip unless torch was built with MPI."""
    return unittest.skipUnless(has_backend("mpi"), "torch was built without MPI")


@decorator_factory
def requires_ucc() -> Decorator:
    """Skip unless torch was built with UCC."""
    return unittest.skipUnless(has_backend("ucc"), "torch was built without UCC")


@decorator_factory
def requires_accelerator_dist_backend(backends: Iterable[str] | None = None) -> Decorator:
    """Skip unless at least one of ``backends`` is available.

    Args:
        backends: The names of the back ends. The default is NCCL, XCCL and HCCL.
    """
    names = ["nccl", "xccl", "hccl"] if backends is None else list(backends)
    return unittest.skipUnless(any(map(has_backend, names)), f"Needs one of {', '.join(names)}")


@decorator_factory
def requires_nccl_version(version: tuple[int, ...], msg: str) -> Decorator:
    """On a machine with CUDA, skip unless NCCL is at least ``version``.

    Args:
        version: The oldest release that will do, such as ``(2, 18)``.
        msg: Why the test needs it. It is added to the reason for the skip.
    """
    if not torch.cuda.is_available():
        return lambda test: test
    if not has_backend("nccl"):
        return requires_nccl()
    found = importlib.import_module("torch.cuda.nccl").version()
    return unittest.skipIf(found < tuple(version), f"Needs NCCL {version}, not {found}: {msg}")


@decorator_factory
def skip_if_win32() -> Decorator:
    """Skip on Windows."""
    return unittest.skipIf(sys.platform == "win32", "Does not work on Windows")


def skip_if_rocm_multiprocess(func: Any) -> Any:
    """Skip on ROCm.

    Args:
        func: The test method or class to decorate.
    """
    # Importing the flags asks each driver for its devices, which the fork server must not do.
    from devtest.torch_names.device_flags import TEST_WITH_ROCM

    return unittest.skipIf(TEST_WITH_ROCM, TEST_SKIPS["skipIfRocm"].message)(func)


@decorator_factory
def skip_if_rocm_arch_multiprocess(arch: tuple[str, ...]) -> Decorator:
    """Skip on some AMD GPUs.

    Args:
        arch: The names of their architectures, such as ``MI300_ARCH``.
    """
    from devtest.torch_names.device_flags import isRocmArchAnyOf

    return unittest.skipIf(isRocmArchAnyOf(arch), f"Does not run on {arch}")


@scope_decorator
def _blocking_wait() -> Iterator[None]:
    # NCCL refuses blocking waits together with asynchronous error handling.
    with settings.with_env({"TORCH_NCCL_BLOCKING_WAIT": "1", _ASYNC_ERRORS_KEY: "0"}):
        del os.environ[_ASYNC_ERRORS_KEY]
        yield


with_nccl_blocking_wait = _blocking_wait()
"""Makes the NCCL groups that a test creates wait for each operation, and raise its error."""


@decorator_factory
def with_dist_debug_levels(levels: Iterable[str]) -> Decorator:
    """Run a test once at each level of ``TORCH_DISTRIBUTED_DEBUG``, with a barrier after each.

    Args:
        levels: One or more of ``"OFF"``, ``"INFO"`` and ``"DETAIL"``.
    """
    levels = list(levels)
    if not levels:
        raise UsageError("with no level, the test would never run.")

    def decorate(test: Function) -> Function:
        @functools.wraps(test)
        def at_each_level(*args: Any, **kwargs: Any) -> Any:
            try:
                for level in levels:
                    with settings.with_env({"TORCH_DISTRIBUTED_DEBUG": level}):
                        dist.set_debug_level_from_env()
                        result = test(*args, **kwargs)
                        _barrier()
            finally:
                dist.set_debug_level_from_env()
            return result

        return at_each_level

    return each_test(decorate)


@each_test
def with_temp_dir(func: Function) -> Function:
    """Give a test ``self.temp_dir``, a new folder that is removed afterwards.

    If a process group exists, as it does below ``@with_comms``, all ranks get the same folder.

    Args:
        func: The test method or class to decorate.
    """

    @functools.wraps(func)
    def in_folder(self: Any, *args: Any, **kwargs: Any) -> Any:
        folders = [""]
        if not dist.is_initialized() or dist.get_rank() == 0:
            folders = [str(temporary_folder())]
            # Other ranks may still be reading it when this one has finished the test.
            remove = atexit.register if current_rank_config() else self.addCleanup
            remove(shutil.rmtree, folders[0], ignore_errors=True)
        if dist.is_initialized():
            dist.broadcast_object_list(folders)
        self.temp_dir = folders[0]
        return func(self, *args, **kwargs)

    return in_folder


def run_subtests(
    cls_inst: unittest.TestCase,
    subtest_config: Mapping[str, Iterable[Any]],
    test_fn: Function,
    *test_args: Any,
    **test_kwargs: Any,
) -> None:
    """Call ``test_fn`` as a subtest for each combination of keywords.

    Dynamo is reset before each call, and the ranks meet at a barrier after it.

    Args:
        cls_inst: The running test.
        subtest_config: The values to try, for each keyword of ``test_fn``.
        test_fn: The function to call.
        *test_args: Positional arguments for every call.
        **test_kwargs: Keyword arguments for every call.
    """
    combinations = list(itertools.product(*subtest_config.values()))
    if not combinations:
        raise UsageError("run_subtests has a keyword with no values, so nothing would run.")
    for values in combinations:
        keywords = dict(zip(subtest_config, values, strict=True))
        with cls_inst.subTest(**keywords):
            torch_state.reset_dynamo()
            test_fn(*test_args, **test_kwargs, **keywords)
        _barrier()


def _barrier() -> None:
    if dist.is_initialized():
        dist.barrier()
