"""The device guard, which torch asks for the device's type from places that must not throw.

Any exception there aborts the process, and two ordinary things would cause one: the error of a
backward hook, which is still set while the engine unwinds, and a signal such as Ctrl-C, whose
handler pybind runs just after it has looked up ``type_``. The lookup takes both out of the way.
"""

import ctypes
import functools
import itertools
import threading
from collections.abc import Callable
from typing import Any

from torch import _C

from devtest.sim.dispatch import uncompiled, uninterrupted

_answer = itertools.repeat(_C._autograd.DeviceType.PrivateUse1).__next__


class _SetAside(threading.local):
    error: BaseException | None = None
    interrupt: Any = None


set_aside = _SetAside()


class _Interrupt(BaseException):
    """Stands for the exception that was set aside, where Python accepts only a class."""

    def __new__(cls, *args: object) -> Any:
        return set_aside.interrupt


def _c_api(name: str, *bound: object) -> Any:
    """Return an object whose ``+`` calls a function of Python's C API, and raises what is set.

    An operator, since the interpreter attends to signals after every call.
    """
    function = functools.partial(ctypes.PYFUNCTYPE(ctypes.c_int)((name, ctypes.pythonapi)), *bound)
    return type(name, (), {"__pos__": staticmethod(function)})()


_pending_error = _c_api("PyErr_Occurred")
_signal_handlers = _c_api("PyErr_CheckSignals")
_interrupt_later = _c_api(
    "PyThreadState_SetAsyncExc",
    ctypes.c_ulong(threading.main_thread().ident or 0),
    ctypes.py_object(_Interrupt),
)


class Guard(_C._acc.DeviceGuard):
    @property
    @uncompiled
    @uninterrupted
    def type_(self) -> Callable[[], object]:  # type: ignore[override]
        try:
            _ = +_pending_error
        except BaseException as error:
            set_aside.error = error
        try:
            _ = +_signal_handlers
        except BaseException as interrupt:
            set_aside.interrupt = interrupt
            _ = +_interrupt_later
        return _answer
