"""Some calls make the host wait: sync debug mode reports them, and they report failed kernels."""

import torch
from torch.nn import functional

from . import error, right

DEBUG_MODE = "torch's documentation of torch.cuda.set_sync_debug_mode"
SYNCHRONIZING = "RuntimeError: called a synchronizing CUDA operation"
ASSERT = "device-side assert triggered"


@error(DEBUG_MODE, SYNCHRONIZING)
def item_in_sync_debug_mode():
    loss = torch.ones((), device="cuda")
    torch.cuda.set_sync_debug_mode("error")
    loss.item()  # fault


@item_in_sync_debug_mode.corrected
def _():
    loss = torch.ones((), device="cuda")
    torch.cuda.set_sync_debug_mode("error")
    host = loss.to("cpu", non_blocking=True)
    torch.cuda.set_sync_debug_mode("default")
    torch.cuda.synchronize()
    assert host.item() == 1


@error("aten/src/ATen/native/cuda/Copy.cu", SYNCHRONIZING)
def blocking_upload_in_sync_debug_mode():
    torch.cuda.set_sync_debug_mode("error")
    torch.ones(4).cuda()  # fault


@blocking_upload_in_sync_debug_mode.corrected
def _():
    torch.cuda.set_sync_debug_mode("error")
    x = torch.ones(4).cuda(non_blocking=True)
    torch.cuda.set_sync_debug_mode("default")
    assert x.tolist() == [1] * 4


@error("pytorch/torchtitan 3274", SYNCHRONIZING)
def repeat_interleave_reads_its_output_size():
    experts, counts = torch.arange(2, device="cuda"), torch.tensor([1, 2], device="cuda")
    torch.cuda.set_sync_debug_mode("error")
    experts.repeat_interleave(counts)  # fault


@repeat_interleave_reads_its_output_size.corrected
def _():
    experts, counts = torch.arange(2, device="cuda"), torch.tensor([1, 2], device="cuda")
    torch.cuda.set_sync_debug_mode("error")
    routed = experts.repeat_interleave(counts, output_size=3)
    torch.cuda.set_sync_debug_mode("default")
    assert routed.tolist() == [0, 1, 1]


@error("pytorch/pytorch 108968", SYNCHRONIZING)
def index_is_a_scalar_tensor():
    x, position = torch.arange(4, device="cuda"), torch.tensor(2, device="cuda")
    torch.cuda.set_sync_debug_mode("error")
    x[position]  # fault


@index_is_a_scalar_tensor.corrected
def _():
    x, position = torch.arange(4, device="cuda"), torch.tensor(2, device="cuda")
    torch.cuda.set_sync_debug_mode("error")
    selected = x[position[None]]
    torch.cuda.set_sync_debug_mode("default")
    assert selected.tolist() == [2]


@error("torch's documentation of torch.linalg.inv", SYNCHRONIZING)
def inverse_checks_for_a_singular_matrix():
    matrix = torch.eye(2, device="cuda") * 2
    torch.cuda.set_sync_debug_mode("error")
    torch.linalg.inv(matrix)  # fault


@inverse_checks_for_a_singular_matrix.corrected
def _():
    matrix = torch.eye(2, device="cuda") * 2
    torch.cuda.set_sync_debug_mode("error")
    inverse = torch.linalg.inv_ex(matrix).inverse
    torch.cuda.set_sync_debug_mode("default")
    assert inverse.tolist() == [[0.5, 0], [0, 0.5]]


@right(DEBUG_MODE)
def training_step_does_not_wait():
    model = torch.nn.Embedding(3, 3).cuda()
    optimizer, tokens = torch.optim.AdamW(model.parameters()), torch.arange(3, device="cuda")
    before = model.weight.tolist()
    torch.cuda.set_sync_debug_mode("error")
    logits = model(tokens)
    logits[logits > 9] = 9.0
    functional.cross_entropy(logits, tokens).backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    torch.cuda.set_sync_debug_mode("default")
    assert model.weight.tolist() != before


@error("huggingface/transformers 1848", ASSERT)
def token_is_beyond_the_embedding_table(device):
    table, tokens = torch.ones(4, 2, device=device), torch.tensor([0, 4], device=device)
    hidden = functional.embedding(tokens, table)  # fault
    hidden.sum().item()  # reported here


@token_is_beyond_the_embedding_table.corrected
def _(device):
    table, tokens = torch.ones(5, 2, device=device), torch.tensor([0, 4], device=device)
    assert functional.embedding(tokens, table).sum().item() == 4


@error("milesial/Pytorch-UNet 258", ASSERT)
def mask_has_more_classes_than_the_model(device):
    mask = torch.arange(4, device=device).view(1, 2, 2)
    loss = functional.cross_entropy(torch.zeros(1, 3, 2, 2, device=device), mask)  # fault
    loss.item()  # reported here


@mask_has_more_classes_than_the_model.corrected
def _(device):
    mask = torch.arange(4, device=device).view(1, 2, 2)
    loss = functional.cross_entropy(torch.zeros(1, 4, 2, 2, device=device), mask)
    assert round(loss.exp().item()) == 4
