"""A non_blocking copy uses its pinned host memory until the host has waited for it."""

import io

import torch
from torch.utils.data import DataLoader

from . import error, hazard, right

TUTORIAL = "torch's tutorial on non_blocking and pin_memory()"
SYNCHRONIZATION = "CUDA Runtime API: API synchronization behavior"


@hazard("Lightning-AI/pytorch-lightning 11287")
def download_is_read_before_a_wait(device):
    prediction = torch.ones(4, device=device).to("cpu", non_blocking=True)  # earlier access
    prediction.tolist()  # fault


@download_is_read_before_a_wait.corrected
def _(device):
    prediction = torch.ones(4, device=device).to("cpu")
    assert prediction.tolist() == [1] * 4


@hazard("pytorch/pytorch 127612")
def pinned_source_is_overwritten_before_a_wait(device):
    source = torch.ones(4, pin_memory=True)
    torch.zeros(4, device=device).copy_(source, non_blocking=True)  # earlier access
    source[3] = 7  # fault


@pinned_source_is_overwritten_before_a_wait.corrected
def _(device, gpu):
    source = torch.ones(4, pin_memory=True)
    copy = torch.zeros(4, device=device).copy_(source, non_blocking=True)
    gpu.synchronize()
    source[3] = 7
    assert copy.tolist() == [1] * 4


@hazard("pytorch/pytorch 137951")
def download_is_concatenated_before_a_wait(device):
    collected = torch.zeros(2)
    part = torch.ones(2, device=device).to("cpu", non_blocking=True)  # earlier access
    torch.cat([collected, part])  # fault


@download_is_concatenated_before_a_wait.corrected
def _(device, gpu):
    collected = torch.zeros(2)
    part = torch.ones(2, device=device).to("cpu", non_blocking=True)
    gpu.current_stream().synchronize()
    assert torch.cat([collected, part]).tolist() == [0, 0, 1, 1]


@hazard("stepfun-ai/SteptronOss 38")
def download_is_copied_on_the_host_before_a_wait(device):
    received = torch.ones(4, device=device).to("cpu", non_blocking=True)  # earlier access
    torch.empty(4).copy_(received)  # fault


@download_is_copied_on_the_host_before_a_wait.corrected
def _(device, gpu):
    received = torch.ones(4, device=device).to("cpu", non_blocking=True)
    gpu.synchronize()
    assert torch.empty(4).copy_(received).tolist() == [1] * 4


@hazard("vllm-project/vllm 25279")
def staging_buffer_is_refilled_for_the_next_step(device):
    staging = torch.empty(4, pin_memory=True)
    for step in range(2):
        staging.fill_(step)  # fault
        staging.to(device, non_blocking=True)  # earlier access


@staging_buffer_is_refilled_for_the_next_step.corrected
def _(device, gpu):
    staging, copied, inputs = torch.empty(4, pin_memory=True), gpu.Event(), []
    for step in range(2):
        copied.synchronize()
        staging.fill_(step)
        inputs.append(staging.to(device, non_blocking=True))
        copied.record()
    assert torch.stack(inputs).tolist() == [[0] * 4, [1] * 4]


# NumPy's accesses cannot be intercepted, so the program's own assertion has to stop it.
@hazard("vllm-project/vllm 36013", "AssertionError")
def download_is_read_through_an_older_numpy_view(device):
    counts = torch.zeros(4, dtype=torch.int32, pin_memory=True)
    view = counts.numpy()
    counts.copy_(torch.ones(4, dtype=torch.int32, device=device), non_blocking=True)
    assert view.sum() == 4  # fault


@download_is_read_through_an_older_numpy_view.corrected
def _(device, gpu):
    counts = torch.zeros(4, dtype=torch.int32, pin_memory=True)
    view = counts.numpy()
    counts.copy_(torch.ones(4, dtype=torch.int32, device=device), non_blocking=True)
    gpu.current_stream().record_event().synchronize()
    assert view.sum() == 4


@hazard(TUTORIAL)
def stream_waits_for_a_download_but_the_host_does_not(device, gpu):
    side = gpu.Stream()
    with gpu.stream(side):
        host = torch.ones(4, device=device).to("cpu", non_blocking=True)  # earlier access
    gpu.current_stream().wait_stream(side)
    host.numpy()  # fault


@stream_waits_for_a_download_but_the_host_does_not.corrected
def _(device, gpu):
    side = gpu.Stream()
    with gpu.stream(side):
        host = torch.ones(4, device=device).to("cpu", non_blocking=True)
    side.synchronize()
    assert host.numpy().sum() == 4


@hazard(TUTORIAL)
def module_is_used_during_its_download(device):
    model = torch.nn.Linear(2, 2, device=device)
    model.to("cpu", non_blocking=True)  # earlier access
    model(torch.zeros(2))  # fault


@module_is_used_during_its_download.corrected
def _(device, gpu):
    model = torch.nn.Linear(2, 2, device=device)
    model.to("cpu", non_blocking=True)
    gpu.synchronize()
    assert torch.equal(model(torch.zeros(2)), model.bias)


@error("DavidWBressler/GCNN 2", "cannot pin .* only dense CPU tensors can be pinned")
def loader_pins_a_batch_that_is_on_the_device(device):
    loader = DataLoader(torch.arange(4, device=device), batch_size=4, pin_memory=True)
    next(iter(loader))  # fault


