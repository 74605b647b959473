"""The private parts of ``torch.distributed``."""

import importlib
from typing import Any

import torch.distributed as dist

# Every module from which a test, or torch's handler of file://, takes the class.
_FILE_STORE_MODULES = (
    "torch.distributed",
    "torch.distributed.rendezvous",
    "torch._C._distributed_c10d",
)


def default_group() -> "dist.ProcessGroup":
    """Return the default process group, which must exist."""
    return dist.distributed_c10d._get_default_group()


def replace_file_store(replacement: Any) -> None:
    """Make ``replacement`` the ``FileStore`` class of this process."""
    for name in _FILE_STORE_MODULES:
        vars(importlib.import_module(name))["FileStore"] = replacement
