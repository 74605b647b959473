"""The base classes for tests of FSDP, and helpers that check and intercept what it does."""

import functools
import importlib
import inspect
import unittest
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager
from multiprocessing.connection import Connection
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist

from devtest._compat import torch_distributed, torch_state
from devtest._compat.torch_distributed import FSDP_PARAM_GROUP
from devtest.core.marks import Decorator, Function, decorator_factory, each_test
from devtest.distributed import gpus
from devtest.distributed.case import (
    DefaultWorldSize,
    MultiProcContinuousTest,
    MultiProcessTestCase,
    MultiThreadedTestCase,
)
from devtest.distributed.decorators import run_subtests
from devtest.distributed.fake_group import init_fake_group
from devtest.distributed.ranks import local_rank_of

__unittest = __tracebackhide__ = True

Patch = AbstractContextManager[Any]


class _FSDPHelpers(MultiProcessTestCase):
    """What the base classes for FSDP share."""

    world_size = DefaultWorldSize(lambda test: gpus.gpu_count() or 1)
    import_once = True
    allow_cpu = False
    run_subtests = run_subtests

    @property
    def process_group(self) -> "dist.ProcessGroup":
        """The default process group."""
        return torch_distributed.default_group()

    def _skip_without_gpus(self) -> None:
        needed = max(1, self.world_size)
        if gpus.gpu_type():
            gpus.require_gpus(needed)
        elif not self.allow_cpu:
            advice = "Use --simulate cuda, or set `allow_cpu = True` on the class"
            raise unittest.SkipTest(f"{gpus.too_few_gpus(needed)}. {advice}")


class FSDPTest(_FSDPHelpers):
    """Runs each test in new ranks, one for each GPU, that already have a process group.

    A test is skipped if there are fewer GPUs than ranks.

    Args:
        methodName: The test method to run, as for ``unittest.TestCase``.

    Attributes:
        allow_cpu: Whether to run the tests on the CPU, with gloo, if there is no GPU at all.
        fake_pg: Whether the group has the back end ``"fake"``.
    """

    destroy_pg_upon_exit = False  # An override of _run uses the group after run_test.

    def setUp(self) -> None:
        """Start the ranks, unless they would only skip."""
        super().setUp()
        # A vendor's own _run may use devices that torch.accelerator does not count.
        if inspect.getattr_static(self, "_run") is vars(FSDPTest)["_run"]:
            self._skip_without_gpus()
        self._spawn_processes()

    @classmethod
    def _run(
        cls, rank: int, test_name: str, file_name: str, parent_pipe: Connection, **kwargs: Any
    ) -> None:
        test = cls(test_name)
        test.rank, test.file_name = rank, file_name
        test._skip_without_gpus()
        gpu = gpus.use_gpu(test.local_rank)
        if kwargs.get("fake_pg"):
            init_fake_group(rank, test.world_size)
        else:
            test._init_default_group(gpus.default_backend())
        # A rank that skipped at once would otherwise leave while the others are connecting.
        dist.barrier(device_ids=None if gpu is None else [gpu.index])
        test.run_test(test_name, parent_pipe)
        if dist.is_initialized():
            dist.destroy_process_group()


class FSDPTestContinuous(_FSDPHelpers, MultiProcContinuousTest):
    """Like ``FSDPTest``, but all the tests of a class share their ranks and their process group.

    Args:
        methodName: The test method to run, as for ``unittest.TestCase``.
    """

    @classmethod
    def backend_str(cls) -> str:
        """Return the usual back end of the GPUs, or gloo if there are none."""
        return gpus.default_backend()

    def _after_set_up(self) -> None:
        self._skip_without_gpus()
        super()._after_set_up()

    @classmethod
    def _init_pg(cls, rank: int, world_size: int, rdvz_file: str) -> None:
        gpus.use_gpu(local_rank_of(rank))
        super()._init_pg(rank, world_size, rdvz_file)

    def _set_up_rank(self) -> None:
        torch_state.reset_dynamo()
        super()._set_up_rank()


class FSDPTestMultiThread(_FSDPHelpers, MultiThreadedTestCase):
    """A ``MultiThreadedTestCase`` with one rank for each GPU, or with one rank on the CPU.

    Args:
        methodName: The test method to run, as for ``unittest.TestCase``.
    """

    def perThreadSetUp(self) -> None:
        """Empty the caches of ``torch.compile``."""
        torch_state.reset_dynamo()


def check_sharded_parity(
    cls: Any,
    replicated_module: torch.nn.Module,
    sharded_module: torch.nn.Module,
    prefixes_to_ignore: tuple[str, ...] = (),
) -> None:
    """Assert that this rank's parameters and gradients are shards of those of a whole module.

    Args:
        cls: The running test.
        replicated_module: The reference, with ordinary tensors.
        sharded_module: The module whose parameters are DTensors.
        prefixes_to_ignore: Text to remove from the names of the sharded module's parameters.
    """
    from torch.distributed.tensor import DTensor, Shard, distribute_tensor

    def check(name: str, sharded: Any, whole: torch.Tensor, mesh: Any, placements: Any) -> None:
        cls.assertIsInstance(sharded, DTensor, name)
        expected = distribute_tensor(whole, mesh, placements)
        cls.assertEqual(sharded.to_local(), expected.to_local(), msg=f"In {name}")

    references = dict(replicated_module.named_parameters())
    parameters: dict[str, Any] = dict(sharded_module.named_parameters())
    names = list(parameters)
    for prefix in prefixes_to_ignore:
        names = [name.replace(prefix, "") for name in names]
    cls.assertListEqual(names, list(references))
    for (name, reference), parameter in zip(references.items(), parameters.values(), strict=True):
        cls.assertIsInstance(parameter, DTensor, name)
        layout = parameter.device_mesh, parameter.placements
        if parameter.placements == (Shard(0), Shard(0)):
            cls.fail(f"{name} is sharded twice along dimension 0, so compare its full_tensor().")
        check(name, parameter, reference, *layout)
        if reference.grad is None:
            cls.assertIsNone(parameter.grad, f"{name}.grad")
        else:
            check(f"{name}.grad", parameter.grad, reference.grad, *layout)


