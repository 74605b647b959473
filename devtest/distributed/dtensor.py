"""The base classes for tests of DTensor and ShardedTensor, and ``with_comms``."""

import functools
import unittest
from typing import TYPE_CHECKING, Any, TypeVar

import torch
import torch.distributed as dist

from devtest._compat import torch_distributed
from devtest.core.marks import Function, each_test
from devtest.distributed import gpus
from devtest.distributed.case import (
    DEFAULT_WORLD_SIZE,
    DefaultWorldSize,
    MultiProcContinuousTest,
    MultiProcessTestCase,
    MultiThreadedTestCase,
)
from devtest.distributed.decorators import run_subtests, skip_if_lt_x_gpu
from devtest.distributed.dtensor_inputs import DTensorConverter, replace_tensors, tensors_in
from devtest.distributed.fake_group import init_fake_group
from devtest.distributed.ranks import local_rank_of

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

__unittest = __tracebackhide__ = True

T = TypeVar("T")

NUM_DEVICES = gpus.gpu_count() if gpus.gpu_count() in (2, 3) else DEFAULT_WORLD_SIZE
"""The number of ranks in a test of DTensor: 4, or the number of GPUs if there are two or three."""


def skip_unless_torch_gpu(method: T) -> T:
    """Skip unless there are ``NUM_DEVICES`` GPUs.

    Args:
        method: The test method or class to decorate.
    """
    return skip_if_lt_x_gpu(NUM_DEVICES)(method)  # type: ignore[no-any-return]


class DTensorHelpers(MultiProcessTestCase):
    """What the base classes for DTensor share."""

    import_once = True
    is_local_tensor_enabled = False
    run_subtests = run_subtests

    @property
    def device_type(self) -> Any:
        """The type of the GPUs if there is one for each rank, and otherwise ``"cpu"``."""
        return gpus.gpu_type() if gpus.at_least_x_gpu(self.world_size) else "cpu"

    def build_device_mesh(self) -> "DeviceMesh":
        """Return a mesh with one dimension that has all the ranks."""
        return dist.init_device_mesh(self.device_type, (self.world_size,))

    def init_manual_seed_for_rank(self) -> None:
        """Give each rank a seed of its own."""
        torch.manual_seed(self.rank)

    def _test_op(self, mesh: "DeviceMesh", op_call: Function, *args: Any, **kwargs: Any) -> None:
        """Assert that each way to shard the arguments gives the result of the whole tensors."""
        expected = op_call(*args, **kwargs)
        converter = DTensorConverter(mesh, args, kwargs)
        for sharded_args, sharded_kwargs in converter:
            self.assertTrue(converter.successful(), "An argument could not be made a DTensor.")
            self.assertEqual(op_call(*sharded_args, **sharded_kwargs).full_tensor(), expected)

    def _test_op_on_dtensor(self, op_call: Function, *args: Any, **kwargs: Any) -> None:
        """Assert that a call on DTensors gives the result of the whole tensors."""
        whole = (_gathered(x) for x in tensors_in((args, kwargs)))
        whole_args, whole_kwargs = replace_tensors((args, kwargs), whole)
        expected = torch_distributed.flatten(op_call(*whole_args, **whole_kwargs))[0]
        outputs = torch_distributed.flatten(op_call(*args, **kwargs))[0]
        self.assertEqual([each.full_tensor() for each in outputs], expected)


def _gathered(tensor: Any) -> Any:
    return tensor.full_tensor().detach().clone() if hasattr(tensor, "full_tensor") else tensor


class DTensorTestBase(DTensorHelpers):
    """Runs each test in ``NUM_DEVICES`` new ranks. ``@with_comms`` gives them a process group.

    The ranks use the GPUs if there is one for each, and otherwise the CPU.

    Args:
        methodName: The test method to run, as for ``unittest.TestCase``.

    Example:
        >>> import devtest, torch
        >>> from torch.distributed.tensor import Shard, distribute_tensor
        >>> class TestSum(devtest.DTensorTestBase):
        ...     @devtest.with_comms
        ...     def test_sharded(self):
        ...         x = distribute_tensor(torch.ones(8), self.build_device_mesh(), [Shard(0)])
        ...         self.assertEqual(x.sum().full_tensor(), 8)
    """

    world_size = DefaultWorldSize(lambda test: NUM_DEVICES)

    @property
    def backend(self) -> str:
        """The usual back end of ``device_type``."""
        return dist.get_default_backend_for_device(self.device_type)

    def setUp(self) -> None:
        """Start the ranks."""
        super().setUp()
        self._spawn_processes()

    def init_pg(self, eager_init: bool = False, backend: str | None = None) -> None:
        """Create the default process group, or skip if its back end has too few GPUs.

        Args:
            eager_init: Whether to bind the group to the rank's GPU, so that it connects at once.
            backend: The group's back end. The default is ``self.backend``.
        """
        backend = backend or self.backend
        if backend == "fake":
            init_fake_group(self.rank, self.world_size)
        else:
            self._init_default_group(backend, bind_to_gpu=eager_init)

    def destroy_pg(self, device_id: int | None = None) -> None:
        """Wait for all ranks, and destroy the default process group.

        Args:
            device_id: The index of the GPU on which to wait. The default is the current one.
        """
        if self.device_type == "cpu":
            dist.barrier()
        else:
            current = torch.accelerator.current_device_index()
            dist.barrier(device_ids=[current if device_id is None else device_id])
        dist.destroy_process_group()


