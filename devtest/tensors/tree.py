"""Functions that walk nested containers, such as an operator's arguments or a module's outputs.

By default the containers are lists, tuples and dicts, and everything else is a leaf, including
``None`` and ``torch.Size``. A caller that needs another rule passes it as ``children``.
"""

import copy
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from typing import Any

import torch

KeyPath = tuple[Any, ...]
"""The indices, keys and field names that lead from the root of a tree to one of its nodes."""

Items = Iterable[tuple[Any, Any]]
Children = Callable[[Any], Items | None]
"""A function that returns a container's ``(key, child)`` pairs, or None for a leaf."""


def builtin_children(node: Any) -> Items | None:
    """Return the items of a list, tuple or dict. This is the default rule."""
    if isinstance(node, (list, tuple)):
        return None if type(node) is torch.Size else enumerate(node)
    return node.items() if isinstance(node, dict) else None


def sorted_children(node: Any) -> Items | None:
    """Return the items of a list or any tuple, or those of a dict in the order of its keys."""
    if isinstance(node, dict):
        return [(key, node[key]) for key in sorted(node, key=str)]
    return enumerate(node) if isinstance(node, (list, tuple)) else None


def all_children(node: Any) -> Items | None:
    """Return the items of a list, any tuple or any mapping, or the fields of a dataclass."""
    if isinstance(node, torch.Tensor):
        return None
    if isinstance(node, Mapping):
        return node.items()
    if isinstance(node, (list, tuple)):
        return enumerate(node)
    if dataclasses.is_dataclass(node) and not isinstance(node, type):
        return [(field.name, getattr(node, field.name, None)) for field in dataclasses.fields(node)]
    return None


def leaves(tree: Any, children: Children = builtin_children) -> list[Any]:
    """Return the leaves of a tree, from left to right."""
    if (items := children(tree)) is None:
        return [tree]
    return [leaf for _, child in items for leaf in leaves(child, children)]


def tensor_leaves(tree: Any) -> list[torch.Tensor]:
    """Return the leaves that are tensors."""
    return [leaf for leaf in leaves(tree) if isinstance(leaf, torch.Tensor)]


def leaves_with_paths(
    tree: Any,
    children: Children = builtin_children,
    on_visit: Callable[[KeyPath], None] | None = None,
) -> Iterator[tuple[KeyPath, Any]]:
    """Yield each leaf with its path. A container that holds itself is entered only once.

    ``on_visit`` is called with the path of every container and leaf. It may raise, to stop at a
    tree that is too deep or too large.
    """

    def walk(node: Any, path: KeyPath, ancestors: tuple[int, ...]) -> Iterator[tuple[KeyPath, Any]]:
        if on_visit:
            on_visit(path)
        if (items := children(node)) is None:
            yield path, node
        elif id(node) not in ancestors:
            for key, child in items:
                yield from walk(child, (*path, key), (*ancestors, id(node)))

    return walk(tree, (), ())


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    """Return new lists, tuples and dicts, with ``function`` applied to each leaf.

    Named tuples keep their type. Other subclasses become plain containers.
    """
    if isinstance(tree, dict):
        return {key: map_leaves(function, child) for key, child in tree.items()}
    if type(tree) is torch.Size or not isinstance(tree, (list, tuple)):
        return function(tree)
    items = [map_leaves(function, child) for child in tree]
    return items if isinstance(tree, list) else getattr(tree, "_make", tuple)(items)


def plain_tree(function: Callable[[Any], Any], tree: Any, max_depth: int = 1000) -> Any:
    """Like ``map_leaves``, but turn every mapping into a dict and every tuple into a plain one.

    Raises:
        RecursionError: If containers are nested more than ``max_depth`` deep.
    """
    if not isinstance(tree, (list, tuple, Mapping)):
        return function(tree)
    if max_depth == 0:
        raise RecursionError("The containers are nested too deeply.")
    if isinstance(tree, Mapping):
        return {key: plain_tree(function, child, max_depth - 1) for key, child in tree.items()}
    items = [plain_tree(function, child, max_depth - 1) for child in tree]
    return items if isinstance(tree, list) else tuple(items)


def replace_leaves(
    function: Callable[[KeyPath, Any], Any], tree: Any, children: Children = builtin_children
) -> Any:
    """Return the tree with each leaf replaced by ``function(path, leaf)``, keeping every type.

    Only the containers in which something changes are copied. The others are shared with ``tree``.
    """

    def walk(node: Any, path: KeyPath, ancestors: tuple[int, ...]) -> Any:
        if (items := children(node)) is None:
            return function(path, node)
        if id(node) in ancestors:
            return node
        changes = {
            key: new
            for key, child in items
            if (new := walk(child, (*path, key), (*ancestors, id(node)))) is not child
        }
        return _copy_with(node, changes) if changes else node

    return walk(tree, (), ())


def _copy_with(node: Any, changes: dict[Any, Any]) -> Any:
    if isinstance(node, tuple):
        build: Callable[[list[Any]], Any] = getattr(node, "_make", type(node))
        return build([changes.get(index, child) for index, child in enumerate(node)])
    result = copy.copy(node)
    for key, child in changes.items():
        if isinstance(node, (Mapping, list)):
            result[key] = child
        else:
            object.__setattr__(result, key, child)  # The dataclass may be frozen.
    return result


def structure_of(tree: Any) -> Any:
    """Return the containers of a tree, with None in place of each leaf."""
    return map_leaves(lambda leaf: None, tree)


def unflatten(structure: Any, leaves: Iterable[Any]) -> Any:
    """Return a tree that has the containers of ``structure``, and holds ``leaves`` in order."""
    remaining = iter(leaves)
    return map_leaves(lambda leaf: next(remaining), structure)


def is_iterable_of_tensors(iterable: object, include_empty: bool = False) -> bool:
    """Return whether a value is a sized collection that holds only tensors.

    Args:
        iterable: Any value. A tensor or an iterator gives False, and is not consumed.
        include_empty: The answer for an empty collection.
    """
    if not (isinstance(iterable, Sized) and isinstance(iterable, Iterable)):
        return False
    # A 0-d array has a __len__ method, but it raises.
    if isinstance(iterable, torch.Tensor) or getattr(iterable, "ndim", None) == 0:
        return False
    if len(iterable) == 0:
        return include_empty
    return all(isinstance(item, torch.Tensor) for item in iterable)


def get_tensors_from(args: Iterable[Any], kwargs: Mapping[str, Any]) -> set[torch.Tensor]:
    """Return the arguments of a call that are tensors, without looking inside containers.

    Args:
        args: The positional arguments.
        kwargs: The keyword arguments.
    """
    return {each for each in (*args, *kwargs.values()) if isinstance(each, torch.Tensor)}


def clone_input_helper(input: Any) -> Any:
    """Clone a tensor, or each tensor in nested sequences.

    Args:
        input: Any value. Sequences are returned as tuples, and other values as they are.
    """
    if isinstance(input, Sequence) and not isinstance(input, str | bytes):
        return tuple(clone_input_helper(item) for item in input)
    return input.clone() if isinstance(input, torch.Tensor) else input
