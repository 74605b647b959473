"""CUDA lacks some kernels that the CPU has, and some of its kernels are not deterministic."""

import torch
from torch.nn import functional

from . import error, right

DETERMINISM = "torch's documentation of torch.use_deterministic_algorithms"
NONDETERMINISTIC = "does not have a deterministic implementation"


@error("archon159/SELOR 8", "\"addmm_cuda\" not implemented for 'Long'")
def product_of_int64_matrices():
    x = torch.ones(2, 2, dtype=torch.int64, device="cuda")
    torch.mm(x, x)  # fault


@product_of_int64_matrices.corrected
def _():
    x = torch.ones(2, 2, dtype=torch.int64, device="cuda")
    assert torch.mm(x.float(), x.float()).tolist() == [[2, 2]] * 2


@error("aten/src/ATen/native/cuda/Blas.cpp", "not implemented for 'Int'")
def batched_product_of_int32_matrices(device):
    x = torch.ones(2, 2, 2, dtype=torch.int32, device=device)
    torch.einsum("bij,bjk->bik", x, x)  # fault


@batched_product_of_int32_matrices.corrected
def _(device):
    x = torch.ones(2, 2, 2, dtype=torch.int32, device=device)
    assert (x[..., None] * x[:, None]).sum(2).tolist() == [[[2, 2]] * 2] * 2


@error("neuraloperator/neuraloperator 322", "cuFFT only supports .* powers of two")
def float16_fft_of_another_size_than_a_power_of_two():
    torch.fft.rfftn(torch.ones(6, 6, dtype=torch.float16, device="cuda"))  # fault


@float16_fft_of_another_size_than_a_power_of_two.corrected
def _():
    spectrum = torch.fft.rfftn(torch.ones(6, 6, dtype=torch.float16, device="cuda"), s=(8, 8))
    assert torch.view_as_real(spectrum)[0, 0].tolist() == [36, 0]


@error("torch's documentation of torch.histogram", "aten::histogram.*'CUDA' backend")
def histogram_has_no_cuda_kernel():
    torch.histogram(torch.arange(4.0, device="cuda"), bins=2)  # fault


@histogram_has_no_cuda_kernel.corrected
def _():
    assert torch.histc(torch.arange(4.0, device="cuda"), bins=2).tolist() == [2, 2]


@error("Megvii-BaseDetection/YOLOX 336", "unsafe to autocast")
def binary_cross_entropy_under_autocast():
    logits, target = torch.zeros(4, device="cuda"), torch.ones(4, device="cuda")
    with torch.autocast("cuda"):
        functional.binary_cross_entropy(logits.sigmoid(), target)  # fault


@binary_cross_entropy_under_autocast.corrected
def _():
    logits, target = torch.zeros(4, device="cuda"), torch.ones(4, device="cuda")
    with torch.autocast("cuda"):
        loss = functional.binary_cross_entropy_with_logits(logits, target)
    assert round(loss.exp().item()) == 2


@error("meta-pytorch/captum 1159", "cudnn RNN backward can only be called in training mode")
def lstm_backward_in_evaluation_mode():
    lstm, x = torch.nn.LSTM(2, 2).cuda().eval(), torch.ones(3, 1, 2, device="cuda")
    output, _ = lstm(x.requires_grad_())
    output.sum().backward()  # fault


@lstm_backward_in_evaluation_mode.corrected
def _():
    torch.backends.cudnn.enabled = False
    lstm, x = torch.nn.LSTM(2, 2).cuda().eval(), torch.ones(3, 1, 2, device="cuda")
    output, _ = lstm(x.requires_grad_())
    output.sum().backward()
    assert x.grad.abs().sum().item() > 0


# When this was reported, bincount was refused without weights too.
@error("Lightning-AI/torchmetrics 880", f"bincount.* {NONDETERMINISTIC}")
def weighted_bincount_in_deterministic_mode(device):
    torch.use_deterministic_algorithms(True)
    labels = torch.tensor([0, 1, 1], device=device)
    labels.bincount(weights=torch.ones(3, device=device))  # fault


@weighted_bincount_in_deterministic_mode.corrected
def _(device):
    torch.use_deterministic_algorithms(True)
    assert torch.tensor([0, 1, 1], device=device).bincount().tolist() == [1, 2]


@error("pytorch/pytorch 84860", f"adaptive_avg_pool2d_backward.* {NONDETERMINISTIC}")
def adaptive_pooling_backward_in_deterministic_mode(device):
    torch.use_deterministic_algorithms(True)
    image = torch.ones(1, 1, 2, 2, device=device, requires_grad=True)
    pooled = functional.adaptive_avg_pool2d(image, (2, 1))
    pooled.sum().backward()  # fault


@adaptive_pooling_backward_in_deterministic_mode.corrected
def _(device):
    torch.use_deterministic_algorithms(True)
    image = torch.ones(1, 1, 2, 2, device=device, requires_grad=True)
    image.mean(3, keepdim=True).sum().backward()
    assert image.grad.flatten().tolist() == [0.5] * 4


@error("pytorch/pytorch 68959", f"grid_sampler_2d_backward.* {NONDETERMINISTIC}")
def grid_sample_backward_in_deterministic_mode(device):
    torch.use_deterministic_algorithms(True)
    image = torch.ones(1, 1, 2, 2, device=device, requires_grad=True)
    warped = functional.grid_sample(image, image.new_zeros(1, 1, 1, 2), align_corners=False)
    warped.sum().backward()  # fault


@grid_sample_backward_in_deterministic_mode.corrected
def _(device):
    torch.use_deterministic_algorithms(True)
    image = torch.ones(1, 1, 2, 2, device=device, requires_grad=True)
    warped = functional.grid_sample(image.cpu(), torch.zeros(1, 1, 1, 2), align_corners=False)
    warped.sum().backward()
    assert image.grad.flatten().tolist() == [0.25] * 4


@right(DETERMINISM)
def operators_with_a_deterministic_alternative(device):
    torch.use_deterministic_algorithms(True)
    index, ones = torch.tensor([0, 0, 1], device=device), torch.ones(3, device=device)
    assert ones.index_add(0, index, ones).tolist() == [3, 2, 1]
    assert ones.scatter_add(0, index, ones).tolist() == [3, 2, 1]
    assert index.cumsum(0).tolist() == [0, 0, 1]


@right("aten/src/ATen/native/AdaptiveAveragePooling.cpp")
def global_pooling_is_a_deterministic_mean(device):
    torch.use_deterministic_algorithms(True)
    image = torch.ones(1, 1, 2, 2, device=device, requires_grad=True)
    functional.adaptive_avg_pool2d(image, 1).sum().backward()
    assert image.grad.flatten().tolist() == [0.25] * 4