class DTensorOpTestBase(DTensorHelpers, MultiThreadedTestCase):
    """A ``MultiThreadedTestCase`` with ``NUM_DEVICES`` ranks, which share any GPUs that there are.

    Args:
        methodName: The test method to run, as for ``unittest.TestCase``.
    """

    world_size = DefaultWorldSize(lambda test: NUM_DEVICES)

    @property
    def device_type(self) -> Any:
        """The type of the GPUs, or ``"cpu"`` if there are none."""
        return gpus.get_devtype().type


class DTensorContinuousTestBase(DTensorHelpers, MultiProcContinuousTest):
    """A ``MultiProcContinuousTest`` with the helpers of ``DTensorTestBase``.

    There is one rank for each GPU, or one on the CPU, unless the class sets ``world_size``.

    Args:
        methodName: The test method to run, as for ``unittest.TestCase``.
    """

    world_size = DefaultWorldSize(lambda test: gpus.gpu_count() or 1)

    @classmethod
    def backend_str(cls) -> str:
        """Return the usual back end of the GPUs, or gloo if there are none."""
        return gpus.default_backend()

    @classmethod
    def _init_pg(cls, rank: int, world_size: int, rdvz_file: str) -> None:
        if gpus.gpu_type():
            gpus.require_gpus(world_size)
            gpus.use_gpu(local_rank_of(rank))
        super()._init_pg(rank, world_size, rdvz_file)


TEST_GPU_NUM = DEFAULT_WORLD_SIZE
"""The number of ranks of a ``ShardedTensorTestBase``."""


class ShardedTensorTestBase(MultiProcessTestCase):
    """Runs each test in four new ranks. ``@with_comms`` gives them a process group and RPC.

    Args:
        methodName: The test method to run, as for ``unittest.TestCase``.
    """

    import_once = True

    def setUp(self) -> None:
        """Start the ranks."""
        super().setUp()
        self._spawn_processes()

    def init_pg(self, backend: str = "nccl") -> None:
        """Create the default process group, or skip if its back end has too few GPUs.

        Args:
            backend: The group's back end.
        """
        self._init_default_group(backend)

    def init_rpc(self) -> None:
        """Start RPC, in which rank 0 is called ``worker0``."""
        from torch.distributed import rpc

        options = rpc.TensorPipeRpcBackendOptions(init_method=self.init_method)
        if gpus.gpu_type():
            for peer in range(self.world_size):
                options.set_device_map(f"worker{peer}", {peer: self.rank, self.rank: peer})
        rpc.init_rpc(f"worker{self.rank}", None, self.rank, self.world_size, options)

    def init_comms(self, init_rpc: bool = True, backend: str = "nccl") -> None:
        """Start RPC and create the default process group, or skip if there are too few GPUs.

        Args:
            init_rpc: Whether to start RPC.
            backend: The group's back end.
        """
        if gpus.needs_gpus(backend):
            gpus.require_gpus(self.world_size)
            if backend != gpus.default_backend():
                raise unittest.SkipTest(f"These GPUs do not use {backend}")
        if init_rpc:
            self.init_rpc()
        self.init_pg(backend=backend)

    def destroy_comms(self, destroy_rpc: bool = True) -> None:
        """Wait for all ranks, and undo ``init_comms``.

        Args:
            destroy_rpc: Whether RPC was started.
        """
        dist.barrier()
        if destroy_rpc:
            dist.rpc.shutdown()
        dist.destroy_process_group()

    def assert_sharded_tensor_equal(self, st1: Any, st2: Any) -> None:
        """Assert that two sharded tensors have the same layout, and the same shards on this rank.

        Args:
            st1: The actual ``ShardedTensor``.
            st2: The expected one.
        """
        self.assertEqual(_describe_sharded(st1), _describe_sharded(st2))


def _describe_sharded(tensor: Any) -> dict[str, Any]:
    return {
        "local shards": [(shard.tensor, shard.metadata) for shard in tensor.local_shards()],
        "metadata": tensor.metadata(),
        "sharding spec": tensor.sharding_spec(),
        "ranks with remote shards": len(tensor.remote_shards()),
    }


def with_comms(eager_init: Any = False, backend: str | None = None, init_rpc: bool = True) -> Any:
    """Run a test with a default process group. The parentheses are optional.

    It calls the class's ``init_pg`` and ``destroy_pg``, or on a ``ShardedTensorTestBase`` its
    ``init_comms`` and ``destroy_comms``. A class that has neither makes its group itself.

    Args:
        eager_init: Whether to bind the group to the rank's GPU, so that it connects at once.
        backend: The group's back end. The default is the class's.
        init_rpc: On a ``ShardedTensorTestBase``, whether to start RPC too.
    """
    if callable(eager_init):
        return with_comms(False, backend, init_rpc)(eager_init)

    def decorate(test: Function) -> Function:
        @functools.wraps(test)
        def in_group(self: Any, *args: Any, **kwargs: Any) -> Any:
            if hasattr(self, "init_comms"):
                self.init_comms(init_rpc=init_rpc, backend=backend or "nccl")
                destroy = functools.partial(self.destroy_comms, destroy_rpc=init_rpc)
            elif hasattr(self, "init_pg"):
                self.init_pg(eager_init, backend)
                destroy = self.destroy_pg
            else:
                return test(self, *args, **kwargs)
            try:
                result = test(self, *args, **kwargs)
            except Exception:
                # There is no barrier here, since the other ranks may never reach it.
                if dist.is_initialized():
                    dist.destroy_process_group()
                raise
            destroy()
            return result

        return in_group

    return each_test(decorate)
