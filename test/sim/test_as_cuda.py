"""The public interfaces of ``torch.cuda`` and ``torch.accelerator``, and training code on them."""

import copy
import io
import os
import unittest

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.data import DataLoader

import devtest
from devtest import assert_close

pytestmark = pytest.mark.forked_with_sim("cuda")


def test_tensors_are_cuda_tensors():
    x = torch.arange(3.0).cuda(1)
    assert type(x) is torch.Tensor and x.is_cuda and x.get_device() == 1
    assert repr(x) == "tensor([0., 1., 2.], device='cuda:1')"
    assert x.type() == "torch.cuda.FloatTensor"
    with pytest.raises(TypeError, match="can't convert cuda:1"):
        x.numpy()
    with pytest.raises(torch.AcceleratorError, match="CUDA error: invalid device ordinal"):
        x.to("cuda:2")
    with torch.cuda.device_of(x):
        assert torch.from_dlpack(x).add_(1).device == x.device and x.tolist() == [1, 2, 3]


def test_the_legacy_tensor_types():
    x = torch.cuda.FloatTensor([1, 2])
    assert (x.device.type, x.tolist()) == ("cuda", [1, 2])
    assert torch.cuda.LongTensor(2, 3).shape == x.new(2, 3).shape == (2, 3)
    assert isinstance(x, torch.cuda.FloatTensor) and not isinstance(x, torch.cuda.HalfTensor)
    half = torch.ones(1).type(torch.cuda.HalfTensor)
    assert half.is_cuda and half.dtype is torch.float16 and half.type_as(x).dtype is x.dtype


def test_the_default_hardware():
    assert torch.get_device_module() is torch.cuda
    assert torch.cuda.is_available() and not torch.cuda.is_initialized()
    assert torch.cuda.device_count() == torch.accelerator.device_count() == 2
    assert torch.accelerator.current_accelerator(check_available=True) == torch.device("cuda")
    assert torch.cuda.get_device_capability("cuda:1") == (8, 0) and torch.cuda.is_bf16_supported()
    assert torch.cuda.is_initialized() and "simulated" in torch.cuda.get_device_name()
    assert torch.backends.cuda.is_built() and torch.version.cuda
    assert not torch.backends.cudnn.is_available()
    assert torch.bfloat16 in torch.accelerator.get_device_capability()["supported_dtypes"]
    with torch.cuda.nvtx.range("step"), torch.cuda.profiler.profile():
        assert torch.cuda.can_device_access_peer(0, 1)


@pytest.mark.forked_with_sim("CUDA: gpus=3, capability=7.5, memory=1MB")
def test_other_hardware_and_running_out_of_memory():
    os.environ["CUDA_VISIBLE_DEVICES"] = "2,0"
    assert torch.cuda.device_count() == 2
    properties = torch.cuda.get_device_properties(0)
    assert (properties.major, properties.minor, properties.pci_bus_id) == (7, 5, 2)
    kept = torch.ones(2**17, device="cuda")
    assert torch.cuda.mem_get_info() == (2**19, 2**20)
    for too_much in (lambda: torch.empty(2**50, device="cuda"), lambda: torch.cat([kept, kept])):
        with pytest.raises(torch.OutOfMemoryError, match="CUDA out of memory"):
            too_much()
    assert torch.cuda.memory_stats()["num_ooms"] == 2 and torch.cuda.memory_allocated() == 2**19
    torch.cuda.set_per_process_memory_fraction(0.25, 1)
    with pytest.raises(torch.OutOfMemoryError):
        kept.cuda(1)


def test_a_second_simulation_is_refused():
    devtest.enable_sim("cuda:gpus=2")
    for other in ("sim", "cuda:gpus=1"):
        with pytest.raises(devtest.UsageError, match="already simulates cuda"):
            devtest.enable_sim(other)


def test_the_current_device():
    with torch.cuda.device(1):
        made = [torch.ones(1).cuda(), torch.ones(1, device="cuda"), torch.tensor(1).to("cuda")]
        assert torch.accelerator.current_device_index() == 1
    assert [x.device.index for x in made] == [1, 1, 1] and torch.cuda.current_device() == 0
    torch.cuda.set_device(made[0].device)
    torch.set_default_device("cuda")
    assert nn.Linear(1, 1).weight.device.index == 1


def test_memory_statistics_count_blocks_of_512_bytes():
    x = torch.ones(200, device="cuda")
    assert torch.cuda.memory_allocated() == torch.accelerator.memory_allocated() == 1024
    del x
    torch.cuda.empty_cache()
    assert (torch.cuda.memory_reserved(), torch.cuda.max_memory_allocated()) == (0, 1024)
    assert "Allocated memory" in torch.cuda.memory_summary()
    torch.cuda.reset_peak_memory_stats()
    assert torch.cuda.max_memory_allocated() == 0


