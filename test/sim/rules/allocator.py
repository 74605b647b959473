"""Freed memory returns at once to the stream that allocated it, and there is only so much."""

import torch

from . import error, hazard, right

RECORD_STREAM = "torch's documentation of Tensor.record_stream"


@hazard("huggingface/pytorch-image-models 2784", "record_stream")
def prefetcher_overwrites_a_batch_that_is_still_to_be_read(device, gpu):
    total, prefetch = torch.zeros(4, device=device), gpu.Stream()
    for host in torch.ones(3, 4, pin_memory=True):
        with gpu.stream(prefetch):
            batch = host.to(device, non_blocking=True)  # fault
        gpu.current_stream().wait_stream(prefetch)
        total += batch  # earlier access


@prefetcher_overwrites_a_batch_that_is_still_to_be_read.corrected
def _(device, gpu):
    total, prefetch = torch.zeros(4, device=device), gpu.Stream()
    for host in torch.ones(3, 4, pin_memory=True):
        prefetch.wait_stream(gpu.current_stream())
        with gpu.stream(prefetch):
            batch = host.to(device, non_blocking=True)
        gpu.current_stream().wait_stream(prefetch)
        total += batch
    assert total.tolist() == [3] * 4


@hazard("deepspeedai/DeepSpeed 7965", "record_stream")
def buffer_is_freed_while_a_side_stream_uses_it(device, gpu):
    gradient, reduction = torch.ones(4, device=device), gpu.Stream()
    reduction.wait_stream(gpu.current_stream())
    with gpu.stream(reduction):
        gradient.sum()  # earlier access
    del gradient
    torch.zeros(4, device=device)  # fault


@buffer_is_freed_while_a_side_stream_uses_it.corrected
def _(device, gpu):
    gradient, reduction = torch.ones(4, device=device), gpu.Stream()
    reduction.wait_stream(gpu.current_stream())
    with gpu.stream(reduction):
        total = gradient.sum()
    gradient.record_stream(reduction)
    del gradient
    torch.zeros(4, device=device)
    reduction.synchronize()
    assert total.item() == 4


@hazard("meta-pytorch/torchrec 4231", "record_stream")
def storage_is_released_during_its_download(device, gpu):
    table, side = torch.ones(4, device=device), gpu.Stream()
    side.wait_stream(gpu.current_stream())
    with gpu.stream(side):
        table.to("cpu", non_blocking=True)  # earlier access
    table.untyped_storage().resize_(0)
    torch.zeros(4, device=device)  # fault


@storage_is_released_during_its_download.corrected
def _(device, gpu):
    table, side = torch.ones(4, device=device), gpu.Stream()
    side.wait_stream(gpu.current_stream())
    with gpu.stream(side):
        host = table.to("cpu", non_blocking=True)
    table.record_stream(side)
    table.untyped_storage().resize_(0)
    torch.zeros(4, device=device)
    side.synchronize()
    assert host.tolist() == [1] * 4


@error("Aoi-hosizora/FFDNet_pytorch 4", "OutOfMemoryError: CUDA out of memory")
def running_loss_keeps_every_activation():
    torch.cuda.set_per_process_memory_fraction(2**26 / torch.cuda.mem_get_info()[1])
    weight, total = torch.zeros(2**20, device="cuda", requires_grad=True), 0
    for _ in range(20):
        total += weight.exp().mean()  # fault


@running_loss_keeps_every_activation.corrected
def _():
    torch.cuda.set_per_process_memory_fraction(2**26 / torch.cuda.mem_get_info()[1])
    weight, total = torch.zeros(2**20, device="cuda", requires_grad=True), 0
    for _ in range(20):
        total += weight.exp().mean().item()
    assert total == 20


@right("torch's documentation of torch.OutOfMemoryError")
def device_is_usable_after_running_out_of_memory():
    try:
        x = torch.empty(2**42, device="cuda")
    except torch.OutOfMemoryError:
        x = torch.ones(4, device="cuda")
    assert len(x) == 4 and x.sum().item() == 4


@right(RECORD_STREAM)
def prefetcher_with_record_stream(device, gpu):
    total, prefetch = torch.zeros(4, device=device), gpu.Stream()
    for host in torch.ones(5, 4, pin_memory=True):
        with gpu.stream(prefetch):
            batch = host.to(device, non_blocking=True)
        gpu.current_stream().wait_stream(prefetch)
        batch.record_stream(gpu.current_stream())
        total += batch
    assert total.tolist() == [5] * 4


@right(RECORD_STREAM)
def prefetcher_with_events_and_two_buffers(device, gpu):
    buffers, total = torch.empty(2, 4, device=device), torch.zeros(4, device=device)
    main, prefetch = gpu.current_stream(), gpu.Stream()
    consumed = [main.record_event(), main.record_event()]
    for step, host in enumerate(torch.ones(5, 4, pin_memory=True)):
        prefetch.wait_event(consumed[step % 2])
        with gpu.stream(prefetch):
            batch = buffers[step % 2].copy_(host, non_blocking=True)
        main.wait_event(prefetch.record_event())
        total += batch
        consumed[step % 2].record()
    assert total.tolist() == [5] * 4


@right("pytorch/pytorch 113282")
def record_stream_on_a_view_before_the_use(device, gpu):
    x, side = torch.ones(4, device=device), gpu.Stream()
    x[:1].record_stream(side)
    side.wait_stream(gpu.current_stream())
    with gpu.stream(side):
        total = x.sum()
    del x
    torch.zeros(4, device=device)
    side.synchronize()
    assert total.item() == 4


@right(RECORD_STREAM)
def wait_comes_after_the_free_but_before_the_reuse(device, gpu):
    x, side = torch.ones(4, device=device), gpu.Stream()
    side.wait_stream(gpu.current_stream())
    with gpu.stream(side):
        total = x.sum()
    del x
    gpu.current_stream().wait_stream(side)
    assert (torch.zeros(4, device=device) + total).tolist() == [4] * 4


@right("torch/distributed/fsdp/_fully_shard/_fsdp_param.py")
def storage_is_released_and_gathered_again(device, gpu):
    weight, gather = torch.empty(4, device=device), gpu.Stream()
    total = torch.zeros(4, device=device)
    for step in range(3):
        weight.untyped_storage().resize_(0)
        gather.wait_stream(gpu.current_stream())
        with gpu.stream(gather):
            weight.untyped_storage().resize_(weight.nbytes)
            weight.fill_(step)
        gpu.current_stream().wait_stream(gather)
        total += weight
    assert total.tolist() == [3] * 4
