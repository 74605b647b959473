"""Switching sim on, and the reasons why a process cannot have it."""

import functools
import threading
from contextlib import AbstractContextManager

import torch

from devtest._base import settings
from devtest.devices import registry
from devtest.devices.device_type import Accelerator
from devtest.errors import UsageError
from devtest.sim.launch import fault

_HOOKS = (
    "_acc.DeviceGuard",
    "_acc.register_python_privateuseone_device_guard",
    "_construct_storage_from_data_pointer",
    "_dynamo.eval_frame.set_code_exec_strategy",
)
_REMEDIES = {
    "cuda": "set CUDA_VISIBLE_DEVICES=-1",
    "mps": f"set {settings.PYTORCH_TESTING_DEVICE_ONLY_FOR_KEY} to a list without mps",
}
_lock = threading.Lock()


class Sim(Accelerator):
    def __init__(self) -> None:
        super().__init__(registry.SIM)

    def was_used(self) -> bool:
        from devtest.sim.memory import usage

        return any(each.was_used for each in usage)

    def recoverable_errors(self) -> AbstractContextManager[None]:
        return fault.disarmed()


def enable_sim() -> None:
    """Give this process the devices ``sim:0`` and ``sim:1``, and the module ``torch.sim``.

    It cannot be undone, and a second call does nothing. It raises ``UsageError`` beside a real
    accelerator or a vendor's back end, and on a torch that has no back ends in Python.
    """
    with _lock:
        if isinstance(registry.device_types().get(registry.SIM), Sim):
            return
        if obstacle := _obstacle():
            raise UsageError(f"The sim device cannot start: {obstacle}")
        from devtest.sim import backend

        backend.install()
        registry.register_device_type(Sim())


def _obstacle() -> str | None:
    if missing := [name for name in _HOOKS if not _torch_has(name)]:
        return f"torch {torch.__version__} lacks torch._C.{missing[0]}. Use torch 2.13."
    vendor = registry.privateuse1_name()
    if vendor != "privateuseone" or hasattr(torch, vendor):
        return (
            f"torch has room for one outside back end, and {vendor!r} has taken it. "
            "Run sim in a process that does not import that back end."
        )
    for name, device_type in registry.device_types().items():
        if isinstance(device_type, Accelerator) and _is_in_play(device_type):
            return (
                f"it would take the place of {name} as this process's accelerator. Use "
                f"`devtest run --device sim`, or {_REMEDIES.get(name, f'hide the {name} devices')}."
            )
    return None


def _torch_has(path: str) -> bool:
    found = functools.reduce(lambda at, name: getattr(at, name, None), path.split("."), torch._C)  # type: ignore[arg-type,return-value]
    return found is not None


def _is_in_play(accelerator: Accelerator) -> bool:
    if accelerator.name == "mps":  # A Mac's GPU cannot be hidden, only left out of the run.
        only = settings.text(settings.PYTORCH_TESTING_DEVICE_ONLY_FOR_KEY).casefold()
        if only and "mps" not in settings.split_names(only):
            return False
    return accelerator.is_available()
