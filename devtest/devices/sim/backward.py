"""Autograd on a device whose guard is written in Python."""

import ctypes
import threading
from typing import Any

import torch
from torch import _C

from devtest.devices.sim.dispatch import uncompiled

_DEVICE_TYPE = _C._autograd.DeviceType.PrivateUse1
# ctypes raises the error that is pending after any call through pythonapi.
_raise_pending_error = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyErr_Occurred", ctypes.pythonapi))


class _Taken(threading.local):
    error: BaseException | None = None


_taken = _Taken()


class Guard(_C._acc.DeviceGuard):  # type: ignore[misc,name-defined]
    __slots__ = ()

    @uncompiled
    def type_(self) -> Any:
        """Answer even while an error from a hook is pending.

        The engine asks from a destructor as it unwinds. Returning with the error still set would
        throw there and abort the process, so it is set aside for ``Engine`` to raise.
        """
        try:
            _raise_pending_error()
        except BaseException as error:
            _taken.error = error
        return _DEVICE_TYPE


class Engine(_C._ImperativeEngine):
    def run_backward(self, *args: Any, **kwargs: Any) -> Any:
        """Run on the caller's thread: torch has no worker thread for ``sim:1``."""
        with torch.autograd.set_multithreading_enabled(False):
            try:
                return super().run_backward(*args, **kwargs)
            except SystemError:  # The engine failed, and found no error to report.
                if _taken.error is None:
                    raise
        try:
            raise _taken.error
        finally:
            _taken.error = None


def install() -> None:
    # The first backward pass starts a thread for each known device, after which no forked child
    # may use autograd.
    with torch.inference_mode(False), torch.enable_grad():
        torch.ones((), device="cpu", requires_grad=True).backward()
    torch.autograd.Variable._execution_engine = Engine()
