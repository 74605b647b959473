"""The private parts of ``torch.distributed``.

DTensor, FSDP and ``LocalTensor`` take a second to import, so each function imports what it needs.
"""

import importlib
import sys
from types import ModuleType
from typing import Any

import torch
import torch.distributed as dist
from torch.utils import _pytree

# Every module from which a test, or torch's handler of file://, takes the class.
_FILE_STORE_MODULES = (
    "torch.distributed",
    "torch.distributed.rendezvous",
    "torch._C._distributed_c10d",
)

FSDP_PARAM_GROUP = "torch.distributed.fsdp._fully_shard._fsdp_param_group"
"""The module that has the steps of FSDP's forward and backward passes."""


def default_group() -> "dist.ProcessGroup":
    """Return the default process group, which must exist."""
    return dist.distributed_c10d._get_default_group()


def replace_file_store(replacement: Any) -> None:
    """Make ``replacement`` the ``FileStore`` class of this process."""
    for name in _FILE_STORE_MODULES:
        vars(importlib.import_module(name))["FileStore"] = replacement


def fake_group_class() -> Any:
    """Return torch's process group that sends nothing."""
    return torch._C._distributed_c10d.FakeProcessGroup


def register_fake_backend() -> None:
    """Register the back end ``"fake"``, unless torch or a vendor has done so."""

    def create(group: Any, options: Any) -> Any:
        return fake_group_class()._create_internal(group.group_rank, group.group_size, options)

    if "FAKE" not in dist.Backend._plugins:
        devices = dist.Backend.backend_capability["fake"]
        dist.Backend.register_backend("fake", create, extended_api=True, devices=devices)


def flatten(nested: Any) -> tuple[list[Any], Any]:
    """Return the leaves of nested containers, and a layout whose ``unflatten`` rebuilds them."""
    return _pytree.tree_flatten(nested)


def join_meshes(*meshes: Any) -> Any:
    """Return the mesh that has the dimensions of ``meshes``, which are slices of one mesh."""
    return dist.DeviceMesh._concatenate(list(meshes))


def checkpoint_activations(module: torch.nn.Module) -> None:
    """Have a module recompute its activations in the backward pass, without wrapping it."""
    importlib.import_module("torch.distributed._composable").checkpoint(module)


def forget_dtensor_generator() -> None:
    """Drop the random state that DTensor keeps for the current process group."""
    if module := sys.modules.get("torch.distributed.tensor._random"):
        vars(module).update(_rng_tracker=None)


def local_tensor() -> ModuleType:
    """Return the module of ``LocalTensor``, which holds the tensors of all ranks in one process."""
    return importlib.import_module("torch.distributed._local_tensor")


def values_by_rank(number: torch.SymInt) -> dict[int, int]:
    """Return each rank's value of an integer that was computed in a ``LocalTensorMode``."""
    return dict(number.node._local_ints)


def enable_record_function(is_enabled: bool) -> None:
    """Turn the profiler's ``record_function`` on or off in this thread."""
    torch.autograd._enable_record_function(is_enabled)


def is_functional(tensor: torch.Tensor) -> bool:
    """Return whether a tensor is one of functionalization's wrappers."""
    return torch._is_functional_tensor(tensor)


def can_compile_for_gpu() -> bool:
    """Return whether inductor has Triton and a GPU that it supports."""
    return bool(importlib.import_module("torch.utils._triton").has_triton())


def compiling_in_one_thread() -> Any:
    """Return a context in which inductor starts no pool of compilers."""
    return importlib.import_module("torch._inductor.config").patch(compile_threads=1)


def clear_dynamo_counters() -> None:
    """Set dynamo's counts of frames and graph breaks to zero."""
    importlib.import_module("torch._dynamo.utils").counters.clear()
