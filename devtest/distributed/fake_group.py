"""The back end ``"fake"``, with which one process plays one rank of a group of any size.

Importing this module registers the back end, so the first use of either name does.
"""

import torch.distributed as dist

from devtest._compat import torch_distributed

FakeProcessGroup = torch_distributed.fake_group_class()
"""The class of a group whose collectives return at once, with values that mean nothing."""


class FakeStore(dist.Store):
    """A store that holds nothing, for a process group with the back end ``"fake"``.

    Example:
        >>> import torch.distributed as dist
        >>> from devtest import FakeStore
        >>> dist.init_process_group("fake", store=FakeStore(), rank=3, world_size=128)
        >>> dist.get_rank(), dist.get_world_size()
        (3, 128)
        >>> dist.destroy_process_group()
    """


def init_fake_group(rank: int, world_size: int) -> None:
    """Make the default process group a fake one."""
    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=world_size)


torch_distributed.register_fake_backend()
