"""Autograd on a device that is written in Python."""

from typing import Any

import torch
from torch import _C

from devtest.sim.dispatch import uncompiled
from devtest.sim.guard import set_aside


class Engine(_C._ImperativeEngine):
    @uncompiled
    def run_backward(self, *args: Any, **kwargs: Any) -> Any:
        """Run on the caller's thread, since torch has no worker thread for ``sim:1``."""
        with torch.autograd.set_multithreading_enabled(False):
            try:
                return super().run_backward(*args, **kwargs)
            except SystemError:  # The engine failed, and the guard had taken its error.
                if set_aside.error is None:
                    raise
        try:
            raise set_aside.error
        finally:
            set_aside.error = None


def install() -> None:
    # The first backward pass starts a thread for each known device, after which no forked child
    # may use autograd.
    with torch.inference_mode(False), torch.enable_grad():
        torch.ones((), device="cpu", requires_grad=True).backward()
    torch.autograd.Variable._execution_engine = Engine()
