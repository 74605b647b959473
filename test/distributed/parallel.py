"""Tests of DTensor and FSDP for ranks to run. Some of them go wrong on purpose."""

import atexit
import copy
import functools
import os
import threading
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

import devtest
from devtest import with_comms

WORD_AT_IMPORT = os.environ.get("WORD", "")
if os.environ.get("PARENT", str(os.getpid())) != str(os.getpid()):
    with open("imports.txt", "a") as file:
        print(os.getpid(), file=file)
    if WORD_AT_IMPORT == "thread":
        (HELPER := threading.Thread(target=threading.Event().wait, daemon=True)).start()
    if WORD_AT_IMPORT == "error":
        raise LookupError("raised by the import")
    atexit.register(Path(f"exit-{os.getpid()}").absolute().touch)
CHANGED_BY_TESTS = []


class Pair(devtest.DTensorTestBase):
    world_size = 2
    rank_timeout = 60

    def note(self, text):
        Path(f"{self.rank}.txt").write_text(str(text))


class Imports(Pair):
    def test_state(self):
        CHANGED_BY_TESTS.append(self.rank)
        print("printed by", self.rank)
        self.note([WORD_AT_IMPORT, CHANGED_BY_TESTS, os.environ["RANK"]])

    def test_thread(self):
        self.assertTrue(HELPER.is_alive())

    def test_crash(self):
        if self.rank:
            os._exit(7)


class Halved(devtest.DTensorTestBase):
    @property
    def world_size(self):
        return super().world_size // 2

    def test_size(self):
        self.assertEqual(self.world_size, int(os.environ["WORLD_SIZE"]))


class Sharding(Pair):
    @with_comms
    def test_helpers(self):
        mesh = self.build_device_mesh()
        self.assertEqual((mesh.device_type, mesh.size(), dist.get_backend()), ("cpu", 2, "gloo"))
        self._test_op(mesh, torch.add, torch.randn(4, 3), other=torch.randn(4, 3))
        self._test_op_on_dtensor(torch.neg, distribute_tensor(torch.randn(4), mesh, [Shard(0)]))
        converter = devtest.DTensorConverter(mesh, ([torch.ones(4, 3)], 5), {"y": torch.ones(1, 2)})
        seen = [(x.placements[0], n, kwargs["y"].placements[0]) for ([x], n), kwargs in converter]
        expected = [(x, 5, y) for x in (Replicate(), Shard(0)) for y in (Replicate(), Shard(1))]
        self.assertListEqual(seen, expected)

    @with_comms
    def test_wrong_when_sharded(self):
        def doubles_shards(x):
            return x * 2 if getattr(x, "placements", ()) == (Shard(0),) else x

        self._test_op(self.build_device_mesh(), doubles_shards, torch.ones(4))

    @with_comms
    def test_sparse_argument(self):
        self._test_op(self.build_device_mesh(), torch.neg, torch.ones(4).to_sparse())

    @with_comms()
    def test_wrong_on_rank_1(self):
        x = distribute_tensor(torch.arange(2), self.build_device_mesh(), [Shard(0)])
        self.assertEqual(x.to_local(), torch.tensor([0]))

    @with_comms
    def test_false(self):
        return False

    @with_comms(backend="nccl")
    def test_nccl(self):
        self.fail("There is no GPU.")

    @with_comms
    @devtest.with_temp_dir
    def test_folder(self):
        Path(self.temp_dir, str(self.rank)).touch()
        dist.barrier()
        self.assertCountEqual(os.listdir(self.temp_dir), ["0", "1"])
        self.note(self.temp_dir)


class Generic(Pair):
    @with_comms
    def test_mesh(self, device):
        self.assertEqual(self.build_device_mesh().device_type, device)


devtest.instantiate_device_type_tests(Generic, globals(), only_for="cpu")


class Ops(devtest.DTensorOpTestBase):
    world_size = 2

    @with_comms
    def test_sum(self):
        x = distribute_tensor(torch.arange(4), self.build_device_mesh(), [Shard(0)])
        self.assertEqual(x.sum().full_tensor(), 6)


class Continuous(devtest.DTensorContinuousTestBase):
    world_size = 2
    test_sum = Ops.test_sum


class Sharded(devtest.ShardedTensorTestBase):
    world_size = 2

    @with_comms(backend="gloo")
    def test_equal(self):
        from torch.distributed._shard import sharded_tensor, sharding_spec

        spec = sharding_spec.ChunkShardingSpec(0, ["rank:0/cpu", "rank:1/cpu"])
        ones, same, other = (sharded_tensor.full(spec, [4], x, init_rrefs=True) for x in (1, 1, 0))
        self.assert_sharded_tensor_equal(ones, same)
        with self.assertRaises(AssertionError):
            self.assert_sharded_tensor_equal(ones, other)

    @with_comms
    def test_default_backend(self):
        self.fail("There is no GPU.")


class Training:
    world_size = 2

    def train(self):
        from torch.distributed.fsdp import fully_shard

        device = devtest.get_devtype()
        whole = devtest.MLP(8, device, with_buffer=True)
        mesh = dist.init_device_mesh(device.type, (self.world_size,))
        sharded = fully_shard(copy.deepcopy(whole), mesh=mesh)
        x = torch.randn(3, 8, device=device)
        for model in (whole, sharded):
            model(x).sum().backward()
        return whole, sharded

    def test_parity(self):
        calls = []

        def counting(name, real):
            return lambda *args, **kwargs: (calls.append(name), real(*args, **kwargs))[1]

        gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
        scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)
        checked = functools.partial(
            devtest.reduce_scatter_with_assert, self, scatter, lambda out: calls.append(out.dtype)
        )
        with (
            devtest.patch_all_gather(counting("gather", gather)),
            devtest.patch_reduce_scatter(checked),
        ):
            whole, sharded = self.train()
        self.assertListEqual(calls, ["gather", torch.float32])
        devtest.check_sharded_parity(self, whole, sharded)

    def test_wrong_gradient(self):
        whole, sharded = self.train()
        whole.out_proj.bias.grad[-1] += 1  # It is in the shard of rank 1.
        devtest.check_sharded_parity(self, whole, sharded)


class NeedsGpus(Training, devtest.FSDPTest):
    pass


class OnCpu(Training, devtest.FSDPTest):
    allow_cpu = True


class OnCpuContinuous(Training, devtest.FSDPTestContinuous):
    allow_cpu = True


class Threaded(Training, devtest.FSDPTestMultiThread):
    pass


class VendorsOwn(devtest.FSDPTest):
    world_size = 2

    @classmethod
    def _run(cls, rank, test_name, file_name, pipe, **kwargs):
        self = cls(test_name)
        self.rank, self.file_name = rank, file_name
        dist.init_process_group("gloo", self.init_method, rank=rank, world_size=2)
        self.run_test(test_name, pipe)
        dist.barrier()

    def test_group(self):
        self.assertEqual(self.process_group.size(), 2)
