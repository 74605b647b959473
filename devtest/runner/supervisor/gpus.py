"""How many workers the machine's NVIDIA GPUs have room for, found without importing torch."""

import shutil
import subprocess
from typing import NamedTuple

from devtest._base import settings

# A CUDA context takes about half a gigabyte, and the tests need memory of their own.
_MEBIBYTES_PER_WORKER = 4096
_MAX_WORKERS_PER_GPU = 4
_QUERY = ("--query-gpu=index,uuid,memory.free,compute_mode", "--format=csv,noheader,nounits")
_QUERY_SECONDS = 10


class _Gpu(NamedTuple):
    """One line of the output of ``nvidia-smi``."""

    number: str
    uuid: str
    free_mebibytes: str
    compute_mode: str

    def is_named(self, name: str) -> bool:
        """Return whether an entry of ``CUDA_VISIBLE_DEVICES`` means this GPU."""
        return name == self.number or (name.startswith("GPU-") and self.uuid.startswith(name))

    @property
    def workers(self) -> int:
        if self.compute_mode.startswith("Exclusive"):  # It admits one process.
            return 1
        if not self.free_mebibytes.isdecimal():  # As for a GPU that shares the host's memory.
            return _MAX_WORKERS_PER_GPU
        return min(int(self.free_mebibytes) // _MEBIBYTES_PER_WORKER, _MAX_WORKERS_PER_GPU)


def worker_limit() -> int | None:
    """Return the most workers that the visible GPUs should serve, or None if none is known.

    Workers take the GPUs in turn, so the limit is reached when one of them would get too many.
    """
    if not (gpus := _visible_gpus()):
        return None
    return min(max(gpu.workers, 1) * len(gpus) + place for place, gpu in enumerate(gpus))


def _visible_gpus() -> list[_Gpu]:
    names = settings.child_environment().get(settings.CUDA_VISIBLE_KEY)
    if names is None:
        return _all_gpus()
    gpus, visible = _all_gpus(), []
    for name in map(str.strip, names.split(",")):
        if (gpu := next((gpu for gpu in gpus if gpu.is_named(name)), None)) is None:
            break  # CUDA ignores everything from the first invalid entry on.
        visible.append(gpu)
    return visible


def _all_gpus() -> list[_Gpu]:
    if (program := shutil.which("nvidia-smi")) is None:
        return []
    try:
        output = subprocess.check_output(
            [program, *_QUERY],
            stdin=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            timeout=_QUERY_SECONDS,
            errors="replace",
        )
    except (OSError, subprocess.SubprocessError):  # Such as when the driver is not loaded.
        return []
    rows = (settings.split_names(line) for line in output.splitlines())
    return [_Gpu(*row) for row in rows if len(row) == len(_Gpu._fields)]
