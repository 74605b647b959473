"""Work on two streams is unordered until one waits for the other, or the host waits for one."""

import concurrent.futures

import torch

from . import error, hazard, right

STREAMS = "torch's notes, CUDA semantics: CUDA streams"
BACKWARD = "torch's notes, CUDA semantics: Stream semantics of backward passes"
EVENTS = "CUDA Runtime API: Event Management"


@hazard(STREAMS)
def side_stream_reads_before_the_producer_is_done(device, gpu):
    x = torch.ones(4, device=device)  # earlier access
    with gpu.stream(gpu.Stream()):
        x.sum()  # fault


@side_stream_reads_before_the_producer_is_done.corrected
def _(device, gpu):
    x, side = torch.ones(4, device=device), gpu.Stream()
    side.wait_stream(gpu.current_stream())
    with gpu.stream(side):
        assert x.sum().item() == 4


@hazard("ROCm/pytorch 3194")
def consumer_does_not_wait_for_the_transfer_stream(device, gpu):
    host, transfer = torch.ones(4, pin_memory=True), gpu.Stream()
    with gpu.stream(transfer):
        weight = host.to(device, non_blocking=True)  # earlier access
    weight.sum()  # fault


@consumer_does_not_wait_for_the_transfer_stream.corrected
def _(device, gpu):
    host, transfer = torch.ones(4, pin_memory=True), gpu.Stream()
    with gpu.stream(transfer):
        weight = host.to(device, non_blocking=True)
    gpu.current_stream().wait_stream(transfer)
    assert weight.sum().item() == 4


@hazard("deepspeedai/DeepSpeed 5606")
def bucket_is_refilled_while_it_is_reduced(device, gpu):
    bucket, reduction = torch.ones(4, device=device), gpu.Stream()
    reduction.wait_stream(gpu.current_stream())
    with gpu.stream(reduction):
        bucket.sum()  # earlier access
    bucket.fill_(2)  # fault


@bucket_is_refilled_while_it_is_reduced.corrected
def _(device, gpu):
    bucket, reduction = torch.ones(4, device=device), gpu.Stream()
    reduction.wait_stream(gpu.current_stream())
    with gpu.stream(reduction):
        total = bucket.sum()
    gpu.current_stream().wait_stream(reduction)
    bucket.fill_(2)
    assert total.item() == 4


@hazard("deepspeedai/DeepSpeed 8061")
def reduction_waits_for_one_of_two_producers(device, gpu):
    bucket, first, second = torch.zeros(4, device=device), gpu.Stream(), gpu.Stream()
    gpu.synchronize()
    with gpu.stream(first):
        bucket[:2].fill_(1)  # earlier access
    with gpu.stream(second):
        bucket[2:].fill_(2)
    gpu.current_stream().wait_stream(second)
    bucket.sum()  # fault


@reduction_waits_for_one_of_two_producers.corrected
def _(device, gpu):
    bucket, first, second = torch.zeros(4, device=device), gpu.Stream(), gpu.Stream()
    gpu.synchronize()
    with gpu.stream(first):
        bucket[:2].fill_(1)
    with gpu.stream(second):
        bucket[2:].fill_(2)
    gpu.current_stream().wait_stream(first)
    gpu.current_stream().wait_stream(second)
    assert bucket.sum().item() == 6


@hazard("deepspeedai/DeepSpeed 7898")
def gradient_hook_waits_for_the_default_stream(device, gpu):
    def reduce(gradient):
        reduction.wait_stream(gpu.default_stream())
        with gpu.stream(reduction):
            gradient.sum()  # fault

    compute, reduction = gpu.Stream(), gpu.Stream()
    with gpu.stream(compute):
        weight = torch.ones(4, device=device, requires_grad=True)
        weight.register_hook(reduce)
        (weight * 3).sum().backward()  # earlier access


@gradient_hook_waits_for_the_default_stream.corrected
def _(device, gpu):
    def reduce(gradient):
        reduction.wait_stream(gpu.current_stream())
        with gpu.stream(reduction):
            totals.append(gradient.sum().item())

    compute, reduction, totals = gpu.Stream(), gpu.Stream(), []
    with gpu.stream(compute):
        weight = torch.ones(4, device=device, requires_grad=True)
        weight.register_hook(reduce)
        (weight * 3).sum().backward()
    assert totals == [12]


@hazard("deepseek-ai/DeepEP 589")
def deterministic_mode_fills_an_output_after_the_wait(device, gpu):
    torch.use_deterministic_algorithms(True)
    side = gpu.Stream()
    side.wait_stream(gpu.current_stream())
    output = torch.empty(4, device=device)  # earlier access
    with gpu.stream(side):
        output.fill_(1)  # fault


@deterministic_mode_fills_an_output_after_the_wait.corrected
def _(device, gpu):
    torch.use_deterministic_algorithms(True)
    side = gpu.Stream()
    output = torch.empty(4, device=device)
    side.wait_stream(gpu.current_stream())
    with gpu.stream(side):
        assert output.fill_(1).tolist() == [1] * 4


