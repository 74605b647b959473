"""The correlation cost volume of a stereo pair of feature maps."""

import torch
import torch.nn.functional as F

from zoo.library.common import Draw, bounded, column_major, domain, family, require, widen, witness

WRT = (0, 1)


def check(left, right, disparities):
    require(left.dim() == 4 and min(left.shape) > 0, "expected (batch, channels, height, width)")
    require(right.shape == left.shape and right.dtype == left.dtype, "the views differ")
    require(left.is_floating_point(), "expected floats")
    require(disparities >= 1, "expected at least one disparity")


def reference(left, right, disparities):
    check(left, right, disparities)
    a, b, width = widen(left), widen(right), left.shape[3]
    planes = [(a * F.pad(b, (shift, 0))[..., :width]).mean(1) for shift in range(disparities)]
    return torch.stack(planes, 1).to(left.dtype)


def make(bug):
    class Correlation(torch.autograd.Function):
        @staticmethod
        def forward(ctx, left, right, disparities):
            ctx.save_for_backward(left, right)
            batch, _, height, width = left.shape
            a, b = (left, right) if bug == "narrow_products" else (widen(left), widen(right))
            if bug == "shared_strides" and left.is_contiguous():
                b = b.clone().as_strided(a.shape, a.stride())
            volume = left.new_zeros(batch, disparities, height, width)
            for shift in range(disparities if bug == "past_the_width" else min(disparities, width)):
                volume[:, shift, :, shift:] = (a[..., shift:] * b[..., : width - shift]).mean(1)
            return volume

        @staticmethod
        def backward(ctx, grad):
            left, right = ctx.saved_tensors
            a, b, width = widen(left), widen(right), left.shape[3]
            grad = widen(grad) / left.shape[1]
            grad_a, grad_b = torch.zeros_like(a), torch.zeros_like(b)
            for shift in range(min(grad.shape[1], width)):
                plane = grad[:, shift, None, :, shift:]
                grad_a[..., shift:] += plane * b[..., : width - shift]
                grad_b[..., : width - shift] += plane * a[..., shift:]
            return grad_a.to(left.dtype), grad_b.to(right.dtype), None

    def correlate(left, right, disparities):
        check(left, right, disparities)
        return Correlation.apply(left, right, disparities)

    return correlate


def unfolded(left, right, disparities):
    """Contract with sliding windows of the padded right view."""
    check(left, right, disparities)
    windows = F.pad(widen(right), (disparities - 1, 0)).unfold(3, disparities, 1)
    volume = torch.einsum("bchw,bchwd->bdhw", widen(left), windows).flip(1)
    return (volume / left.shape[1]).to(left.dtype)


def inputs(draw, shape, disparities):
    return draw.normal(*shape), draw.normal(*shape), disparities


def mixed_layouts(draw):
    left, right, disparities = inputs(draw, (2, 4, 5, 8), 3)
    return left, column_major(right), disparities


def outlier_channel(draw):
    left, right, disparities = inputs(draw, (1, 16, 3, 8), 3)
    left[:, 0] = right[:, 0] = 300
    return left, right, disparities


def samples(device, dtype):
    draw = Draw(device, dtype)
    return [inputs(draw, (2, 8, 4, 12), 4), inputs(draw, (1, 3, 5, 16), 6)]


def sweep(draw, size):
    yield inputs(draw, (2, 3, 2, size), 5)
    yield inputs(draw, (1, size, 3, 6), 2)
    yield inputs(draw, (1, 2, size, 7), size)


BUGS = {
    "past_the_width": ("boundary", witness(reference, lambda d: inputs(d, (1, 4, 3, 5), 8))),
    "shared_strides": ("layout", witness(reference, mixed_layouts)),
    "narrow_products": ("overflow", witness(reference, outlier_channel, dtype=torch.float16)),
}
CASES = family(
    "cost_volume",
    make,
    {"unfolded": unfolded},
    BUGS,
    samples,
    torch_ref=reference,
    valid=domain(check, lambda a, b, _: bounded(a, b, limit=1e4)),
)
