"""Operators of kornia, torchaudio and PyTorch Geometric, most of them without a reference."""

import kornia
import torch
import torch.nn.functional as F
import torch_geometric.utils as geometric
import torchaudio.functional as audio
from torch import rand, randint, randn

CASES = {}


def case(op, make, **options):
    """``make`` returns a sample's arguments, given two small sizes."""
    CASES[op.__name__] = op, [make(4, 6), make(5, 9)], options


def image(height, width):
    return (rand(2, 3, height + 4, width + 4),)


def are_fractions(x):
    return bool(((x >= 0) & (x <= 1)).all())


def convolve(x, y):
    rows = [
        F.conv1d(a[None], b.flip(0)[None, None], padding=len(b) - 1)
        for a, b in zip(x, y, strict=True)
    ]
    return torch.cat(rows)


def segment_softmax(values, index):
    same = (index[:, None] == index)[..., None]
    return values - torch.where(same, values, -torch.inf).logsumexp(1)


def segment_sum(values, index):
    return values.new_zeros(int(index.max()) + 1, *values.shape[1:]).index_add(0, index, values)


for op in (
    kornia.color.rgb_to_lab,
    kornia.color.rgb_to_xyz,
    kornia.color.rgb_to_ycbcr,
    kornia.color.rgb_to_grayscale,
    kornia.color.rgb_to_linear_rgb,
):
    case(op, image, valid=lambda x: x.dim() >= 3 and x.shape[-3] == 3 and are_fractions(x))
case(kornia.filters.sobel, image)
case(kornia.filters.box_blur, lambda m, n: (*image(m, n), 3))
case(kornia.filters.gaussian_blur2d, lambda m, n: (*image(m, n), 3, (1.5, 1.5)))
case(kornia.filters.laplacian, lambda m, n: (*image(m, n), 3))
case(kornia.geometry.pyrdown, image)
case(kornia.geometry.hflip, image, torch_ref=lambda x: x.flip(-1))
case(kornia.losses.total_variation, image)
case(kornia.geometry.normalize_quaternion, lambda m, n: (randn(n, 4),))
case(
    kornia.losses.binary_focal_loss_with_logits,
    lambda m, n: (randn(m, 2, n), randint(2, (m, 2, n)).float()),
    valid=lambda logits, target: logits.shape == target.shape and are_fractions(target),
)
case(audio.resample, lambda m, n: (randn(m, 8 * n), 16, 12))
case(audio.mu_law_encoding, lambda m, n: (rand(m, n) * 2 - 1, 256))
case(audio.compute_deltas, lambda m, n: (randn(2, m, 3 * n),))
case(audio.preemphasis, lambda m, n: (randn(m, n),))
case(audio.convolve, lambda m, n: (randn(2, 3 * n), randn(2, m)), torch_ref=convolve)
case(
    geometric.softmax,
    lambda m, n: (randn(n, m), randint(3, (n,))),
    torch_ref=lambda src, index: segment_softmax(src, index).exp(),
    valid=lambda src, index: bool((index >= 0).all()),
)
case(geometric.scatter, lambda m, n: (randn(n, m), randint(3, (n,))), torch_ref=segment_sum)
case(geometric.cumsum, lambda m, n: (randn(n, m),), derivatives=0)
