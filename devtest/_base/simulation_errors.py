"""The exceptions that only the simulator raises.

They are not in ``devtest.errors``, since ``import devtest`` loads that module and not unittest.
"""

import unittest
from typing import ClassVar, Self

from devtest._base.events import UnsupportedReason


class NeedsRealGpu(unittest.SkipTest):
    """Something cannot be simulated. It skips a test, and is an ordinary error in a script."""

    __module__ = "devtest"

    latest: ClassVar[str] = ""
    """The message of the last one that was made. It shows that a program has caught one."""

    def __init__(self, reason: str = "") -> None:
        super().__init__(reason)
        NeedsRealGpu.latest = str(self)

    @classmethod
    def for_use_of(cls, subject: object) -> Self:
        """Return the exception for one feature.

        Args:
            subject: What needs a real GPU, such as an operator.
        """
        return cls(f"{subject} needs a real GPU, and CUDA is simulated here.")

    @classmethod
    def for_kernel(cls, subject: object) -> Self:
        """Return the exception for a part of Triton that cannot be interpreted.

        Args:
            subject: What needs a real GPU, such as inline assembly.
        """
        return cls(f"{subject} needs a real GPU, and Triton's kernels are interpreted here.")

    def __str__(self) -> str:
        return UnsupportedReason(super().__str__())


class RaceError(AssertionError, RuntimeError):
    """On a GPU, the result would depend on timing."""

    __module__ = "devtest"


class SanitizerError(AssertionError, RuntimeError):
    """A Triton kernel accessed memory out of bounds, or its programs race or never end."""

    __module__ = "devtest"
