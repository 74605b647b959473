"""How the machine's cores and devices are shared among workers."""

import contextlib
import math
import os
from pathlib import Path
from typing import NamedTuple

from devtest._base import settings
from devtest._base.settings import RunConfig

# Each worker holds a context on its GPU, which costs about half a gigabyte there.
_MAX_DEFAULT_JOBS = 8
_THREAD_KEYS = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")
_CPU_QUOTA = Path("/sys/fs/cgroup/cpu.max")


def usable_cores() -> int:
    """Count the cores that this process may use. A container sees more than its quota allows."""
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    with contextlib.suppress(OSError, ValueError):
        quota, period = map(int, _CPU_QUOTA.read_text().split())
        count = min(count or 1, math.ceil(quota / period))
    return count or 1


def worker_count(config: RunConfig) -> int:
    if settings.flag("EXPECTTEST_ACCEPT"):  # One worker's edits would move another's lines.
        return 1
    return config.jobs if config.jobs > 0 else min(usable_cores(), _MAX_DEFAULT_JOBS)


def thread_limits(jobs: int) -> dict[str, str]:
    """Return the variables that limit a worker to its share of cores, unless the user set any."""
    if jobs == 1 or any(map(settings.text, _THREAD_KEYS)):
        return {}
    return dict.fromkeys(_THREAD_KEYS, str(max(1, usable_cores() // jobs)))


class DeviceGroup(NamedTuple):
    """Device types that can share a process. Each file is loaded once for each group."""

    devices: tuple[str, ...]
    """Its part of ``--device``."""
    variables: dict[str, str]
    """What to add to its workers' environment."""
    runs_plain_tests: bool = True
    """Whether it runs the tests that have no device type. Exactly one group does."""
    name: str = ""
    """Its device types, if the run has another group."""


def device_groups(config: RunConfig) -> list[DeviceGroup]:
    """Separate sim, which cannot share a process with an accelerator, from the other devices."""
    if settings.SIM not in config.requested_devices:
        return [DeviceGroup(config.devices, {})]
    key = settings.PYTORCH_TESTING_DEVICE_ONLY_FOR_KEY
    # On Windows, an empty value would unset the variable, and so hide no GPU.
    sim_variables = {key: settings.SIM, "CUDA_VISIBLE_DEVICES": "-1"}
    others = tuple(name for name in config.requested_devices if name != settings.SIM)
    if not others:
        return [DeviceGroup((), sim_variables)]
    # A test without a device type runs where there is an accelerator for it to find.
    has_accelerator = set(others) != {"cpu"}
    names = ",".join(others)
    devices, variables = (others, {key: ""}) if config.devices else ((), {key: names})
    return [
        DeviceGroup(devices, variables, has_accelerator, names),
        DeviceGroup((), sim_variables, not has_accelerator, settings.SIM),
    ]
