"""The base class and the context for tests that compile a distributed model."""

import contextlib
from collections.abc import Iterator

import torch.distributed as dist

from devtest._compat import torch_distributed, torch_state
from devtest.distributed import gpus
from devtest.distributed.case import DefaultWorldSize, DistributedTestBase
from devtest.distributed.fake_group import init_fake_group
from devtest.distributed.ranks import local_rank_of


class DynamoDistributedMultiProcTestCase(DistributedTestBase):
    """A ``DistributedTestBase`` with one rank for each GPU.

    Args:
        methodName: The test method to run, as for ``unittest.TestCase``.
    """

    world_size = DefaultWorldSize(lambda test: gpus.gpu_count())
    import_once = True

    def setUp(self) -> None:
        """Start the ranks, or skip if there would be none."""
        if self.world_size == 0:
            gpus.require_gpus(1)
        super().setUp()


@contextlib.contextmanager
def _dynamo_dist_per_rank_init(
    rank: int,
    world_size: int,
    backend: str | None = None,
    init_pg: bool = True,
    fake_pg: bool = False,
) -> Iterator[None]:
    """Give a rank's ``with`` block its GPU, a process group, and a dynamo that has been reset.

    Args:
        rank: This process's rank.
        world_size: The number of ranks.
        backend: The group's back end. The default is the usual one of the GPUs.
        init_pg: Whether to create the default process group, and destroy it afterwards.
        fake_pg: Whether the group is a fake one, which needs no GPU and no other rank.
    """
    with contextlib.ExitStack() as undo:
        if not fake_pg:
            gpus.use_gpu(local_rank_of(rank))
        if init_pg:
            if fake_pg:
                init_fake_group(rank, world_size)
            else:
                backend = backend or gpus.default_backend()
                dist.init_process_group(backend, rank=rank, world_size=world_size)
            undo.callback(dist.destroy_process_group)
        for reset in (torch_state.reset_dynamo, torch_distributed.clear_dynamo_counters):
            reset()
            undo.callback(reset)
        yield
