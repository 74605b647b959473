"""Skips for tests that need several GPUs or a communication back end."""

import functools
import importlib
import sys
import unittest
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from devtest._base import settings
from devtest.core.marks import Decorator, Function, decorator_factory, each_test
from devtest.distributed import torchrun


class Skip(NamedTuple):
    """A reason to skip, which a rank gives by calling ``sys.exit(exit_code)``."""

    exit_code: int
    message: str


TEST_SKIPS = {
    "backend_unavailable": Skip(72, "The distributed back end is not available"),
    "small_worldsize": Skip(73, "The world size is too small"),
    "odd_worldsize": Skip(87, "The world size is odd"),
    "no_cuda": Skip(74, "CUDA is not available."),
    "no_accelerator": Skip(89, "No accelerator is available"),
    "nccl": Skip(76, "torch was built without NCCL"),
    "skipIfRocm": Skip(78, "Does not run on ROCm"),
    "no_peer_access": Skip(79, "The GPUs have no peer access"),
    "generic": Skip(86, "A rank asked to skip"),
    "importerror": Skip(88, "A module is missing"),
    **{
        f"multi-gpu-{count}": Skip(code, f"Needs {count} or more GPUs")
        for count, code in enumerate((75, 77, 80, 81, 82, 83, 84, 85), start=1)
    },
}


def skip_reason(error: BaseException) -> str | None:
    """Return the reason if ``error`` asks for a skip, by an exception or an exit code."""
    pytest = sys.modules.get("pytest")
    if isinstance(error, unittest.SkipTest) or (pytest and type(error) is pytest.skip.Exception):
        return str(error)
    if isinstance(error, SystemExit):
        return next((s.message for s in TEST_SKIPS.values() if s.exit_code == error.code), None)
    return None


def _gpu_count() -> int:
    """Count the GPUs of this machine, or under torchrun those of all, taken to be alike."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    # MPS has no collectives.
    if accelerator is None or accelerator.type == "mps":
        return 0
    place = torchrun.placement()
    return torch.accelerator.device_count() * (place.machines if place else 1)


def _too_few(needed: int) -> str:
    return f"Needs {needed} or more GPUs; found {_gpu_count()}"


def at_least_x_gpu(x: int) -> bool:
    """Say whether there are ``x`` GPUs or more."""
    return _gpu_count() >= x


@decorator_factory
def skip_if_lt_x_gpu(x: int, *, allow_cpu: bool = False) -> Decorator:
    """Skip unless there are ``x`` GPUs or, with ``allow_cpu``, none at all."""
    count = _gpu_count()
    return unittest.skipUnless(count >= x or (allow_cpu and count == 0), _too_few(x))


@each_test
def skip_if_no_gpu(test: Function) -> Function:
    """Skip unless each rank can have a GPU, by the ``WORLD_SIZE`` variable or ``world_size``."""

    @functools.wraps(test)
    def guarded(self: unittest.TestCase, *args: Any, **kwargs: Any) -> Any:
        given = settings.text("WORLD_SIZE")
        needed = int(given) if given else getattr(self, "world_size", 1)
        if _gpu_count() < needed:
            raise unittest.SkipTest(_too_few(needed))
        return test(self, *args, **kwargs)

    return skip_if_lt_x_gpu(1)(guarded)  # type: ignore[no-any-return]


@decorator_factory
def nccl_skip_if_lt_x_gpu(backend: str, x: int) -> Decorator:
    """Skip if ``backend`` is NCCL and there are fewer than ``x`` GPUs."""
    return skip_if_lt_x_gpu(x if backend == "nccl" else 0)


@decorator_factory
def require_n_gpus_for_nccl_backend(n: int, backend: str) -> Decorator:
    """``nccl_skip_if_lt_x_gpu``, with the arguments the other way round."""
    return nccl_skip_if_lt_x_gpu(backend, n)


def has_backend(name: str) -> bool:
    """Say whether torch was built with a back end, or an extension has registered it."""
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
    """Skip unless one of ``backends`` is there: by default NCCL, XCCL or HCCL."""
    names = ["nccl", "xccl", "hccl"] if backends is None else list(backends)
    return unittest.skipUnless(any(map(has_backend, names)), f"Needs one of {', '.join(names)}")


@decorator_factory
def requires_nccl_version(version: tuple[int, ...], msg: str) -> Decorator:
    """Where there is CUDA, skip unless NCCL is at least ``version``. ``msg`` says why."""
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
    """Skip on ROCm."""
    # Importing the flags asks each driver for its devices, which the fork server must not do.
    from devtest.torch_names.backends import TEST_WITH_ROCM

    return unittest.skipIf(TEST_WITH_ROCM, TEST_SKIPS["skipIfRocm"].message)(func)
