"""Running the tests of a DTensor class in one process, in which ``LocalTensor`` plays all ranks."""

import functools
import unittest
from collections.abc import Callable, Collection
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist

from devtest._compat import torch_distributed, torch_state
from devtest._compat.torch_distributed import local_tensor
from devtest.core.marks import Function
from devtest.distributed.case import DefaultWorldSize
from devtest.distributed.dtensor import (
    NUM_DEVICES,
    DTensorContinuousTestBase,
    DTensorHelpers,
    DTensorOpTestBase,
    DTensorTestBase,
)
from devtest.distributed.fake_group import init_fake_group

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

__unittest = __tracebackhide__ = True


class _AllRanksInOneProcess(DTensorHelpers):
    """Makes a base class start no ranks."""

    is_local_tensor_enabled = True
    stops_on_device_fault = True
    _starts_ranks = False

    @property
    def rank(self) -> Any:
        """An integer that has another value for each rank."""
        ranks = range(self.world_size)
        return torch.SymInt(local_tensor().LocalIntNode(dict(zip(ranks, ranks, strict=True))))

    @rank.setter
    def rank(self, value: int) -> None:
        pass

    def _start_processes(self, proc: object) -> None:
        """Start nothing, so that the test method runs in this process."""

    def _callSetUp(self) -> None:
        self.addCleanup(torch_distributed.forget_dtensor_generator)
        self.addCleanup(torch_distributed.enable_record_function, True)
        torch_distributed.enable_record_function(False)
        super()._callSetUp()

    def _get_local_tensor_mode(self) -> Any:
        return local_tensor().LocalTensorMode(frozenset(range(self.world_size)))

    def build_device_mesh(self) -> "DeviceMesh":
        """Return a mesh with one dimension that has all the ranks."""
        with local_tensor().maybe_disable_local_tensor_mode():
            return super().build_device_mesh()

    def init_manual_seed_for_rank(self) -> None:
        """Seed the one generator that the ranks share."""
        torch.manual_seed(0)


class _FakeGroupForEachTest(_AllRanksInOneProcess):
    """Makes ``with_comms`` create a fake process group."""

    def init_pg(self, eager_init: bool = False, backend: str | None = None) -> None:
        """Make the default process group a fake one.

        Args:
            eager_init: It is not used.
            backend: It is not used.
        """
        init_fake_group(0, self.world_size)
        self.addCleanup(self._destroy_default_group)

    def destroy_pg(self, device_id: int | None = None) -> None:
        """Destroy the default process group.

        Args:
            device_id: It is not used.
        """
        dist.destroy_process_group()


class LocalDTensorTestBase(_FakeGroupForEachTest, DTensorTestBase):
    """A ``DTensorTestBase`` whose tests run in this process, with a fake process group.

    Args:
        methodName: The test method to run, as for ``unittest.TestCase``.
    """


class LocalDTensorOpTestBase(_FakeGroupForEachTest, DTensorOpTestBase):
    """A ``DTensorOpTestBase`` whose tests run in this process, with a fake process group.

    Args:
        methodName: The test method to run, as for ``unittest.TestCase``.
    """


class LocalDTensorContinuousTestBase(_AllRanksInOneProcess, DTensorContinuousTestBase):
    """A ``DTensorContinuousTestBase`` whose tests run in this process, with one fake group.

    Args:
        methodName: The test method to run, as for ``unittest.TestCase``.
    """

    world_size = DefaultWorldSize(lambda test: NUM_DEVICES)

    def _after_set_up(self) -> None:
        """Do nothing: the group exists before ``setUp``."""

    def _callSetUp(self) -> None:
        if not dist.is_initialized():
            init_fake_group(0, self.world_size)
            self.addClassCleanup(self._destroy_default_group)
        super()._callSetUp()


def create_local_tensor_test_class(
    orig_cls: type,
    skipped_tests: Collection[str] | None = None,
    base_class: type = LocalDTensorTestBase,
) -> type:
    """Return a copy of a class, with ``WithLocalTensor`` after its name, that starts no ranks.

    Each test that the class itself defines runs in torch's ``LocalTensorMode``.

    Args:
        orig_cls: A class of DTensor tests. Instantiate its parametrized tests first.
        skipped_tests: The names of the tests that need real ranks.
        base_class: The ``Local`` counterpart of the base of ``orig_cls``.
    """
    members = dict(vars(orig_cls))
    for name in members:
        if name.startswith("test_") and callable(test := getattr(orig_cls, name)):
            members[name] = _in_local_tensor_mode(test)
            if name in (skipped_tests or ()):
                members[name] = unittest.skip("It does not run with LocalTensor")(members[name])
    bases = dict.fromkeys([base_class, *orig_cls.__bases__])
    return type(f"{orig_cls.__name__}WithLocalTensor", tuple(bases), members)


def _in_local_tensor_mode(test: Function) -> Function:
    @functools.wraps(test)
    def in_mode(self: _AllRanksInOneProcess, *args: Any, **kwargs: Any) -> Any:
        torch_state.reset_dynamo()
        with self._get_local_tensor_mode():
            return test(self, *args, **kwargs)

    return in_mode


def map_local_for_rank(rank: Any, func: Callable[[int], Any]) -> Any:
    """Return ``func(rank)``. With ``LocalTensor``, call it for each rank and combine the results.

    Args:
        rank: The test's ``self.rank``.
        func: A function of an ordinary integer.
    """
    return local_tensor().maybe_run_for_local_tensor(func)(rank)


def map_local_tensor_for_rank(tensor: Any, rank: Any, func: Callable[[Any, int], Any]) -> Any:
    """Return ``func(tensor, rank)``, for each rank as in ``map_local_for_rank``.

    Args:
        tensor: A tensor, which may be a ``LocalTensor``.
        rank: The test's ``self.rank``.
        func: A function of one rank's tensor and that rank.
    """
    return local_tensor().maybe_run_for_local_tensor(func)(tensor, rank)


def reduce_local_int(val: torch.SymInt, func: Callable[[dict[int, int]], Any]) -> Any:
    """Return ``func`` of all the values of an integer that differs between ranks.

    Args:
        val: An integer that was computed in a ``LocalTensorMode``.
        func: A function of a dictionary from each rank to its value.
    """
    return func(torch_distributed.values_by_rank(val))