@hazard("aten/src/ATen/native/cuda/Normalization.cu")
def running_statistics_are_read_during_their_update(device, gpu):
    norm, x = torch.nn.BatchNorm1d(1, momentum=1.0, device=device), torch.ones(4, 1, device=device)
    gpu.synchronize()
    with gpu.stream(gpu.Stream()):
        norm(x)  # earlier access
    norm.running_mean.clone()  # fault


@running_statistics_are_read_during_their_update.corrected
def _(device, gpu):
    norm, x = torch.nn.BatchNorm1d(1, momentum=1.0, device=device), torch.ones(4, 1, device=device)
    gpu.synchronize()
    with gpu.stream(side := gpu.Stream()):
        norm(x)
    gpu.current_stream().wait_stream(side)
    assert norm.running_mean.item() == 1


@hazard(BACKWARD)
def gradient_is_used_outside_the_stream_of_backward(device, gpu):
    with gpu.stream(gpu.Stream()):
        weight = torch.ones(4, device=device, requires_grad=True)
        (weight * 3).sum().backward()  # earlier access
    weight.grad.sum()  # fault


@gradient_is_used_outside_the_stream_of_backward.corrected
def _(device, gpu):
    side = gpu.Stream()
    with gpu.stream(side):
        weight = torch.ones(4, device=device, requires_grad=True)
        (weight * 3).sum().backward()
    gpu.current_stream().wait_stream(side)
    assert weight.grad.sum().item() == 12


@hazard(EVENTS)
def event_is_recorded_before_the_work(device, gpu):
    side = gpu.Stream()
    with gpu.stream(side):
        done = side.record_event()
        x = torch.ones(4, device=device)  # earlier access
    done.wait()
    x.sum()  # fault


@event_is_recorded_before_the_work.corrected
def _(device, gpu):
    side = gpu.Stream()
    with gpu.stream(side):
        x = torch.ones(4, device=device)
        done = side.record_event()
    done.wait()
    assert x.sum().item() == 4


@hazard(EVENTS)
def event_is_awaited_before_it_is_recorded(device, gpu):
    done = gpu.Event()
    done.wait()
    with gpu.stream(gpu.Stream()):
        x = torch.ones(4, device=device)  # earlier access
        done.record()
    x.sum()  # fault


@event_is_awaited_before_it_is_recorded.corrected
def _(device, gpu):
    done = gpu.Event()
    with gpu.stream(gpu.Stream()):
        x = torch.ones(4, device=device)
        done.record()
    done.wait()
    assert x.sum().item() == 4


@hazard("pytorch/pytorch 85796", "device not ready|must be completed")
def elapsed_time_is_read_before_the_end_event(device, gpu):
    start, end = gpu.Event(enable_timing=True), gpu.Event(enable_timing=True)
    start.record()
    torch.ones(4, device=device).exp()
    end.record()
    start.elapsed_time(end)  # fault


@elapsed_time_is_read_before_the_end_event.corrected
def _(device, gpu):
    start, end = gpu.Event(enable_timing=True), gpu.Event(enable_timing=True)
    start.record()
    torch.ones(4, device=device).exp()
    end.record()
    end.synchronize()
    assert start.elapsed_time(end) >= 0


@error("torch's documentation of torch.cuda.Event", "enable_timing|invalid resource handle")
def elapsed_time_of_events_without_timing(gpu):
    start, end = gpu.Event(), gpu.Event()
    start.record()
    end.record()
    end.synchronize()
    start.elapsed_time(end)  # fault


@elapsed_time_of_events_without_timing.corrected
def _(gpu):
    start, end = gpu.Event(enable_timing=True), gpu.Event(enable_timing=True)
    start.record()
    end.record()
    end.synchronize()
    assert start.elapsed_time(end) >= 0


@right(STREAMS)
def two_streams_write_disjoint_columns(device, gpu):
    x, streams = torch.zeros(3, 4, device=device), [gpu.Stream(), gpu.Stream()]
    for index, stream in enumerate(streams):
        stream.wait_stream(gpu.current_stream())
        with gpu.stream(stream):
            x[:, 2 * index : 2 * index + 2].add_(index + 1)
    gpu.synchronize()
    assert x.tolist() == [[1, 1, 2, 2]] * 3


@right(STREAMS)
def two_streams_write_alternate_elements(device, gpu):
    x = torch.zeros(6, device=device)
    gpu.synchronize()
    for start in range(2):
        with gpu.stream(gpu.Stream()):
            x[start::2] = start + 1
    gpu.synchronize()
    assert x.tolist() == [1, 2] * 3