@loader_pins_a_batch_that_is_on_the_device.corrected
def _(device):
    batch = next(iter(DataLoader(torch.arange(4), batch_size=4, pin_memory=True)))
    assert batch.is_pinned()
    assert batch.to(device, non_blocking=True).tolist() == [0, 1, 2, 3]


@right("torch's documentation of torch.ones")
def factory_allocates_pinned_memory(device):
    x = torch.ones(3, pin_memory=True)
    assert x.is_pinned() and x.is_cpu and not x.clone().is_pinned()
    assert x.to(device).tolist() == [1] * 3


@right(SYNCHRONIZATION)
def pageable_source_is_overwritten_at_once(device):
    source = torch.ones(4)
    copy = source.to(device, non_blocking=True)
    source.zero_()
    assert copy.tolist() == [1] * 4


@right(SYNCHRONIZATION)
def pageable_destination_is_read_at_once(device):
    host = torch.zeros(4).copy_(torch.ones(4, device=device), non_blocking=True)
    assert host.tolist() == [1] * 4


@right(TUTORIAL)
def pinned_source_is_read_during_its_upload(device):
    source = torch.ones(4, pin_memory=True)
    copy = source.to(device, non_blocking=True)
    assert source.sum().item() == 4
    assert copy.tolist() == [1] * 4


@right("aten/src/ATen/core/CachingHostAllocator.h")
def pinned_source_is_freed_during_its_upload(device):
    copies = [torch.full((2,), n).pin_memory().to(device, non_blocking=True) for n in range(3)]
    assert torch.stack(copies).tolist() == [[0, 0], [1, 1], [2, 2]]


@right(TUTORIAL)
def download_is_uploaded_again_on_the_same_stream(device):
    host = torch.ones(4, device=device).to("cpu", non_blocking=True)
    assert host.to(device, non_blocking=True).tolist() == [1] * 4


@right(SYNCHRONIZATION)
def blocking_copy_completes_an_earlier_download(device):
    first = torch.ones(4, device=device).to("cpu", non_blocking=True)
    second = torch.ones(4, device=device).cpu()
    assert (first + second).tolist() == [2] * 4


@right("torch's documentation of torch.cuda.Event.query")
def polling_an_event_until_a_download_is_done(device, gpu):
    host = torch.ones(4, device=device).to("cpu", non_blocking=True)
    done = gpu.current_stream().record_event()
    while not done.query():
        pass
    assert host.tolist() == [1] * 4


@right(TUTORIAL)
def halves_of_one_pinned_buffer_alternate(device, gpu):
    staging, copied = torch.empty(2, 4, pin_memory=True), [gpu.Event(), gpu.Event()]
    total = torch.zeros(4, device=device)
    for step in range(6):
        half = step % 2
        copied[half].synchronize()
        staging[half].fill_(step)
        total += staging[half].to(device, non_blocking=True)
        copied[half].record()
    assert total.tolist() == [15] * 4


@right("torch's documentation of torch.autograd.graph.save_on_cpu")
def activations_are_saved_in_pinned_memory(device):
    x = torch.full((4,), 2.0, device=device, requires_grad=True)
    with torch.autograd.graph.save_on_cpu(pin_memory=True, device_type=device):
        loss = x.square().square().sum()
    loss.backward()
    assert x.grad.tolist() == [32] * 4


@right("torch's notes, Autograd mechanics: Hooks for saved tensors")
def activations_are_offloaded_on_a_side_stream(device, gpu):
    def offload(activation):
        side.wait_stream(gpu.current_stream())
        activation.record_stream(side)
        with gpu.stream(side):
            return activation.to("cpu", non_blocking=True)

    def restore(host):
        with gpu.stream(side):
            activation = host.to(device, non_blocking=True)
        gpu.current_stream().wait_stream(side)
        activation.record_stream(gpu.current_stream())
        return activation

    x, side = torch.full((4,), 2.0, device=device, requires_grad=True), gpu.Stream()
    with torch.autograd.graph.saved_tensors_hooks(offload, restore):
        loss = x.square().square().sum()
    loss.backward()
    assert x.grad.tolist() == [32] * 4


@hazard(TUTORIAL)
def download_is_saved_before_it_arrives(device):
    state = torch.ones(4, device=device).to("cpu", non_blocking=True)  # earlier access
    torch.save(state, io.BytesIO())  # fault


@download_is_saved_before_it_arrives.corrected
def _(device):
    weight = torch.ones(4, device=device)
    state = weight.to("cpu", non_blocking=True)
    torch.save([weight, state], io.BytesIO())  # Saving the weight first waits for the stream.


@hazard(TUTORIAL)
def source_is_written_after_a_detached_alias_is_uploaded(device):
    weight = torch.ones(4, pin_memory=True)
    copy = weight.detach().to(device, non_blocking=True)  # fault
    weight.add_(1)
    copy.tolist()  # reported here


@source_is_written_after_a_detached_alias_is_uploaded.corrected
def _(device):
    weight = torch.ones(4, pin_memory=True)
    assert weight.detach().to(device, non_blocking=True).tolist() == [1] * 4
    weight.add_(1)


@right(SYNCHRONIZATION)
def offloaded_tensors_return_on_the_same_stream(device):
    x, host = torch.ones(4, device=device), torch.empty(4, pin_memory=True)
    host.data.copy_(x, non_blocking=True)
    torch._foreach_copy_([x.zero_()], [host], non_blocking=True)
    assert x.tolist() == host.tolist() == [1] * 4
