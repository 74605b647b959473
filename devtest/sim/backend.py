"""The order in which sim is put into torch."""

import torch
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from devtest.sim import (
    accelerator,
    autocast,
    backward,
    collectives,
    generators,
    guard,
    module,
    operators,
    storages,
)
from devtest.sim.indices import NAME


def install() -> None:
    backward.install()  # It has to run a backward pass while the device is still unknown.
    _setup_privateuseone_for_python_backend(NAME, module, device_guard=guard.Guard())
    torch.utils.generate_methods_for_privateuse1_backend(
        for_tensor=False, for_module=False, for_packed_sequence=False, for_storage=True
    )
    for part in (operators, autocast, storages, generators, accelerator, collectives):
        part.install()
