"""Context managers that hold one of torch's global switches for the length of a block."""

from collections.abc import Iterator

import torch

from devtest.core.scope import holding, scope


@scope
def set_warn_always_context(new_val: bool) -> Iterator[None]:
    """Say whether torch repeats, inside the block, the warnings that it gives once per process."""
    with holding(torch.is_warn_always_enabled, torch.set_warn_always, new_val):
        yield


class DeterministicGuard:
    """Turns deterministic algorithms on or off inside a ``with`` block. It may be nested."""

    def __init__(
        self,
        deterministic: bool,
        *,
        warn_only: bool = False,
        fill_uninitialized_memory: bool = True,
    ) -> None:
        self._wanted = (deterministic, warn_only, fill_uninitialized_memory)
        self._outer: list[tuple[bool, bool, bool]] = []

    def __enter__(self) -> None:
        self._outer.append(_determinism())
        _set_determinism(*self._wanted)

    def __exit__(self, *exception: object) -> None:
        _set_determinism(*self._outer.pop())


def _determinism() -> tuple[bool, bool, bool]:
    return (
        torch.are_deterministic_algorithms_enabled(),
        torch.is_deterministic_algorithms_warn_only_enabled(),
        torch._C._get_deterministic_fill_uninitialized_memory(),
    )


def _set_determinism(deterministic: bool, warn_only: bool, fill: bool) -> None:
    torch.use_deterministic_algorithms(deterministic, warn_only=warn_only)
    torch._C._set_deterministic_fill_uninitialized_memory(fill)
