"""Tensors, generators and events belong to one device, and a device belongs to one process."""

import io

import torch
from torch.utils.data import DataLoader

from . import error, hazard, right

COPY = "aten/src/ATen/native/cuda/Copy.cu"
SAME_DEVICE = "Expected all tensors to be on the same device"


@error("LAMDA-CL/PyCIL 60", SAME_DEVICE, gpus=2)
def new_tensor_goes_to_the_current_device(device):
    weight = torch.ones(2, device=f"{device}:1")
    torch.cat([weight, torch.zeros(1).to(device)])  # fault


@new_tensor_goes_to_the_current_device.corrected
def _(device):
    weight = torch.ones(2, device=f"{device}:1")
    assert torch.cat([weight, weight.new_zeros(1)]).tolist() == [1, 1, 0]


@error("deepinv/deepinv 334", "TypeError: can't convert .* tensor to numpy")
def device_tensor_is_converted_to_numpy(device):
    torch.ones(2, device=device).numpy()  # fault


@device_tensor_is_converted_to_numpy.corrected
def _(device):
    assert torch.ones(2, device=device).cpu().numpy().sum() == 2


# The report waits in order to time the work. A download makes the missing wait visible.
@hazard("meta-pytorch/gpt-fast 113", gpus=2)
def synchronize_waits_for_the_current_device_only(device, gpu):
    host = torch.ones(4, device=f"{device}:1").to("cpu", non_blocking=True)  # earlier access
    gpu.synchronize()
    host.sum()  # fault


@synchronize_waits_for_the_current_device_only.corrected
def _(device, gpu):
    host = torch.ones(4, device=f"{device}:1").to("cpu", non_blocking=True)
    gpu.synchronize(1)
    assert host.sum().item() == 4


@error("microsoft/RetrievalAttention 15", "does not match recording stream's device", gpus=2)
def event_is_recorded_on_two_devices(gpu):
    done = gpu.Event()
    for index in range(2):
        with gpu.device(index):
            done.record()  # fault


@event_is_recorded_on_two_devices.corrected
def _(gpu):
    events = [gpu.Event(), gpu.Event()]
    for index, done in enumerate(events):
        with gpu.device(index):
            done.record()
    assert [done.device.index for done in events] == [0, 1]


@error("deepinv/deepinv 460", "Expected a 'cpu' device type for generator but found '(cuda|sim)'")
def device_generator_for_a_cpu_operator(device):
    torch.empty(4).normal_(generator=torch.Generator(device))  # fault


@device_generator_for_a_cpu_operator.corrected
def _(device):
    generator, x = torch.Generator(device), torch.empty(4, device=device)
    first = x.normal_(generator=generator.manual_seed(1)).tolist()
    assert x.normal_(generator=generator.manual_seed(1)).tolist() == first


@error("huggingface/diffusers 6501", "Expected a '(cuda|sim)' device type for generator")
def cpu_generator_for_a_device_operator(device):
    torch.randn(4, device=device, generator=torch.Generator())  # fault


@cpu_generator_for_a_device_operator.corrected
def _(device):
    latents = torch.randn(4, generator=torch.Generator().manual_seed(0)).to(device)
    assert latents.tolist() == torch.randn(4, generator=torch.manual_seed(0)).tolist()


@error("pytorch/ignite 2076", "TypeError: .*torch.ByteTensor")
def generator_state_is_loaded_onto_the_device(device):
    torch.save(torch.get_rng_state(), checkpoint := io.BytesIO())
    state = torch.load(io.BytesIO(checkpoint.getvalue()), map_location=device)
    torch.set_rng_state(state)  # fault


@generator_state_is_loaded_onto_the_device.corrected
def _(device):
    torch.save(torch.get_rng_state(), checkpoint := io.BytesIO())
    state = torch.load(io.BytesIO(checkpoint.getvalue()), map_location=device)
    expected = torch.rand(4)
    torch.set_rng_state(state.cpu())
    assert torch.equal(torch.rand(4), expected)


@error("Lightning-AI/pytorch-lightning 14384", "AssertionError")
def only_the_cpu_generator_is_restored(device):
    state = torch.get_rng_state()
    first = torch.rand(4, device=device)
    torch.set_rng_state(state)
    assert torch.equal(torch.rand(4, device=device), first)  # fault


@only_the_cpu_generator_is_restored.corrected
def _(device, gpu):
    state = gpu.get_rng_state()
    first = torch.rand(4, device=device)
    gpu.set_rng_state(state)
    assert torch.equal(torch.rand(4, device=device), first)


@error("Lightning-AI/pytorch-lightning 18124", r"Cannot re-initialize \w+ in forked subprocess")
def forked_worker_uses_the_device(device):
    def collate(samples):
        return torch.tensor(samples).to(device)  # fault

    torch.ones(1, device=device)
    loader = DataLoader([1], collate_fn=collate, num_workers=1, multiprocessing_context="fork")
    list(loader)  # reported here


@forked_worker_uses_the_device.corrected
def _(device):
    weight = torch.ones(1, device=device)
    loader = DataLoader([1, 2], num_workers=1, multiprocessing_context="fork", pin_memory=True)
    assert [(batch.to(device, non_blocking=True) * weight).item() for batch in loader] == [1, 2]


@error("Lightning-AI/pytorch-lightning 16262", r"Cannot re-initialize \w+ in forked subprocess")
def forked_worker_saves_the_device_generator(device, gpu):
    def collate(samples):
        gpu.get_rng_state()  # fault
        return samples

    torch.ones(1, device=device)
    loader = DataLoader([1], collate_fn=collate, num_workers=1, multiprocessing_context="fork")
    list(loader)  # reported here


@forked_worker_saves_the_device_generator.corrected
def _(device):
    def collate(samples):
        torch.get_rng_state()
        return samples

    torch.ones(1, device=device)
    loader = DataLoader([1], collate_fn=collate, num_workers=1, multiprocessing_context="fork")
    assert list(loader) == [[1]]


@right(COPY, gpus=2)
def copy_between_devices_orders_both_current_streams(device):
    source = torch.ones(4, device=f"{device}:0")
    copy = source.to(f"{device}:1", non_blocking=True)
    source.zero_()
    assert (copy * 2).tolist() == [2] * 4


@right(COPY, gpus=2)
def copy_between_side_streams_of_two_devices(device, gpu):
    with gpu.stream(gpu.Stream(0)), gpu.stream(gpu.Stream(1)):
        source, target = torch.ones(4, device=f"{device}:0"), torch.zeros(4, device=f"{device}:1")
        target.copy_(source, non_blocking=True)
        assert (target * 2).tolist() == [2] * 4


@right("torch's tutorial on single-machine model parallelism", gpus=2)
def backward_across_two_devices(device):
    x = torch.ones(4, device=f"{device}:0", requires_grad=True)
    (x * 2).to(f"{device}:1").square().sum().backward()
    assert x.grad.tolist() == [8] * 4
