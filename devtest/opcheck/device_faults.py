"""Finding the call that left a device unusable, as a device-side assert does on a GPU.

Such an error is asynchronous, and every later call raises it too. So the input cannot be shrunk,
and nothing more can be checked in this process.
"""

import contextlib
import dataclasses
from collections.abc import Iterator

from devtest.devices.faults import error_of
from devtest.devices.registry import active_types
from devtest.opcheck.call import OpCall


@dataclasses.dataclass
class FaultyCall(BaseException):
    """Ends the search. It is no ``Exception``, which a check would take for a refused input."""

    call: OpCall
    order: int
    """The order of the derivative that was being computed, or 0 for the forward pass."""
    device_type: str
    error: Exception


class FaultMonitor:
    """Remembers the last call of the operator, which is blamed if a device has since failed.

    It waits for the devices before the next call, and not directly after this one, because that
    would hide a kernel's failure to synchronize its own streams.
    """

    def __init__(self) -> None:
        self._device_types = [each for each in active_types() if error_of(each) is None]
        self._last: tuple[OpCall, int] | None = None

    def start_call(self, call: OpCall, order: int) -> None:
        self.raise_if_faulted()
        self._last = call, order

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Check the devices after the block. A fault replaces the error that it has caused."""
        try:
            yield
        except Exception:
            self.raise_if_faulted()
            raise
        self.raise_if_faulted()

    def raise_if_faulted(self) -> None:
        """Raise ``FaultyCall``, or the device's own error if the operator has not been called."""
        for device_type in self._device_types:
            if error := error_of(device_type):
                raise FaultyCall(*self._last, device_type.name, error) if self._last else error
