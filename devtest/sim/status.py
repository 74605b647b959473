"""Errors that outlast a call, and the skip for what only a real GPU can do.

A failed device-side assert is silent, as on a GPU, until the host next waits for the device. After
that every operator raises, as it does in a process that was forked after the device's first use.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import NoReturn

import torch

from devtest._base.simulation_errors import NeedsRealGpu as NeedsRealGpu
from devtest.sim.dispatch import call_site, format_site, simulator, uncompiled


def needing_a_gpu(subject: object) -> Callable[..., NoReturn]:
    """Return a function that raises ``NeedsRealGpu``, whatever its arguments."""

    @uncompiled
    def refuse(*args: object, **kwargs: object) -> NoReturn:
        raise NeedsRealGpu.for_use_of(subject)

    return refuse


class DeviceStatus:
    """Whether this process can still use the simulated devices. Nothing makes them usable again."""

    failed_assert: str | None = None
    """The first device-side assert that failed, and where it was launched."""
    is_unusable = False
    """Whether every kernel raises: the host has seen the assert, or this is a forked child."""
    defers_errors = True
    was_used = False
    is_in_bad_fork = False

    @contextlib.contextmanager
    def raising_at_once(self) -> Iterator[None]:
        """Let kernels raise the CPU's errors at once, and not defer them as asserts."""
        previous, self.defers_errors = self.defers_errors, False
        try:
            yield
        finally:
            self.defers_errors = previous

    def record_assert(self, op: object, error: Exception) -> None:
        if self.failed_assert is None:
            self.failed_assert = f"{op}, called at {format_site(call_site())}: {error}"

    def after_fork(self) -> None:
        if self.was_used:
            self.is_in_bad_fork = self.is_unusable = True

    def raise_error(self) -> None:
        """Raise if the devices are unusable, or an assert is pending."""
        title = simulator.title
        if self.is_in_bad_fork:
            raise RuntimeError(
                f"Cannot re-initialize {title} in forked subprocess. To use {title} with "
                "multiprocessing, you must use the 'spawn' start method"
            )
        if self.failed_assert is not None:
            self.is_unusable = True
            raise torch.AcceleratorError(
                f"{title} error: device-side assert triggered\nIt came from {self.failed_assert}"
            ) from None


status = DeviceStatus()
