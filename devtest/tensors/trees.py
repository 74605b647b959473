"""Tensors inside lists, tuples and dicts."""

from collections.abc import Callable, Iterable, Sequence, Sized
from typing import Any

import torch


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    """Rebuild nested lists, tuples and dicts with ``function`` applied to everything else.

    Named tuples and ``torch.Size`` keep their type.
    """
    if isinstance(tree, dict):
        return {key: map_leaves(function, value) for key, value in tree.items()}
    if isinstance(tree, torch.Size) or not isinstance(tree, list | tuple):
        return function(tree)
    items = [map_leaves(function, item) for item in tree]
    return items if isinstance(tree, list) else getattr(tree, "_make", tuple)(items)


def is_iterable_of_tensors(iterable: object, include_empty: bool = False) -> bool:
    """Say whether this is a collection that holds only tensors. An iterator is not consumed."""
    if isinstance(iterable, torch.Tensor):
        return False
    if not (isinstance(iterable, Sized) and isinstance(iterable, Iterable)):
        return False
    if getattr(iterable, "ndim", None) == 0:  # Such an array has __len__, which raises.
        return False
    if len(iterable) == 0:
        return include_empty
    return all(isinstance(item, torch.Tensor) for item in iterable)


def clone_input_helper(input: Any) -> Any:
    """Clone a tensor, or each tensor in nested sequences, which come back as tuples."""
    if isinstance(input, Sequence) and not isinstance(input, str | bytes):
        return tuple(clone_input_helper(item) for item in input)
    return input.clone() if isinstance(input, torch.Tensor) else input
