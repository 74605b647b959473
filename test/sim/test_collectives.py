"""The back end ``"nccl"`` on simulated CUDA, with two ranks."""

import copy
import functools
import multiprocessing

import pytest
import torch
import torch.distributed as dist
from torch import nn

from devtest import NeedsRealGpu, RaceError, assert_close

pytestmark = pytest.mark.forked_with_sim("cuda")


def on_two_ranks(function):
    """Turn a function of a rank's number into a test that runs it in two processes."""

    def test(tmp_path):
        def run(rank):
            torch.cuda.set_device(rank)
            torch.manual_seed(0)
            dist.init_process_group("nccl", (tmp_path / "store").as_uri(), rank=rank, world_size=2)
            function(rank)
            dist.barrier(device_ids=[rank])
            dist.destroy_process_group()

        other = multiprocessing.get_context("fork").Process(target=run, args=(1,), daemon=True)
        other.start()
        run(0)
        other.join()
        assert other.exitcode == 0

    return test


on_gpu = functools.partial(torch.tensor, device="cuda")


@on_two_ranks
def test_distributed_data_parallel(rank):
    assert dist.get_backend() == "nccl" and torch.cuda.nccl.version() >= (2, 18)
    whole, x = nn.Sequential(nn.Linear(2, 3), nn.BatchNorm1d(3)), torch.randn(8, 2)
    synced = nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(whole)).cuda()
    model = nn.parallel.DistributedDataParallel(synced, [rank], find_unused_parameters=True)
    for _ in range(3):  # From the second step on, it reports the times of the last.
        model(x.chunk(2)[rank].cuda()).sin().mean().backward()
        whole(x).sin().mean().backward()
    ours, expected = ([p.grad for p in m.parameters()] for m in (synced, whole))
    assert_close([ours, synced.state_dict()], [expected, whole.state_dict()], check_device=False)


@pytest.mark.skipif(torch.__version__ < "2.13", reason="FSDP resizes storages")
@on_two_ranks
def test_fully_sharded_training_on_the_default_mesh(rank):
    from torch.distributed.fsdp import fully_shard

    whole, x = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 2)).cuda(), torch.randn(8, 4)
    sharded = copy.deepcopy(whole)
    for module in (sharded[0], sharded[2], sharded):
        fully_shard(module)
    for model, batch in ((whole, x), (sharded, x.chunk(2)[rank])):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
        for _ in range(2):
            optimizer.zero_grad()
            model(batch.cuda()).sin().mean().backward()
            optimizer.step()
    assert_close([p.full_tensor() for p in sharded.parameters()], list(whole.parameters()))


@on_two_ranks
def test_a_sharded_model_is_initialized_in_place(rank):
    from torch.distributed.fsdp import fully_shard

    model = fully_shard(nn.Linear(4, 6, device="meta")).to_empty(device="cuda")
    model.reset_parameters()
    assert len(model.weight.full_tensor().unique()) == 24


@on_two_ranks
def test_collectives_write_on_their_stream_and_in_graphs(rank):
    x, graph, side = on_gpu([1.0]), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    with torch.cuda.graph(graph):
        dist.all_reduce(x)
    graph.replay()
    assert x.item() == 2
    with side:
        work = dist.all_reduce(x, async_op=True)
    work.wait()
    assert work.get_future().value()[0].is_cuda and x.add_(1).item() == 5
    with dist._coalescing_manager(device=x.device):
        dist.all_reduce(x)
    assert x.item() == 10
    with side:
        dist.all_reduce(x)
    with pytest.raises(RaceError, match=r"c10d\.allreduce_\.default writes it"):
        x.sum()


@on_two_ranks
def test_reductions_are_those_of_nccl(rank):
    def reduced(values, operation):
        dist.all_reduce(tensor := on_gpu(values[rank]), operation)
        return tensor.item()

    assert reduced([1.0, 2.0], dist.ReduceOp.AVG) == 1.5
    assert reduced([1, 4], dist.ReduceOp.AVG) == 2
    assert reduced([True, True], dist.ReduceOp.SUM) is True
    whole, part = on_gpu([2.0, 4.0]), on_gpu([0.0])
    dist.reduce_scatter_tensor(part, whole, dist.ReduceOp.AVG)
    assert part.item() == [2, 4][rank]
    dist.reduce(count := on_gpu([3, 6][rank]), 0, dist.ReduceOp.AVG)
    assert rank or count.item() == 4
    with pytest.raises(NeedsRealGpu, match="PREMUL_SUM"):
        reduced([1.0, 2.0], dist._make_nccl_premul_sum(0.5))
    with pytest.raises(ValueError, match=r"Cannot use ReduceOp\.BOR with NCCL"):
        reduced([1, 2], dist.ReduceOp.BOR)
    with pytest.raises(RuntimeError, match="No backend type associated with device type cpu"):
        dist.all_reduce(torch.ones(1))


@on_two_ranks
def test_gathering_scattering_and_sending(rank):
    def blank(*sizes):
        return [torch.empty(size, dtype=torch.int64, device="cuda") for size in sizes]

    def values(tensors):
        return [tensor.tolist() for tensor in tensors]

    dist.all_gather_object(numbers := [None, None], rank, dist.new_group([0, 1]))
    assert numbers == [0, 1]
    dist.all_gather(parts := blank(1, 2), on_gpu([[5], [6, 7]][rank]))
    assert values(parts) == [[5], [6, 7]]
    dist.all_to_all(parts := blank(1 + rank, 1 + rank), [on_gpu([rank]), on_gpu([rank, 9])])
    assert values(parts) == [[[0], [1]], [[0, 9], [1, 9]]][rank]
    dist.reduce_scatter(part := blank(1)[0], [on_gpu([1]), on_gpu([2])])
    assert part.item() == [2, 4][rank]
    dist.scatter(part, None if rank else [on_gpu([7]), on_gpu([8])])
    dist.gather(part, None if rank else (parts := blank(1, 1)))
    assert rank or values(parts) == [[7], [8]]
    steps = [(dist.isend, on_gpu([rank])), (dist.irecv, part)]
    for work in dist.batch_isend_irecv([dist.P2POp(*step, 1 - rank) for step in steps]):
        work.wait()
    assert part.item() == 1 - rank
    for dtype in (torch.bfloat16, torch.float8_e4m3fn):
        gathered = torch.empty(2, dtype=dtype, device="cuda")
        dist.all_gather_into_tensor(gathered, on_gpu([rank + 1.0]).to(dtype))
        assert gathered.float().tolist() == [1, 2]
