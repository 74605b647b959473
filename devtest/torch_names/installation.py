"""Helpers that depend on the installed torch and its devices: files, test names and timing."""

import functools
import re
import shutil
import statistics
import time
from pathlib import Path

import torch

from devtest._compat.torch_backends import spin_on_gpu
from devtest.devices.registry import available_types, type_of
from devtest.tensors.dtype_sets import dtype_name, get_all_dtypes

_CYCLES = 1_000_000
_MEASUREMENTS = 9


def find_library_location(lib_name: str) -> Path:
    """Return the path of one of torch's shared libraries, which may not exist.

    Args:
        lib_name: The file's name. If torch's ``lib`` folder lacks it, the path is in ``build/lib``.
    """
    package = Path(torch.__file__).resolve().parent
    installed = package / "lib" / lib_name
    return installed if installed.exists() else package / "build" / "lib" / lib_name


def remove_cpp_extensions_build_root() -> None:
    """Delete the user's default folder for built C++ extensions, so that they are built anew."""
    from torch.utils.cpp_extension import get_default_build_root

    shutil.rmtree(get_default_build_root(), ignore_errors=True)


def remove_device_and_dtype_suffixes(test_name: str) -> str:
    """Return ``test_add`` for ``test_add_cpu_float32``. A name without a dtype is left as it is.

    Args:
        test_name: The name of a generated test, whose device type is available.
    """
    devices = "|".join(re.escape(each.name) for each in available_types())
    dtypes = "|".join(map(dtype_name, get_all_dtypes()))
    return re.sub(f"(_({devices}))?_({dtypes})$", "", test_name)


@functools.cache
def get_cycles_per_ms(device: str = "cuda") -> float:
    """Measure how many cycles of ``torch.cuda._sleep`` take one millisecond.

    Args:
        device: ``"cuda"``, or ``"cpu"`` to count the rounds of an empty Python loop instead.
    """
    measure = _milliseconds_on_cpu if type_of(device) == "cpu" else _milliseconds_on_gpu
    return _CYCLES / statistics.median(measure() for _ in range(_MEASUREMENTS))


def _milliseconds_on_cpu() -> float:
    start = time.perf_counter()
    for _ in range(_CYCLES):
        pass
    return (time.perf_counter() - start) * 1000


def _milliseconds_on_gpu() -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    spin_on_gpu(_CYCLES)
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end))
