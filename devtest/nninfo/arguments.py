"""Converting and describing the arguments of a module or an optimizer."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch

from devtest.compare.tolerance import is_inexact
from devtest.tensors.tree import map_leaves


def map_tensors(function: Callable[[torch.Tensor], Any], tree: Any) -> Any:
    """Return nested containers with a function applied to each of their tensors."""
    return map_leaves(lambda leaf: function(leaf) if torch.is_tensor(leaf) else leaf, tree)


def moved(tree: Any, device: Any, dtype: torch.dtype) -> Any:
    """Return copies of the tensors on a device, with the floating and complex ones in ``dtype``."""
    return map_tensors(
        lambda x: x.to(device, dtype if is_inexact(x.dtype) else x.dtype, copy=True), tree
    )


def describe_call(name: str, args: Iterable[Any], kwargs: Mapping[str, Any]) -> str:
    """Write a call as source text, with only the shape of a tensor that has several elements."""

    def describe(value: Any) -> str:
        if isinstance(value, torch.Tensor) and value.numel() != 1:
            return f"<tensor {tuple(value.shape)}>"
        if isinstance(value, tuple):
            return f"({', '.join(map(describe, value))})"
        return f"<{type(value).__name__}>" if isinstance(value, torch.nn.Module) else repr(value)

    keywords = (f"{key}={describe(value)}" for key, value in kwargs.items())
    return f"{name}({', '.join([*map(describe, args), *keywords])})"
