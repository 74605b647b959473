"""The two devices, and which of them is each thread's current one."""

import threading

import torch

NAME = "sim"
COUNT = 2

DeviceLike = torch.device | str | int | None


class _Current(threading.local):
    index = 0


current = _Current()


def index_of(device: DeviceLike) -> int:
    """Return the index that ``device`` stands for. Without one, that is the current index."""
    if isinstance(device, str):
        device = torch.device(device)
    if isinstance(device, torch.device):
        if device.type != NAME:
            raise ValueError(f"Expected a sim device, but got: {device}")
        device = device.index
    if device is None:
        return current.index
    if not 0 <= device < COUNT:
        raise torch.AcceleratorError(
            f"sim error: invalid device ordinal {device}. The devices are sim:0 and sim:1."
        )
    return device
