"""Skips for tests that need several GPUs or a communication back end."""

import functools
import unittest
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from devtest import settings
from devtest.case.marks import Decorator, Function, each_test, factory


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
    """Return the reason if ``error`` asks for a skip, in unittest's way or by an exit code."""
    if isinstance(error, unittest.SkipTest):
        return str(error)
    if isinstance(error, SystemExit):
        return next((s.message for s in TEST_SKIPS.values() if s.exit_code == error.code), None)
    return None


def _gpu_count() -> int:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    # MPS has no collectives.
    if accelerator is None or accelerator.type == "mps":
        return 0
    return torch.accelerator.device_count()


def _too_few(needed: int) -> str:
    return f"Needs {needed} or more GPUs; this machine has {_gpu_count()}"


@factory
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


@factory
def requires_nccl() -> Decorator:
    """Skip unless torch was built with NCCL."""
    built = dist.is_available() and dist.is_nccl_available()
    return unittest.skipUnless(built, TEST_SKIPS["nccl"].message)


@factory
def requires_gloo() -> Decorator:
    """Skip unless torch was built with Gloo."""
    built = dist.is_available() and dist.is_gloo_available()
    return unittest.skipUnless(built, "torch was built without Gloo")