@right(STREAMS)
def two_streams_write_disjoint_rows_by_index(device, gpu):
    cache, rows = torch.zeros(4, 2, device=device), torch.tensor([[0, 3], [2, 1]], device=device)
    gpu.synchronize()
    for index in range(2):
        with gpu.stream(gpu.Stream()):
            cache.index_copy_(0, rows[index], torch.full((2, 2), index + 1.0, device=device))
    gpu.synchronize()
    assert cache[:, 0].tolist() == [1, 2, 2, 1]


@right(STREAMS)
def one_stream_gathers_rows_that_the_other_does_not_write(device, gpu):
    cache, rows = torch.ones(4, 2, device=device), torch.tensor([1, 0], device=device)
    gpu.synchronize()
    with gpu.stream(gpu.Stream()):
        cache[2:].zero_()
    assert cache[rows].tolist() == [[1, 1]] * 2


@right(STREAMS)
def two_streams_read_the_same_tensor(device, gpu):
    x, side = torch.ones(4, device=device), gpu.Stream()
    side.wait_stream(gpu.current_stream())
    with gpu.stream(side):
        doubled = x * 2
    tripled = x * 3
    gpu.current_stream().wait_stream(side)
    assert (doubled + tripled).tolist() == [5] * 4


@right(STREAMS)
def views_and_shapes_do_not_read_the_data(device, gpu):
    side = gpu.Stream()
    with gpu.stream(side):
        x = torch.ones(2, 2, device=device)
    view, zeros = x.detach().t()[0].to(device), torch.zeros_like(x) + x.new_zeros(2)
    gpu.current_stream().wait_stream(side)
    assert (view + zeros).tolist() == [[1, 1]] * 2


@right(STREAMS)
def order_passes_through_a_third_stream(device, gpu):
    first, second = gpu.Stream(), gpu.Stream()
    with gpu.stream(first):
        x = torch.ones(4, device=device)
    second.wait_stream(first)
    gpu.current_stream().wait_stream(second)
    assert x.sum().item() == 4


@right(STREAMS)
def order_passes_through_the_host(device, gpu):
    x = torch.ones(4, device=device)
    assert torch.zeros((), device=device).item() == 0
    with gpu.stream(gpu.Stream()):
        assert x.sum().item() == 4


@right("torch's documentation of torch.Stream and torch.accelerator")
def device_generic_streams_and_events(device):
    side, done = torch.Stream(device), torch.Event(device)
    x = torch.ones(4, device=device)
    side.wait_stream(torch.accelerator.current_stream())
    with side:
        x.mul_(2)
        done.record()
    torch.accelerator.current_stream().wait_event(done)
    assert x.tolist() == [2] * 4


@right(EVENTS)
def polling_a_stream_until_it_is_idle(device, gpu):
    side = gpu.Stream()
    with gpu.stream(side):
        x = torch.ones(4, device=device)
    while not side.query():
        pass
    assert x.sum().item() == 4


@right(BACKWARD)
def backward_through_branches_on_side_streams(device, gpu):
    x, main = torch.ones(4, device=device, requires_grad=True), gpu.current_stream()
    hidden, streams, branches = x * 1, [gpu.Stream(), gpu.Stream()], []
    for factor, stream in enumerate(streams, 1):
        stream.wait_stream(main)
        with gpu.stream(stream):
            branches.append((hidden * factor).square())
        hidden.record_stream(stream)
    for branch, stream in zip(branches, streams, strict=True):
        main.wait_stream(stream)
        branch.record_stream(main)
    sum(branches).sum().backward()
    assert x.grad.tolist() == [10] * 4


@right(BACKWARD)
def backward_orders_the_gradients_with_its_caller(device, gpu):
    side = gpu.Stream()
    with gpu.stream(side):
        weight = torch.ones(4, device=device, requires_grad=True)
        loss = (weight * 3).sum()
    gpu.current_stream().wait_stream(side)
    loss.backward()
    assert weight.grad.tolist() == [3] * 4


@right(STREAMS)
def each_thread_has_its_own_stream(device, gpu):
    def work(row):
        with gpu.stream(gpu.Stream()):
            for _ in range(20):
                results[row] += shared * row
            return gpu.current_stream().record_event()

    shared, results = torch.ones(2, device=device), torch.zeros(3, 2, device=device)
    gpu.synchronize()
    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        for done in pool.map(work, range(3)):
            done.wait()
    assert results.tolist() == [[0, 0], [20, 20], [40, 40]]


@hazard(STREAMS)
def many_reads_follow_the_write(device, gpu):
    x = torch.empty(100, 4, device=device)
    with gpu.stream(gpu.Stream()):
        x.fill_(1)  # earlier access
        for row in x:
            row.sum()
    x.sum()  # fault


@many_reads_follow_the_write.corrected
def _(device, gpu):
    x = torch.ones(100, 4, device=device)
    gpu.synchronize()
    with gpu.stream(gpu.Stream()):
        for row in x:
            row.sum()
    assert x.sum().item() == 400
