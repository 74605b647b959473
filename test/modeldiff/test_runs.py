import pytest
import torch
from harness import python, write

from devtest import diff_runs, dump, record

X = torch.arange(1.0, 36.0).view(5, 7)


def over_ranks(folder, parts, **tags):
    for rank, part in enumerate(parts):
        with record(None, folder, rank=rank, overwrite=True):
            dump("x", part, **tags)
    return folder


@pytest.mark.parametrize("dim", [0, -1])
@pytest.mark.parametrize("is_declared", [False, True])
def test_uneven_shards_are_concatenated_in_order(dim, is_declared, save, diff):
    whole, tags = torch.randn(1200, 1000), {"shard": dim} if is_declared else {}
    save("a", {"x": whole[None]})
    over_ranks("b", whole.tensor_split(11, dim), **tags)
    assert diff("a", "b").status == diff("b", "a").status == 0
    whole[1100, 900] += 40
    over_ranks("b", whole.tensor_split(11, dim), **tags)
    assert diff("a", "b").first["details"]["worst"]["at"] == [1100, 900]


def test_a_sum_is_never_guessed(save, diff):
    save("a", {"x": X}), over_ranks("b", [X - 1, torch.ones(5, 7)])
    assert (done := diff("a", "b")).status == 1 and "--shard" in done.text
    assert diff("a", "b", "--shard", "x=sum").status == 0
    assert diff("a", over_ranks("c", [X / 2, X / 2], shard="sum")).status == 0


def test_replicas_must_agree(save, diff):
    save("a", {"x": X})
    assert diff("a", over_ranks("b", [X, X, X])).status == 0
    over_ranks("b", [X, X, X * 1.001])
    assert "in the candidate, rank 2 differs from rank 0" in diff("a", "b").text
    assert diff("b", "a").status == diff("b", "b", "--shard", "x=replicated").status == 1


def test_equal_worlds_are_compared_rank_by_rank():
    result = diff_runs(over_ranks("a", [X, -X]), over_ranks("b", [X, X]))
    assert [(row.key.rank, row.passed) for row in result.rows] == [(0, True), (1, False)]


def test_different_worlds(diff):
    over_ranks("a", X.tensor_split(2), shard=0), over_ranks("b", X.tensor_split(3, 1), shard=1)
    assert diff("a", "b").status == 0
    assert diff("a", over_ranks("c", X.tensor_split(4))).status == 0


def test_shards_that_do_not_fit(save, diff):
    save("a", {"x": X})
    for how in (0, 5, "sum"):
        assert "cannot be" in diff("a", over_ranks("b", [X, X.T], shard=how)).first["reasons"][0]
    assert "shape" in diff("a", over_ranks("c", [X[:3]], shard=0)).first["reasons"][0]


def test_pipeline_stages_keep_their_order():
    with record(None, "a"):
        for name, rank in (("first", 1), ("second", 0), ("third", 1)):
            dump(name, X, rank=rank)
    assert [row.key.name for row in diff_runs("a", "a").rows] == ["first", "second", "third"]


@pytest.mark.launchers
def test_dtensors_on_a_mesh_of_real_ranks(tmp_path, save, diff):
    source = """
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

        class TestIt(devtest.DistributedTestBase):
            world_size = 4

            def test_it(self):
                self.create_pg("cpu")
                mesh, x = init_device_mesh("cpu", (2, 2)), torch.arange(1.0, 36.0).view(5, 7)
                with devtest.record(None, "b"):
                    devtest.dump("tiles", distribute_tensor(x, mesh, [Shard(1), Shard(0)]))
                    devtest.dump("rows", distribute_tensor(x, mesh, [Shard(0), Shard(0)]))
                    devtest.dump("copies", distribute_tensor(x, mesh, [Replicate(), Shard(1)]))
                    devtest.dump("terms", DTensor.from_local(x / 4, mesh, [Partial()] * 2))
                    devtest.dump("mean", DTensor.from_local(x, mesh, [Partial("avg")] * 2))
    """
    assert (done := python(tmp_path, write(tmp_path, source))).returncode == 0, done.stderr
    save("a", dict.fromkeys(["tiles", "rows", "copies", "terms", "mean"], X))
    assert "OK (5 tensors: 5 equal)" in diff("a", "b").text


@pytest.mark.parametrize("options", [(), ("--only", "y")])
def test_a_tensor_that_one_of_the_same_ranks_lacks_fails(save, diff, options):
    values = {"x": torch.randn(8), "y": torch.randn(8)}
    for rank in range(2):
        save("a", values, rank=rank)
        save("b", {"x": values["x"]} if rank else values, rank=rank)
    first = diff("a", "b", *options).first
    assert (first["name"], first["rank"], first["status"]) == ("y", 1, "only_in_reference")
    assert diff("b", "a", *options).first["status"] == "only_in_candidate"
    assert diff("a", "b", "--shard", "y=replicated", *options).status == 0
