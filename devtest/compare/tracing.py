"""The fake and functional tensors that stand in for real ones while torch traces a program."""

import sys
from typing import Any

import torch

from devtest.compare.subclasses import ORDINARY


def is_fake(tensor: torch.Tensor) -> bool:
    return type(tensor) not in ORDINARY and _is_instance(tensor, "fake_tensor", "FakeTensor")


def untraced(tensor: Any) -> torch.Tensor:
    """Return the tensor with the values that ``tensor`` stands for. A meta tensor stays as it is.

    Raises:
        RuntimeError: If it is fake, and torch does not know its values. That is not a mismatch,
            or ``assertNotEqual`` would pass.
    """
    if type(tensor) in ORDINARY:
        return tensor  # type: ignore[no-any-return]
    if _is_instance(tensor, "functional_tensor", "FunctionalTensor"):
        return untraced(tensor.from_functional())
    if tensor.is_meta or not is_fake(tensor):
        return tensor  # type: ignore[no-any-return]
    for name in ("constant", "real_tensor"):
        if isinstance(known := getattr(tensor, name, None), torch.Tensor):
            return known
    if tensor.numel() == 0:
        return torch.empty([int(size) for size in tensor.shape], dtype=tensor.dtype, device="cpu")
    raise RuntimeError(
        "A fake tensor has no values to compare. FakeTensorMode, torch.export and other tracers "
        "make such tensors.\nCompare the results of a real run, or only the shapes and dtypes."
    )


def _is_instance(tensor: torch.Tensor, module: str, name: str) -> bool:
    """The classes are private. If one has moved, its instances refuse to be read on their own."""
    return isinstance(tensor, getattr(sys.modules.get(f"torch._subclasses.{module}"), name, ()))
