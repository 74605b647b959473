"""The fake process group, and the classes in which ``LocalTensor`` plays all ranks."""

import harness
import pytest
import torch
import torch.distributed as dist

import devtest

LOCAL = """
from torch.distributed.tensor import Shard, distribute_tensor

@devtest.instantiate_parametrized_tests
class TestIt(devtest.{base}):
    world_size = 2

    def shards(self):
        return distribute_tensor(torch.arange(4), self.build_device_mesh(), [Shard(0)]).to_local()

    @devtest.with_comms
    @devtest.parametrize("step", [2, 3])
    def test_shards(self, step):
        expected = devtest.map_local_for_rank(self.rank, lambda r: torch.arange(2) + step * r)
        self.assertEqual(self.shards(), expected)

    @devtest.with_comms
    def test_ranks(self):
        self.assertEqual(devtest.reduce_local_int(self.rank * 3, dict), {{0: 0, 1: 3}})
        starts = devtest.map_local_tensor_for_rank(self.shards(), self.rank, lambda x, r: x - 2 * r)
        self.assertEqual(starts, torch.arange(2))
        self.assertEqual(self.shards()[:1], self.rank * 2)
        self.assertNotEqual(self.shards()[:1], self.rank * 2 + 1)

    @unittest.expectedFailure
    def test_known(self):
        self.fail()

    def test_left_out(self):
        self.fail()

Local = devtest.create_local_tensor_test_class(TestIt, ["test_left_out"], devtest.Local{base})
del TestIt
"""

FAKE_GROUP = """
import sys, torch, torch.distributed as dist, devtest
assert "FAKE" not in dist.Backend._plugins
{first}
from devtest import FakeProcessGroup, FakeStore
{second}
dist.init_process_group("fake", store=FakeStore(), rank=3, world_size=8)
dist.all_reduce(torch.ones(2))
print(dist.get_rank(), "torch.testing._internal.distributed.fake_pg" in sys.modules)
"""
PEER = "import torch.testing._internal.distributed.fake_pg"


@pytest.mark.parametrize(
    "base", ["DTensorTestBase", "DTensorOpTestBase", "DTensorContinuousTestBase"]
)
def test_a_local_class_checks_every_rank(base):
    outcomes = harness.run(LOCAL.format(base=base))
    assert {name.split(".")[1]: kind for name, kind in outcomes.kinds.items()} == {
        "test_shards_step_2": "pass",
        "test_shards_step_3": "fail",
        "test_ranks": "pass",
        "test_known": "xfail",
        "test_left_out": "skip",
    }, outcomes.texts
    assert "TestItWithLocalTensor.test_ranks" in outcomes.kinds
    assert not dist.is_initialized()


@pytest.mark.slow
@pytest.mark.parametrize(("first", "second"), [("", ""), (PEER, ""), ("", PEER)])
def test_the_fake_back_end_is_registered_on_first_use(tmp_path, first, second):
    done = harness.python(tmp_path, "-c", FAKE_GROUP.format(first=first, second=second))
    assert done.stdout == f"3 {bool(first or second)}\n", done.stderr


def test_a_fake_group_for_dynamo_lasts_for_the_block():
    with devtest._dynamo_dist_per_rank_init(1, 4, fake_pg=True):
        assert (dist.get_backend(), dist.get_rank(), dist.get_world_size()) == ("fake", 1, 4)
    assert not dist.is_initialized()


@pytest.mark.parametrize(
    "step",
    [
        *("unshard", "reshard", "post_backward", "foreach_all_gather", "foreach_reduce"),
        "register_post_backward_hook_backward",
    ],
)
def test_a_patch_replaces_its_step_of_fsdp_for_the_block(step):
    from torch.distributed.fsdp import fully_shard

    def train():
        model = fully_shard(devtest.MLP(4), mesh=dist.init_device_mesh("cpu", (2,)))
        model(torch.ones(4, requires_grad=True)).sum().backward()

    def refuse(*args, **kwargs):
        raise LookupError(step)

    with devtest._dynamo_dist_per_rank_init(0, 2, fake_pg=True):
        with getattr(devtest, f"patch_{step}")(refuse), pytest.raises(LookupError, match=step):
            train()
        train()
