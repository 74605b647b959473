"""The values inside whatever a module takes or returns, each under a dotted path."""

import copy
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch

from devtest.compare.host import as_tensor, is_dtensor, overrides_operators, torch_dtype, unwrapped
from devtest.errors import UsageError


def _children(value: Any) -> Iterable[tuple[Any, Any]] | None:
    if isinstance(value, torch.Tensor):
        return None
    if isinstance(value, Mapping):
        return value.items()
    if isinstance(value, list | tuple):
        return enumerate(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return [(f.name, getattr(value, f.name, None)) for f in dataclasses.fields(value)]
    return None


def _below(path: str, key: object) -> str:
    return f"{path}.{key}" if path else str(key)


def leaves(
    value: Any,
    path: str = "",
    above: tuple[int, ...] = (),
    on_visit: Callable[[str, int], None] | None = None,
) -> Iterator[tuple[str, Any]]:
    """Yield all that lies in nested sequences, mappings and dataclasses, with its path.

    ``on_visit`` is given the path and the depth of each container and leaf, and may raise.
    """
    if on_visit:
        on_visit(path, len(above))
    if (children := _children(value)) is None:
        yield path, value
    elif id(value) not in above:
        for key, child in children:
            yield from leaves(child, _below(path, key), (*above, id(value)), on_visit)


def tensors(value: Any, path: str = "") -> Iterator[tuple[str, torch.Tensor]]:
    return (leaf for leaf in leaves(value, path) if isinstance(leaf[1], torch.Tensor))


def numbers(value: Any, path: str = "") -> Iterator[tuple[str, torch.Tensor]]:
    """Yield the tensors, and also arrays and plain numbers, as tensors."""
    for where, leaf in leaves(value, path):
        if is_numbers(leaf):
            yield where, leaf if isinstance(leaf, torch.Tensor) else on_host(leaf)


def replaced(value: Any, replacements: Mapping[str, Any], path: str = "") -> Any:
    """Return ``value`` with other leaves at some paths. Containers keep their types."""
    if path in replacements:
        return replacements[path]
    if not any(wanted.startswith(path) for wanted in replacements):
        return value
    changes = {
        key: new
        for key, child in _children(value) or ()
        if (new := replaced(child, replacements, _below(path, key))) is not child
    }
    if not changes:
        return value
    if isinstance(value, tuple):
        items = [changes.get(index, item) for index, item in enumerate(value)]
        build: Callable[[list[Any]], Any] = getattr(value, "_make", type(value))
        return build(items)
    result = copy.copy(value)
    for key, new in changes.items():
        if isinstance(value, Mapping | list):
            result[key] = new
        else:
            object.__setattr__(result, key, new)
    return result


def is_numbers(value: object) -> bool:
    """Say whether ``on_host`` can make a tensor of ``value``."""
    if isinstance(value, np.ndarray | np.generic):
        return torch_dtype(value) is not None
    if isinstance(value, int):
        return -(2**63) <= value < 2**63
    return isinstance(value, torch.Tensor | float | complex)


def on_host(value: Any) -> torch.Tensor:
    """Return plain, dense, contiguous numbers on the CPU. They may share ``value``'s memory."""
    if not isinstance(value, torch.Tensor):
        return as_tensor(np.asarray(value)).contiguous()
    with torch._C._DisableFuncTorch():
        return _plain(_outside_transforms(value).detach())


def _outside_transforms(tensor: torch.Tensor) -> torch.Tensor:
    """Take off the wrappers of ``torch.func``. The dim that ``vmap`` hides comes first."""
    functorch = torch._C._functorch
    if functorch.is_batchedtensor(tensor):
        inner = functorch.get_unwrapped(tensor)
        whole = _outside_transforms(inner)
        hidden = whole.ndim - inner.ndim
        return whole.movedim(hidden + functorch.maybe_get_bdim(tensor), hidden)
    if functorch.is_gradtrackingtensor(tensor):
        return _outside_transforms(functorch.get_unwrapped(tensor))
    return tensor


def _plain(tensor: Any) -> torch.Tensor:
    if is_dtensor(tensor):
        tensor = tensor.full_tensor()
    if tensor.is_meta:
        raise UsageError("A meta tensor has no values to keep.")
    if tensor.is_nested:
        tensor = tensor.to_padded_tensor(0)
    if tensor.is_quantized:
        tensor = tensor.dequantize()
    if tensor.layout is not torch.strided:
        tensor = tensor.to_dense()
    if overrides_operators(tensor):
        tensor = torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device).copy_(tensor)
    return unwrapped(tensor).cpu().resolve_conj().resolve_neg().contiguous()
