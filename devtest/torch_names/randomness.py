"""Drawing random numbers without moving torch's generators on."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch.utils._mode_utils import no_dispatch

from devtest.core.global_state import scope_decorator

T = TypeVar("T")


@contextlib.contextmanager
def _outside_modes() -> Iterator[None]:
    """A generator's state must stay a plain tensor, under a dispatch mode or vmap too."""
    with no_dispatch(), torch._C._DisableFuncTorch():
        yield


@scope_decorator
def freeze_rng_state() -> Iterator[None]:
    """Afterwards, rewind the generators of the CPU and of the current accelerator."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    owners = [torch, torch.get_device_module(accelerator)] if accelerator else [torch]
    with _outside_modes():
        states = {owner: owner.get_rng_state() for owner in owners}
    try:
        yield
    finally:
        with _outside_modes():
            for owner, state in states.items():
                owner.set_rng_state(state)


def wrapper_set_seed(op: Callable[..., T], *args: Any, **kwargs: Any) -> T:
    """Call a random operator from a fixed seed, so that equal arguments give equal results."""
    with freeze_rng_state():
        torch.manual_seed(42)
        result = op(*args, **kwargs)
        if isinstance(result, torch.Tensor) and result.device.type == "lazy":
            from torch._lazy import mark_step

            mark_step()  # A lazy tensor draws its numbers only now.
        return result
