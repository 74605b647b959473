"""How the machine's cores and devices are shared among workers."""

import contextlib
import math
import os
from collections.abc import Sequence
from pathlib import Path

from devtest._base import settings
from devtest.runner.protocol import DeviceGroup

# Each worker holds a context on its GPU, which costs about half a gigabyte there.
_MOST_BY_DEFAULT = 8
_THREAD_KEYS = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")
_QUOTA = Path("/sys/fs/cgroup/cpu.max")


def cores() -> int:
    """Count the cores that this process may use. A container sees more than its quota."""
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    with contextlib.suppress(OSError, ValueError):
        quota, period = map(int, _QUOTA.read_text().split())
        count = min(count or 1, math.ceil(quota / period))
    return count or 1


def default_jobs() -> int:
    return min(cores(), _MOST_BY_DEFAULT)


def thread_limits(jobs: int) -> dict[str, str]:
    """Return the variables that hold a worker to its share of cores, unless the user set any."""
    if jobs == 1 or any(map(settings.text, _THREAD_KEYS)):
        return {}
    return dict.fromkeys(_THREAD_KEYS, str(max(1, cores() // jobs)))


def device_groups(flagged: Sequence[str]) -> list[DeviceGroup]:
    """Give sim, which cannot share a process with an accelerator, workers of its own."""
    key = settings.PYTORCH_TESTING_DEVICE_ONLY_FOR_KEY
    devices = [name.casefold() for name in flagged or settings.split_names(settings.text(key))]
    if settings.SIM not in devices:
        return [DeviceGroup(tuple(flagged), {})]
    others = tuple(name for name in devices if name != settings.SIM)
    # A test without a device type runs where there is an accelerator for it to find.
    has_accelerator = not set(others) <= {"cpu"}
    # On Windows, an empty value would unset the variable, and so hide no GPU.
    sim = DeviceGroup((), {key: settings.SIM, "CUDA_VISIBLE_DEVICES": "-1"}, not has_accelerator)
    if not others:
        return [sim]
    rest = DeviceGroup(others, {key: ""}) if flagged else DeviceGroup((), {key: ",".join(others)})
    return [
        rest._replace(takes_plain_tests=has_accelerator, name=",".join(others)),
        sim._replace(name=settings.SIM),
    ]