def test_streams_and_events():
    default, side = torch.cuda.current_stream(), torch.cuda.Stream(1, priority=-1)
    assert default == torch.cuda.default_stream() != side and len({default, side}) == 2
    with torch.cuda.stream(side):
        assert torch.cuda.current_stream() == torch.accelerator.current_stream() == side
        assert torch.cuda.current_device() == 1 and side.priority == -1
    with torch.Stream() as generic:
        assert torch.cuda.current_stream() == generic != default
    assert torch.cuda.current_stream() == default and isinstance(side, torch.Stream)
    start, end = torch.cuda.Event(enable_timing=True), torch.Event(enable_timing=True)
    start.record()
    torch.ones(1, device="cuda")
    end.record()
    end.synchronize()
    assert start.elapsed_time(end) > 0 and default.query()
    assert torch.Stream("cpu").device.type == "cpu"


def test_generators():
    torch.manual_seed(3)
    state, first = torch.cuda.get_rng_state(), torch.rand(3, device="cuda")
    assert torch.cuda.initial_seed() == 3
    torch.cuda.set_rng_state(state)
    with torch.random.fork_rng():
        assert torch.rand(3, device="cuda").equal(first)
    assert torch.rand(3, device="cuda").equal(first)
    generator = torch.Generator("cuda").manual_seed(3)
    assert torch.rand(3, device="cuda", generator=generator).equal(first)
    assert torch.randperm(4, device="cuda", generator=generator).sum() == 6