@decorator_factory
def compiled_fsdp_test(compile_compute_on_module: type | None = None) -> Decorator:
    """Run a test as it is, and then with a ``fully_shard`` that also compiles its module.

    The second run needs Triton and a GPU. The test's file must import ``fully_shard`` by name.

    Args:
        compile_compute_on_module: The class of the modules to compile. By default, any.
    """

    def shard_and_compile(module: Any, **kwargs: Any) -> Any:
        result = importlib.import_module("torch.distributed.fsdp").fully_shard(module, **kwargs)
        if compile_compute_on_module is None or isinstance(module, compile_compute_on_module):
            module.compile()
        return result

    def decorate(test: Function) -> Function:
        @functools.wraps(test)
        def in_both_modes(*args: Any, **kwargs: Any) -> Any:
            result = test(*args, **kwargs)
            if not torch_distributed.can_compile_for_gpu():
                warnings.warn("Without Triton and a GPU, only the eager half ran.", stacklevel=2)
                return result
            with (
                mock.patch.dict(inspect.unwrap(test).__globals__, fully_shard=shard_and_compile),
                torch_distributed.compiling_in_one_thread(),
            ):
                return test(*args, **kwargs)

        return in_both_modes

    return each_test(decorate)


def reduce_scatter_with_assert(
    cls: Any,
    orig_reduce_scatter: Function,
    assert_fn: Callable[[torch.Tensor], object],
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Check the output tensor of a reduce-scatter, and then run it. Use it with ``partial``.

    Args:
        cls: The running test.
        orig_reduce_scatter: The real collective.
        assert_fn: It is called with the output tensor, before that is filled.
        *args: The collective's positional arguments.
        **kwargs: Its keyword arguments.
    """
    assert_fn(args[0] if args else kwargs["output"])
    return orig_reduce_scatter(*args, **kwargs)


def _patch_collective(name: str, replacement: Function) -> Patch:
    """Replace the function that FSDP calls, which was renamed in torch 2.13."""
    older = {"all_gather": "all_gather_into_tensor", "reduce_scatter": "reduce_scatter_tensor"}
    current = f"{name}_single"
    return mock.patch.object(dist, current if hasattr(dist, current) else older[name], replacement)


def patch_all_gather(new_all_gather_into_tensor: Function) -> Patch:
    """Replace FSDP's all-gather in a ``with`` block.

    Args:
        new_all_gather_into_tensor: The function to call in its place.
    """
    return _patch_collective("all_gather", new_all_gather_into_tensor)


def patch_reduce_scatter(new_reduce_scatter_tensor: Function) -> Patch:
    """Replace FSDP's reduce-scatter in a ``with`` block.

    Args:
        new_reduce_scatter_tensor: The function to call in its place.
    """
    return _patch_collective("reduce_scatter", new_reduce_scatter_tensor)


def patch_all_reduce(new_all_reduce: Function) -> Patch:
    """Replace ``dist.all_reduce`` in a ``with`` block.

    Args:
        new_all_reduce: The function to call in its place.
    """
    return mock.patch.object(dist, "all_reduce", new_all_reduce)


def patch_foreach_all_gather(new_foreach_all_gather: Function) -> Patch:
    """Replace FSDP's ``foreach_all_gather`` in a ``with`` block.

    Args:
        new_foreach_all_gather: The function to call in its place.
    """
    return mock.patch(f"{FSDP_PARAM_GROUP}.foreach_all_gather", new_foreach_all_gather)


def patch_foreach_reduce(new_foreach_reduce: Function) -> Patch:
    """Replace FSDP's ``foreach_reduce`` in a ``with`` block.

    Args:
        new_foreach_reduce: The function to call in its place.
    """
    return mock.patch(f"{FSDP_PARAM_GROUP}.foreach_reduce", new_foreach_reduce)


def patch_unshard(new_unshard: Function) -> Patch:
    """Replace FSDP's ``FSDPParamGroup.unshard`` in a ``with`` block.

    Args:
        new_unshard: The method to call in its place.
    """
    return mock.patch(f"{FSDP_PARAM_GROUP}.FSDPParamGroup.unshard", new_unshard)


def patch_reshard(new_reshard: Function) -> Patch:
    """Replace FSDP's ``FSDPParamGroup.reshard`` in a ``with`` block.

    Args:
        new_reshard: The method to call in its place.
    """
    return mock.patch(f"{FSDP_PARAM_GROUP}.FSDPParamGroup.reshard", new_reshard)


def patch_post_backward(new_post_backward: Function) -> Patch:
    """Replace FSDP's ``FSDPParamGroup.post_backward`` in a ``with`` block.

    Args:
        new_post_backward: The method to call in its place.
    """
    return mock.patch(f"{FSDP_PARAM_GROUP}.FSDPParamGroup.post_backward", new_post_backward)


def patch_register_post_backward_hook_backward(new_backward: Function) -> Patch:
    """Replace FSDP's ``RegisterPostBackwardFunction.backward`` in a ``with`` block.

    Args:
        new_backward: The function to call in its place.
    """
    return mock.patch(f"{FSDP_PARAM_GROUP}.RegisterPostBackwardFunction.backward", new_backward)
