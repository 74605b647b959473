"""Enabling sim, after checking that this process can have it.

The other modules use private torch API as they are imported, so they are imported after the check.
"""

import operator
import threading
from contextlib import AbstractContextManager

import torch

from devtest._base import settings
from devtest._compat.torch_state import privateuse1_name
from devtest.devices import registry
from devtest.devices.device_type import Accelerator
from devtest.errors import UsageError

_REQUIRED_NAMES = (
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
    """The device type of the simulated devices."""

    name = settings.SIM
    opt_in = True
    exclusive = True

    def was_used(self) -> bool:
        from devtest.sim.memory import usage

        return any(each.was_used for each in usage)

    def recoverable_errors(self) -> AbstractContextManager[None]:
        from devtest.sim.launch import device_assert

        return device_assert.raising_at_once()


def enable_sim() -> None:
    """Add the simulated devices ``sim:0`` and ``sim:1``, and the module ``torch.sim``.

    They compute on the CPU, but behave as a GPU does: mixing devices is an error, and an index out
    of range is a device-side assert that leaves the device unusable. Uninitialized memory holds
    NaN. A run with ``--device sim`` calls this for you. It cannot be undone, and a second call
    does nothing.

    Raises:
        UsageError: If a real accelerator is available, if a vendor's back end has been imported, or
            if this torch does not support back ends written in Python.

    Example:
        sim stays for the life of the process, so this example starts a new one.

        >>> import subprocess, sys
        >>> program = '''
        ... import devtest, torch
        ... devtest.enable_sim()
        ... x = torch.ones(2, device="sim")
        ... print(x.device, (x + x).tolist())
        ... '''
        >>> subprocess.check_output([sys.executable, "-c", program], text=True)
        'sim:0 [2.0, 2.0]\\n'
    """
    with _lock:
        if isinstance(registry.device_types().get(Sim.name), Sim):
            return
        if reason := _why_unavailable():
            raise UsageError(f"The sim device cannot start: {reason}")
        from devtest.sim import backend

        backend.install()
        registry.register_device_type(Sim())


def _why_unavailable() -> str | None:
    for name in _REQUIRED_NAMES:
        try:
            operator.attrgetter(name)(torch._C)
        except AttributeError:
            return f"torch {torch.__version__} lacks torch._C.{name}. Use torch 2.13."
    vendor = privateuse1_name()
    if vendor != "privateuseone" or hasattr(torch, vendor):
        return (
            f"torch has room for one outside back end, and {vendor!r} has taken it. "
            "Run sim in a process that does not import that back end."
        )
    for name, device_type in registry.device_types().items():
        if isinstance(device_type, Accelerator) and _is_in_use(device_type):
            return (
                f"it would take the place of {name} as this process's accelerator. Use "
                f"`devtest run --device sim`, or {_REMEDIES.get(name, f'hide the {name} devices')}."
            )
    return None


def _is_in_use(accelerator: Accelerator) -> bool:
    if accelerator.name == "mps":  # A Mac's GPU cannot be hidden, only left out of the run.
        only = settings.names_in(settings.PYTORCH_TESTING_DEVICE_ONLY_FOR_KEY)
        if only and "mps" not in only:
            return False
    return accelerator.is_available()