def test_a_generators_state_is_a_seed_and_an_offset():
    generator = torch.Generator("cuda").manual_seed(7)
    draws = [torch.rand(3, device="cuda", generator=generator) for _ in range(3)]
    assert generator.get_state().view(torch.int64).tolist() == [7, generator.get_offset()]
    generator.set_state(torch.tensor([7, generator.get_offset() // 3]).view(torch.uint8))
    assert torch.rand(3, device="cuda", generator=generator).equal(draws[1])
    assert len(torch.cat(draws).unique()) == 9
    before = torch.cuda.get_rng_state()
    functional.rrelu(-draws[0], training=False)
    assert torch.cuda.get_rng_state().equal(before)
    with pytest.raises(RuntimeError, match="RNG state is wrong size"):
        torch.cuda.set_rng_state(torch.get_rng_state())


def test_common_random_operators_never_touch_the_cpus_generator(monkeypatch):
    monkeypatch.setattr(torch, "default_generator", None)
    kept = functional.dropout(torch.randn(4000, device="cuda").abs().sign(), 0.25)
    assert_close(kept.unique().tolist(), [0.0, 4 / 3], rtol=1e-6, atol=0)
    assert abs(kept.mean().item() - 1) < 0.05


def test_calls_that_torch_routes_differently_on_cuda():
    scores, labels = torch.randn(5, 1, 3).log_softmax(2), torch.tensor([[1, 2]])
    loss = functional.ctc_loss(scores.cuda(), labels.cuda(), (5,), (2,))
    assert_close(loss.cpu(), functional.ctc_loss(scores, labels, (5,), (2,)))
    assert torch.zeros(2).fill_(loss).cuda(1).fill_(loss)[0].item() == loss.item()
    assert torch.linalg.svdvals(torch.eye(2).cuda(), driver="gesvd").tolist() == [1, 1]
    assert torch.backends.cuda.preferred_blas_library("cublaslt").name == "Cublaslt"
    with torch.autograd.profiler.emit_nvtx(), pytest.raises(torch.OutOfMemoryError):
        torch.arange(2**50, device="cuda")


def test_saving_and_loading():
    model, file = nn.Linear(2, 2).cuda(1), io.BytesIO()
    torch.save(model.state_dict(), file)
    for location, device in ((None, "cuda:1"), ("cpu", "cpu"), ({"cuda:1": "cuda:0"}, "cuda:0")):
        loaded = torch.load(io.BytesIO(file.getvalue()), location)
        assert loaded["weight"].device == torch.device(device)
        assert_close(loaded, model.state_dict(), check_device=False)
    assert_close(copy.deepcopy(model).weight, model.weight)


def test_a_tensor_with_a_pending_copy_is_an_ordinary_one_again_after_a_wait():
    host = torch.arange(4.0, device="cuda").to("cpu", non_blocking=True)
    part = host[1:]
    assert host.is_pinned() and host.shape == (4,) and torch.zeros_like(host).sum() == 0
    torch.cuda.synchronize()
    assert type(host) is type(part) is torch.Tensor and part.tolist() == [1, 2, 3]
    host.cuda(non_blocking=True)
    assert repr(host) == "tensor([0., 1., 2., 3.])" and type(copy.deepcopy(host)) is torch.Tensor


def test_mixed_precision_training_with_a_pinned_loader():
    model = nn.Sequential(
        nn.Conv1d(1, 4, 3), nn.BatchNorm1d(4), nn.Flatten(), nn.Linear(8, 2)
    ).cuda()
    optimizer, scaler = torch.optim.AdamW(model.parameters(), 0.05), torch.amp.GradScaler()
    inputs = torch.randn(16, 1, 4)
    data = list(zip(inputs, (inputs.sum((1, 2)) > 0).long(), strict=True))
    losses = []
    for _ in range(2):
        for x, y in DataLoader(data * 10, 16, pin_memory=True, num_workers=1):
            with torch.autocast("cuda"):
                logits = model(x.cuda(non_blocking=True))
                loss = functional.cross_entropy(logits, y.cuda(non_blocking=True))
            optimizer.zero_grad()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            losses.append(loss.item())
    assert (logits.dtype, loss.dtype) == (torch.float16, torch.float32)
    assert losses[-1] < losses[0] / 2


MODULES = {
    "lstm": lambda: nn.LSTM(8, 4, 2, bidirectional=True),
    "gru": lambda: nn.GRU(8, 4),
    "rnn": lambda: nn.RNN(8, 4),
    "encoder": lambda: nn.TransformerEncoderLayer(8, 2, 16, dropout=0),
    "norms": lambda: nn.Sequential(nn.RMSNorm(8), nn.GroupNorm(2, 4), nn.InstanceNorm1d(4)),
    "depthwise": lambda: nn.Conv1d(4, 4, 3, groups=4),
    "weight_norm": lambda: nn.utils.parametrizations.weight_norm(nn.Linear(8, 2)),
}


def test_modules_and_optimizers_match_the_cpu():
    kinds = [{"foreach": True}, {"fused": True}, {}]
    for number, make in enumerate(MODULES.values()):
        model, x, results = make().double(), torch.randn(3, 4, 8).double(), []
        for device in ("cuda:1", "cpu"):
            moved = copy.deepcopy(model).to(device)
            optimizer = torch.optim.Adam(moved.parameters(), eps=1e-3, **kinds[number % 3])
            y = moved(x.to(device))
            (y[0] if isinstance(y, tuple) else y).sin().sum().backward()
            optimizer.step()
            results.append([y, moved.state_dict(), [p.grad for p in moved.parameters()]])
        assert_close(*results, check_device=False)


def test_data_parallel():
    model, x = nn.Linear(2, 1), torch.randn(4, 2)
    parallel = nn.DataParallel(copy.deepcopy(model).cuda())
    for each in (model, parallel):
        each(x).square().sum().backward()
    assert_close(parallel.module.weight.grad.cpu(), model.weight.grad)


def test_the_profiler_and_cudnns_version_need_no_driver(capfd):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        torch.ones(2, device="cuda").sin()
    assert "aten::sin" in {event.key for event in profile.key_averages()}
    assert "CUDA event" not in capfd.readouterr().err
    assert torch.backends.cudnn.version() is None


def test_a_custom_operator_for_cuda_runs():
    @torch.library.custom_op("sim_test::twice", mutates_args=(), device_types="cuda")
    def twice(x: torch.Tensor) -> torch.Tensor:
        return x * 2

    assert twice(torch.ones(1).cuda()).item() == 2
    with pytest.raises(NotImplementedError):
        twice(torch.ones(1))


def test_what_needs_a_real_gpu_is_a_skip_that_names_it():
    x = torch.ones(1, 1, 8, 8, device="cuda")
    attempts = {
        "aten.cudnn_grid_sampler": lambda: torch.cudnn_grid_sampler(x, x[..., :2]),
        "aten._cslt_compress": lambda: torch._cslt_compress(x),
        "to_sparse.* on sparse": x.to_sparse,
        "memorySnapshot": torch.cuda.memory_snapshot,
    }
    for name, attempt in attempts.items():
        with pytest.raises(unittest.SkipTest, match=f"{name}.* needs a real GPU"):
            attempt()
    with pytest.raises(NotImplementedError, match="Could not run 'aten::histogram"):
        torch.histogram(x, 3)


def test_a_download_holds_nan_for_another_alias_until_the_wait():
    weight = torch.zeros(2, pin_memory=True)
    weight.data.copy_(torch.ones(2, device="cuda"), non_blocking=True)
    assert weight.isnan().all()
    torch.cuda.synchronize()
    assert weight.tolist() == [1, 1]


def test_options_that_cuda_refuses():
    x, index = torch.ones(2, 2, device="cuda"), torch.zeros(2, 2, dtype=int, device="cuda")
    with pytest.raises(RuntimeError, match="other than `gels`"):
        torch.linalg.lstsq(x, x, driver="gelsd")
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION), pytest.raises(RuntimeError, match="No available"):
        functional.scaled_dot_product_attention(x, x, x)
    torch.use_deterministic_algorithms(True)
    assert x.scatter_reduce(0, index, x, "sum").sum() == 8
    with pytest.raises(RuntimeError, match="does not have a deterministic"):
        x.scatter_reduce(0, index, x, "prod")


def test_check_op_skips_a_kernel_that_needs_a_real_gpu_but_keeps_its_findings():
    def kernel(x):
        if len(x) > 3:
            torch.cuda.ExternalStream(1)
        return x + 2

    small, large = ((torch.ones(size, device="cuda"),) for size in (3, 4))
    with pytest.raises(devtest.NeedsRealGpu):
        devtest.check_op(kernel, [large], ref=lambda x: x + 2)
    with pytest.raises(devtest.OpCheckError, match="Values"):
        devtest.check_op(kernel, [small, large], ref=lambda x: x + 1)
    report = devtest.check_op(kernel, [small], ref=lambda x: x + 2)
    assert "needs a real GPU" in str(report)
