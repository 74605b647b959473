"""Enabling the simulator, after checking that this process can have it.

The other modules use private torch API as they are imported, so they are imported after the check.
"""

import operator
import sys
import threading
from contextlib import AbstractContextManager

import torch

from devtest._base import settings
from devtest._base.simulation import Simulation, parse_simulation
from devtest._compat.torch_state import privateuse1_name
from devtest.devices import registry
from devtest.devices.device_type import Accelerator
from devtest.errors import UsageError

_REQUIRED_NAMES = (
    "_construct_storage_from_data_pointer",
    "_dynamo.eval_frame.set_code_exec_strategy",
)
_REQUIRED_BY_NAME = {
    settings.SIM: ("_acc.DeviceGuard", "_acc.register_python_privateuseone_device_guard"),
    "cuda": ("_ensureCUDADeviceGuardSet", "_accelerator_getStream"),
}
_REMEDIES = {
    "cuda": "set CUDA_VISIBLE_DEVICES=-1",
    "mps": f"set {settings.PYTORCH_TESTING_DEVICE_ONLY_FOR_KEY} to a list without mps",
}
_lock = threading.Lock()


class SimulatedDevice(Accelerator):
    """The device type of the simulated devices.

    Args:
        name: ``"sim"`` or ``"cuda"``.
        hardware: What is simulated, if that is CUDA.
    """

    exclusive = True

    def __init__(self, name: str, hardware: Simulation | None) -> None:
        super().__init__(name)
        self.hardware = hardware

    @property
    def opt_in(self) -> bool:
        return self.name == settings.SIM

    def was_used(self) -> bool:
        from devtest.sim.status import status

        return status.was_used

    def recoverable_errors(self) -> AbstractContextManager[None]:
        from devtest.sim.status import status

        return status.raising_at_once()


def enable_sim(device: str = settings.SIM) -> None:
    """Add simulated GPUs to this process, as the device type ``sim`` or as ``cuda``.

    They compute on the CPU, but behave as a GPU does: mixing devices is an error, a race between
    streams raises, and an index out of range is a device-side assert that leaves the device
    unusable. Uninitialized memory holds NaN. A run with ``--device sim`` or ``--simulate cuda``
    calls this for you. Call it before importing code that asks torch which devices there are. It
    cannot be undone, and a second call with the same argument does nothing.

    Args:
        device: ``"sim"`` adds ``sim:0``, ``sim:1`` and the module ``torch.sim``. ``"cuda"`` makes
            ``torch.cuda`` report two GPUs with compute capability 8.0 and 16 GB each. For others,
            write ``"cuda:gpus=4,capability=9.0,memory=80GB"``, with any of the three settings.

    Raises:
        UsageError: If a real accelerator is available, if a vendor's back end has been imported, if
            another simulation is on, or if this build of torch does not allow it.

    Example:
        The simulator stays for the life of the process, so this example starts a new one.

        >>> import subprocess, sys
        >>> program = '''
        ... import devtest, torch
        ... devtest.enable_sim("cuda")
        ... x = torch.ones(2).cuda()
        ... print(x.device, (x + x).tolist())
        ... '''
        >>> subprocess.check_output([sys.executable, "-c", program], text=True)
        'cuda:0 [2.0, 2.0]\\n'
    """
    is_sim = str(device).strip().casefold() == settings.SIM
    hardware = None if is_sim else parse_simulation(str(device), "enable_sim")
    wanted = SimulatedDevice(settings.SIM if is_sim else "cuda", hardware)
    with _lock:
        try:
            _enable(wanted)
        except UsageError as error:
            subject = "The sim device" if is_sim else "Simulated CUDA"
            raise UsageError(f"{subject} cannot start: {error}") from error.__cause__


def _enable(wanted: SimulatedDevice) -> None:
    for running in registry.device_types().values():
        if isinstance(running, SimulatedDevice):
            if running.hardware == wanted.hardware:
                return
            raise UsageError(
                f"this process already simulates {running.hardware or running.name}, and there is "
                "room for one simulation. Use either --simulate cuda or --device sim."
            )
    _check_can_start(wanted.name)
    if wanted.hardware:
        from devtest.sim import as_cuda

        as_cuda.install(wanted.hardware)
    else:
        from devtest.sim import as_sim

        as_sim.install()
    registry.register_device_type(wanted)


def _check_can_start(name: str) -> None:
    if name == "cuda" and (sys.platform != "linux" or torch.version.hip):
        raise UsageError("it needs Linux, and torch's CPU or CUDA build. Use --device sim here.")
    for required in (*_REQUIRED_BY_NAME[name], *_REQUIRED_NAMES):
        try:
            operator.attrgetter(required)(torch._C)
        except AttributeError:
            version = torch.__version__
            raise UsageError(
                f"torch {version} lacks torch._C.{required}. Use torch 2.13."
            ) from None
    vendor = privateuse1_name()
    if vendor != "privateuseone" or hasattr(torch, vendor):
        raise UsageError(
            f"torch has room for one outside back end, and {vendor!r} has taken it. "
            "Run the simulator in a process that does not import that back end."
        )
    for other, device_type in registry.device_types().items():
        if isinstance(device_type, Accelerator) and _is_in_use(device_type):
            workers = "Use `devtest run --device sim`, or" if name == settings.SIM else "First"
            raise UsageError(
                f"it would take the place of {other} as this process's accelerator. {workers} "
                f"{_REMEDIES.get(other, f'hide the {other} devices')}."
            )


def _is_in_use(accelerator: Accelerator) -> bool:
    if accelerator.name == "mps":  # A Mac's GPU cannot be hidden, only left out of the run.
        only = settings.names_in(settings.PYTORCH_TESTING_DEVICE_ONLY_FOR_KEY)
        if only and "mps" not in only:
            return False
    return accelerator.is_available()
