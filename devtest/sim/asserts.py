"""Device-side asserts: silent until the host next waits for the device, and then for good."""

import contextlib
import os
import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

import torch

_LIBRARIES = (os.path.dirname(torch.__file__) + os.sep, os.path.dirname(__file__) + os.sep)

_INDEX_NAMES = ("index", "indices", "target")
_CHECKED_VALUES = {
    "_assert_async": ("self",),
    "binary_cross_entropy": ("self", "target"),
    "multinomial": ("self",),
}


class Fault:
    """The first assert that failed in this process. Nothing clears it."""

    description: str | None = None
    reported = False
    is_armed = True

    @contextlib.contextmanager
    def disarmed(self) -> Iterator[None]:
        """Let kernels raise the CPU's errors at once, in place of asserting."""
        was_armed, self.is_armed = self.is_armed, False
        try:
            yield
        finally:
            self.is_armed = was_armed

    def trigger(self, op: object, error: Exception) -> None:
        if self.description is None:
            self.description = f"{op}, called at {_call_site()}: {error}"

    def synchronize(self) -> None:
        if self.description is not None:
            self.reported = True
            raise torch.AcceleratorError(
                f"sim error: device-side assert triggered\nIt came from {self.description}"
            ) from None


fault = Fault()


def is_checked(op_name: str, parameter: str) -> bool:
    """Say whether a GPU checks the values of this input inside the kernel."""
    return parameter in _INDEX_NAMES or parameter in _CHECKED_VALUES.get(op_name, ())


def harmless(op_name: str, value: Any) -> Any:
    """Return a stand-in for a checked input that no assert objects to.

    An error that the stand-ins cure depends on the data, so only the device could have seen it.
    Any other is a matter of shapes or dtypes, which the host refuses at once.
    """
    if isinstance(value, list):
        return [harmless(op_name, item) for item in value]
    if not isinstance(value, torch.Tensor):
        return value
    if op_name in _CHECKED_VALUES:
        return torch.ones_like(value)
    return torch.zeros_like(value) if value.dtype in (torch.int32, torch.int64) else value


def _call_site() -> str:
    frame: FrameType = sys._getframe()
    while frame.f_back and frame.f_code.co_filename.startswith(_LIBRARIES):
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"
