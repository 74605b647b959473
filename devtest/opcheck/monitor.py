"""Finding the call that ended the process, or that left a device unusable.

Each call is journalled before it is made, so a crash or a hang names its input. A device fault is
asynchronous, and every later call raises it too, so nothing more can be checked in that process.
"""

import contextlib
import dataclasses
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

from devtest._base import call_journal
from devtest._base.call_journal import ProcessCrash
from devtest.devices.faults import error_of
from devtest.devices.registry import active_types
from devtest.opcheck.call import OpCall
from devtest.opcheck.triton_launches import TritonLaunches

T = TypeVar("T")

_PASSES = ("", " (backward)", " (second backward)")
_ADDRESS = re.compile(r" at 0x[0-9a-f]+")


class MonitoredCall(NamedTuple):
    call: OpCall
    order: int
    """The order of the derivative that was being computed, or 0 for the forward pass."""
    cause: str
    """How the input was derived. It is empty for a sample, and for a probe of the operator."""


@dataclasses.dataclass
class DeviceFaultFound(BaseException):
    """Ends the search. It is no ``Exception``, which a check would take for a refused input."""

    culprit: MonitoredCall
    device_type: str
    error: Exception


class CallMonitor:
    """Makes each call of the operator, and blames the last one if a device has since failed.

    It waits for the devices before the next call, and not directly after this one, because that
    would hide a kernel's failure to synchronize its own streams.
    """

    def __init__(self, name: str) -> None:
        self.cause = ""
        self.launches = TritonLaunches()
        self.crashes: list[tuple[MonitoredCall, ProcessCrash]] = []
        """The calls that were not made, because they have ended an earlier worker."""
        self._name = name
        self._last: MonitoredCall | None = None
        self._device_types = [each for each in active_types() if error_of(each) is None]

    def run(self, call: OpCall, order: int, function: Callable[..., T], *args: Any) -> T:
        """Return ``function(*args)``, which computes derivative ``order`` on ``call``."""
        self.raise_if_faulted()
        self.launches.intercept()
        self._last = monitored = MonitoredCall(call, order, self.cause)
        # The description must identify the call in another process.
        values = self.cause or f"values {call.checksum:08x}"
        text = _ADDRESS.sub("", f"{self._name}{_PASSES[order]} on {call} ({values})")
        try:
            return call_journal.run_journalled(text, function, *args)
        except ProcessCrash as crash:
            self.crashes.append((monitored, crash))
            raise

    @contextlib.contextmanager
    def watching(self, cause: str = "") -> Iterator[None]:
        """Check the devices after the block. A fault replaces the error that it has caused."""
        self.cause = cause
        try:
            yield
        except Exception:
            self.raise_if_faulted()
            raise
        finally:
            self.cause = ""
        self.raise_if_faulted()

    def raise_if_faulted(self) -> None:
        """Raise ``DeviceFaultFound``, or the device's own error if there has been no call."""
        for device_type in self._device_types:
            if error := error_of(device_type):
                raise DeviceFaultFound(self._last, device_type.name, error) if self._last else error
