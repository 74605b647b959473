"""Anti-aliased downsampling with a binomial filter and reflected borders."""

import math

import torch
import torch.nn.functional as F

from ...library.common import Draw, bounded, domain, family, require, require_floats, widen, witness


def check(x, size=3, stride=2):
    require(x.dim() == 4 and x.shape[1] > 0, "expected images with channels")
    require(size in (3, 5, 7) and stride >= 1, "bad filter size or stride")
    require(min(x.shape[2:]) > size // 2, "the image is too small to reflect")


def binomial(size):
    return [math.comb(size - 1, i) / 2 ** (size - 1) for i in range(size)]


def reference(x, size=3, stride=2):
    check(x, size, stride)
    padded = F.pad(widen(x), [size // 2] * 4, mode="reflect")
    taps = padded.new_tensor(binomial(size))
    weight = torch.outer(taps, taps).repeat(x.shape[1], 1, 1, 1)
    return F.conv2d(padded, weight, stride=stride, groups=x.shape[1]).to(x.dtype)


def make(bug):
    def blur(x, dim, size, stride):
        length = x.shape[dim]
        count = length // stride if bug == "floor_output_size" else -(-length // stride)
        reach = 1 if bug == "fixed_padding" else size // 2
        starts = torch.arange(count, device=x.device) * stride - reach
        total = 0
        for i, tap in enumerate(binomial(size)):
            index = (starts + i).abs()
            index = torch.where(index < length, index, 2 * (length - 1) - index)
            total = total + tap * x.index_select(dim, index)
        return total

    def blur_pool(x, size=3, stride=2):
        check(x, size, stride)
        require_floats(x)
        batch, channels, height, width = x.shape
        if bug == "channels_last":
            if not x.is_contiguous(memory_format=torch.channels_last):
                x = x.contiguous()
            planes = x.as_strided((batch * channels, height, width), (height * width, width, 1))
        else:
            planes = x.flatten(0, 1)
        out = blur(blur(planes.float(), 1, size, stride), 2, size, stride)
        return out.unflatten(0, (batch, channels)).to(x.dtype)

    return blur_pool


def from_windows(x, size=3, stride=2):
    """Weigh and sum each square window."""
    check(x, size, stride)
    require_floats(x)
    padded = F.pad(x.float(), [size // 2] * 4, mode="reflect")
    taps = padded.new_tensor(binomial(size))
    windows = padded.unfold(2, size, stride).unfold(3, size, stride)
    return (windows * torch.outer(taps, taps)).sum((4, 5)).to(x.dtype)


def samples(device, dtype):
    draw = Draw(device, dtype)
    return [(draw.normal(2, 3, 8, 12), 3, 2), (draw.normal(1, 4, 6, 10), 3, 1)]


def channels_last(draw):
    return (draw.normal(2, 8, 12, 3).permute(0, 3, 1, 2),)


BUGS = {
    "floor_output_size": ("tail", witness(reference, lambda d: (d.normal(2, 3, 7, 12),))),
    "fixed_padding": ("option", witness(reference, lambda d: (d.normal(2, 3, 8, 12), 5, 2))),
    "channels_last": ("stride", witness(reference, channels_last)),
}
CASES = family(
    "blur_pool",
    make,
    {"windows": from_windows},
    BUGS,
    samples,
    torch_ref=reference,
    valid=domain(check, lambda x, size=3, stride=2: bounded(x, limit=1e37)),
)
