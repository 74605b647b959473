"""Catching gradients as a backward pass makes them.

Hooks on tensors do this without changing the graph. Those on modules forbid in-place operators.
"""

import contextlib
from collections.abc import Callable

import torch
from torch.utils.weak import WeakIdKeyDictionary

from devtest.modeldiff.entries import Key


class GradientTaps(contextlib.ExitStack):
    """Hands gradients to ``keep`` until it is closed."""

    def __init__(self, keep: Callable[[Key, torch.Tensor], None]) -> None:
        super().__init__()
        self._keep = keep
        self._awaited = WeakIdKeyDictionary()

    def follow(self, parameter: torch.Tensor, name: str, step: Callable[[], int]) -> None:
        """Keep a parameter's gradient in every backward pass."""
        if parameter.requires_grad:
            self._tap(parameter, lambda: [Key(name, step())])

    def await_next(self, tensor: torch.Tensor, key: Key, is_recomputed: bool) -> None:
        """Keep the next gradient of a tensor as it is now, before any change in place."""
        if not (tensor.requires_grad and torch.is_grad_enabled()):
            return
        version, keys = self._awaited.get(tensor, (None, []))
        if version is None or (version != tensor._version and not tensor.is_leaf):
            keys = []
            self._awaited[tensor] = tensor._version, keys
            # In reverse, so that the module which made a gradient comes before those that get it.
            self._tap(tensor, lambda: [keys.pop() for _ in range(len(keys))])
        if not (is_recomputed and key in keys):
            keys.append(key)

    def _tap(self, tensor: torch.Tensor, keys: Callable[[], list[Key]]) -> None:
        def hook(gradient: torch.Tensor | None) -> None:
            for key in keys() if gradient is not None else ():
                self._keep(key, gradient)  # type: ignore[arg-type]

        self.enter_context(tensor.register_hook(hook))
