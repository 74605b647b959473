"""Building a problem's two models and its inputs, for given sizes."""

import os
from collections.abc import Mapping
from types import ModuleType
from typing import Any

import torch

from devtest._base import settings
from devtest.core.global_state import set_rng_seed
from devtest.errors import UsageError
from devtest.tensors.tree import map_leaves
from devtest.verify.source import ProblemFile
from devtest.verify.structure import StructureHook

_REFERENCE_NAMES = ("Model", "get_inputs", "get_init_inputs")


def reference_file(path: str | os.PathLike[str]) -> ProblemFile:
    return ProblemFile(path, "verified_reference")


class ProblemInstance:
    """The reference and its inputs at some sizes. Making one runs none of the candidate's code."""

    def __init__(self, reference: str | os.PathLike[str], sizes: Mapping[str, int], seed: int):
        file = reference_file(reference)
        if unknown := sizes.keys() - file.constants.keys():
            raise UsageError(f"{reference} has no integer constant named {min(unknown)!r}.")
        self._changes = {(name, file.constants[name]): value for name, value in sizes.items()}
        self._seed = seed
        set_rng_seed(seed)
        self.module = file.run(sizes)
        if missing := [name for name in _REFERENCE_NAMES if not hasattr(self.module, name)]:
            raise UsageError(
                f"{reference} does not define {', '.join(missing)}. A reference has Model, "
                "get_inputs and get_init_inputs, and is named before the candidate."
            )
        set_rng_seed(seed)
        self._inputs = list(self.module.get_inputs())
        self._hook = StructureHook.for_inputs(self._inputs)
        self.reference = self.construct(self.module.Model)

    def inputs(self, device: str | torch.device) -> tuple[Any, ...]:
        """Return a new copy of the problem's inputs."""

        def copy(leaf: Any) -> Any:
            return leaf.detach().to(device, copy=True) if torch.is_tensor(leaf) else leaf

        return tuple(map_leaves(copy, self._inputs))

    def import_candidate(self, path: str | os.PathLike[str]) -> ModuleType:
        """Run the candidate's file. Its copies of the reference's sizes get the new values."""
        file = ProblemFile(path, "verified_candidate")
        shared = self._changes.keys() & file.constants.items()
        set_rng_seed(self._seed)
        return file.run({name: self._changes[name, value] for name, value in shared})

    def construct(self, cls: Any) -> torch.nn.Module:
        """Build a model from the seed, so that equal layers start with equal parameters."""
        set_rng_seed(self._seed)
        arguments = self.module.get_init_inputs()
        set_rng_seed(self._seed)
        model = cls(*arguments)
        if not isinstance(model, torch.nn.Module):
            raise TypeError(f"A model must be a torch.nn.Module, not {type(model).__name__}.")
        return model

    def keeping_structure(self, model: torch.nn.Module) -> torch.nn.Module:
        """Have a model get symmetric or triangular inputs wherever the problem has them."""
        if self._hook:
            model.register_forward_pre_hook(self._hook)
        return model


def load_candidate(
    reference: str | os.PathLike[str],
    candidate: str | os.PathLike[str],
    sizes: Mapping[str, int] | None = None,
    *,
    seed: int = settings.SEED,
) -> tuple[torch.nn.Module, torch.nn.Module, tuple[Any, ...]]:
    """Build a candidate and its reference in this process, as ``devtest verify`` does.

    The reproductions that the command prints begin with this call. It seeds the global random
    number generators, and runs both files.

    Args:
        reference: A file that defines ``Model``, ``get_inputs`` and ``get_init_inputs``.
        candidate: A file that defines ``ModelNew``.
        sizes: Other values for the reference's integer constants, by the names that the command
            prints. Without it, everything is allocated at the problem's own sizes.
        seed: The seed from which each model and the inputs are made.

    Returns:
        The ``ModelNew``, the ``Model``, and the problem's inputs on the CPU.

    Raises:
        UsageError: If the reference lacks a definition, or a constant that ``sizes`` names.
    """
    instance = ProblemInstance(reference, sizes or {}, seed)
    model = instance.construct(instance.import_candidate(candidate).ModelNew)
    keep = instance.keeping_structure
    return keep(model), keep(instance.reference), instance.inputs("cpu")
