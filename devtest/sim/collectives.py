"""``torch.distributed`` on sim: gloo does the work, on the CPU aliases."""

import functools
import warnings
from typing import Any

import torch
import torch.distributed as dist
from torch import _C
from torch._ops import OpOverload

from devtest.sim.dispatch import KEY, overload, register
from devtest.sim.indices import NAME
from devtest.sim.launch import kernel_for
from devtest.sim.memory import HOST
from devtest.sim.schemas import schema_of


def install() -> None:
    if not (dist.is_available() and dist.is_gloo_available()):
        return
    dist.Backend.default_device_backend_map[NAME] = dist.Backend.GLOO
    dist.Backend.backend_capability[dist.Backend.GLOO].append(NAME)
    with warnings.catch_warnings(action="ignore"):  # torch remarks that it had kernels of its own.
        for name in _C._dispatch_get_registrations_for_dispatch_key(KEY):
            if name.startswith("c10d::"):
                op = overload(name)
                register(op, kernel_for(op, functools.partial(_on_gloo, op)))


def _on_gloo(op: OpOverload, *args: Any, **kwargs: Any) -> Any:
    """A group that was made for sim alone has to serve the CPU too, where the aliases are."""
    names = schema_of(op).parameters
    group = dist.ProcessGroup.unbox(dict(zip(names, args, strict=False))["process_group"])
    if HOST not in group._device_types:
        backend = group._get_backend(torch.device(NAME))
        group._register_backend(HOST, dist.ProcessGroup.BackendType.GLOO, backend)
    return op(*args, **kwargs)
