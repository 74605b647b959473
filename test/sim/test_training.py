"""Autograd, modules, optimizers and what usually surrounds them."""

import concurrent.futures
import copy
import ctypes
import functools
import gc
import multiprocessing
import signal

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

from devtest import assert_close

pytestmark = pytest.mark.forked_with_sim


def assert_matches_the_cpu(model, shape, call=lambda model, x: model(x)):
    x, results = torch.randn(shape), []
    for device in ("sim:1", "cpu"):
        moved = copy.deepcopy(model).to(device)
        torch.manual_seed(1)
        y = call(moved, x.to(device))
        y = y[0] if isinstance(y, tuple) else y
        y.square().mean().backward()
        results.append([y, [p.grad for p in moved.parameters()], list(moved.buffers())])
    assert results[0][0].is_sim
    assert_close(*results, check_device=False)


def in_a_fork(function, *args):
    child = multiprocessing.get_context("fork").Process(target=function, args=args)
    child.start()
    return child


def test_modules_match_the_cpu_forward_and_backward():
    convolutions = nn.Sequential(nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.ConvTranspose2d(4, 2, 2))
    assert_matches_the_cpu(convolutions, (2, 2, 6, 6))
    assert_matches_the_cpu(nn.LSTM(3, 4, 2, bidirectional=True), (5, 2, 3))
    assert_matches_the_cpu(nn.GRU(3, 4), (5, 2, 3))
    assert_matches_the_cpu(nn.GRUCell(3, 4, bias=False), (2, 3))
    assert_matches_the_cpu(nn.TransformerEncoderLayer(8, 2, 16), (5, 2, 8))


def test_an_encoder_runs_on_padded_input_in_inference():
    encoder = nn.TransformerEncoder(
        nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 1
    ).eval()
    x, padding = torch.randn(2, 3, 8), torch.tensor([[0, 0, 1], [0, 1, 1]]).bool()
    expected = encoder(x, src_key_padding_mask=padding)
    with torch.no_grad():
        actual = encoder.to("sim")(x.to("sim"), src_key_padding_mask=padding.to("sim"))
    assert_close(actual.cpu(), expected)


def test_gradients_cross_devices_in_any_thread_and_in_a_fork():
    def differentiate():
        x = torch.ones(2, requires_grad=True)
        (x.to("sim:0").exp().to("sim:1") * x[0]).sum().backward()
        assert_close(x.grad, torch.tensor([3.0, 1.0]) * torch.e)

    child = in_a_fork(differentiate)
    child.join()
    assert child.exitcode == 0
    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda _: differentiate(), range(8)))


def test_forward_mode_and_transforms():
    def function(x):
        return (x * x.flip(0)).sin().sum()

    x = torch.randn(3)
    assert_close(torch.func.hessian(function)(x.to("sim")).cpu(), torch.func.hessian(function)(x))


def test_an_error_in_a_hook_reaches_the_caller():
    def fail(*arguments):
        raise KeyError("from the hook")

    x = torch.ones(2, device="sim", requires_grad=True)
    for attach in (
        lambda y: y.register_hook(fail),
        lambda y: y.grad_fn.register_prehook(fail),
        lambda y: y.grad_fn.register_hook(fail),
        lambda y: y.grad_fn._raw_saved_result.register_hooks(torch.Tensor.detach, fail),
        lambda y: x.register_post_accumulate_grad_hook(fail),
    ):
        attach(y := x.exp())
        with pytest.raises(KeyError, match="from the hook"):
            y.sum().backward()
    assert torch.autograd.grad(x.sum(), x)[0].tolist() == [1, 1]


def test_ctrl_c_in_compiled_code_is_a_keyboard_interrupt():
    gc.disable()  # Python drops an interrupt that lands in a callback of the collector.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    x = torch.ones(2, device="sim", requires_grad=True)
    # No Python runs between the signal and autograd's question to the guard.
    steps = [functools.partial(ctypes.pythonapi.PyErr_SetInterrupt), x.exp, lambda: None]
    with pytest.raises(KeyboardInterrupt):
        list(map(functools.partial.__call__, map(functools.partial, steps)))


def test_checkpointing_replays_the_devices_random_numbers():
    model = nn.Sequential(nn.Linear(3, 9), nn.Dropout())
    assert_matches_the_cpu(model, (4, 3), functools.partial(checkpoint, use_reentrant=False))


def test_optimizers_keep_their_parameters_across_a_move():
    for kind in (torch.optim.SGD, torch.optim.AdamW):
        for options in ({"foreach": False}, {"foreach": True}, {"fused": True}):
            weights = []
            for device in ("cpu", "sim:1"):
                torch.manual_seed(0)
                model = nn.Linear(3, 2)
                optimizer = kind(model.parameters(), lr=0.1, **options)
                model.to(device)
                for _ in range(2):
                    model(torch.ones(3, device=device)).square().sum().backward()
                    nn.utils.clip_grad_norm_(model.parameters(), 1)
                    optimizer.step()
                weights.append(model.cpu().weight)
            assert_close(*weights)


def test_autocast_casts_as_on_cuda():
    x = torch.rand(2, 2, device="sim", requires_grad=True)
    with torch.autocast("sim", dtype=torch.bfloat16):
        y = functional.linear(x, x)
        narrow = [y, y + y, y.sum(dtype=torch.bfloat16), torch.atan2(y, y), torch.matmul(x, x)]
        wide = [y.exp(), y.softmax(0), y.norm(), torch.atan2(y, x), x.cpu() @ x.cpu()]
        assert (x.double() @ x.double()).dtype == torch.float64
        with pytest.raises(RuntimeError, match="unsafe to autocast"):
            functional.binary_cross_entropy(x, x.detach())
    assert {z.dtype for z in narrow} == {torch.bfloat16}
    assert {z.dtype for z in wide} == {torch.float32}
    with torch.autocast("cpu"):
        assert (x @ x).dtype == torch.float32

    scaler, optimizer, before = torch.amp.GradScaler("sim"), torch.optim.SGD([x]), x.clone()
    with torch.autocast("sim"):
        scaler.scale((x @ x).sum()).backward()  # 65536 overflows float16.
    scaler.step(optimizer)
    scaler.update()
    assert scaler.get_scale() == 32768 and x.equal(before)


def test_data_loaders_pin():
    (batch,) = DataLoader(torch.eye(2), batch_size=2, pin_memory=True)
    assert batch.is_pinned() and not torch.eye(2).is_pinned()
    moved = batch.to("sim", non_blocking=True)
    assert moved.cpu().equal(batch) and torch.ones(3, pin_memory=True).is_pinned()


def test_data_parallel_averages_over_gloo(tmp_path):
    def rank(number):
        dist.init_process_group(init_method=(tmp_path / "s").as_uri(), rank=number, world_size=2)
        model = nn.parallel.DistributedDataParallel(nn.Linear(1, 1).to(f"sim:{number}"))
        model(torch.full((1,), 2.0 + number, device=f"sim:{number}")).backward()
        assert model.module.weight.grad.item() == 2.5
        dist.barrier()

    other = in_a_fork(rank, 1)
    rank(0)
    other.join()
    assert other.exitcode == 0
