"""Average pooling with square windows, as a custom op. Padding does not count in the mean."""

from itertools import product

import torch
import torch.nn.functional as F

from ..common import Family, agree, normal, widen


def reference(x, kernel, stride, padding, ceil_mode):
    return F.avg_pool2d(x, kernel, stride, padding, ceil_mode, count_include_pad=False)


def output_size(n, kernel, stride, padding, ceil_mode, bug=""):
    size = (n + 2 * padding - kernel + (stride - 1 if ceil_mode else 0)) // stride + 1
    if ceil_mode and (size - 1) * stride >= n + padding and bug != "window_in_padding":
        size -= 1
    return size


def check(x, kernel, stride, padding, ceil_mode):
    assert x.is_floating_point() and x.ndim in (3, 4) and min(x.shape[-2:]) > 0, "bad input"
    assert all(isinstance(n, int) for n in (kernel, stride, padding)), "sizes must be integers"
    assert kernel > 0 and stride > 0 and 0 <= padding <= kernel // 2, "bad window"
    assert output_size(min(x.shape[-2:]), kernel, stride, padding, ceil_mode) > 0, "input too small"


def geometry(x, kernel, stride, padding, ceil_mode, bug=""):
    """Return the padding for F.pad, and the number of real elements in each window."""
    pads, counts = [], []
    for n in x.shape[-2:]:
        size = output_size(n, kernel, stride, padding, ceil_mode, bug)
        starts = torch.arange(size, device=x.device) * stride - padding
        limit = n + padding if bug == "end_padding_counted" else n
        counts.append((starts + kernel).clamp(max=limit) - starts.clamp(min=0))
        pads = [padding, max(0, (size - 1) * stride + kernel - n - padding), *pads]
    return pads, counts[0][:, None] * counts[1]


def taps(padded, kernel, stride, size):
    """Yield, for each place in the window, the view of that place in all windows."""
    for i, j in product(range(kernel), repeat=2):
        yield padded[..., i::stride, j::stride][..., : size[0], : size[1]]


def make(bug):
    @torch.library.custom_op(f"zoo_fused::avg_pool_{bug or 'right'}", mutates_args=())
    def pool(
        x: torch.Tensor, kernel: int, stride: int, padding: int, ceil_mode: bool
    ) -> torch.Tensor:
        pads, counts = geometry(x, kernel, stride, padding, ceil_mode, bug)
        padded = F.pad(widen(x), pads)
        total = padded.new_zeros(*x.shape[:-2], *counts.shape)
        for tap in taps(padded, kernel, stride, counts.shape):
            total += tap
        return (total / counts).to(x.dtype)

    @pool.register_fake
    def fake(x, kernel, stride, padding, ceil_mode):
        ceil_mode = ceil_mode and bug != "fake_ignores_ceil_mode"
        sizes = [output_size(n, kernel, stride, padding, ceil_mode, bug) for n in x.shape[-2:]]
        return x.new_empty(*x.shape[:-2], *sizes)

    def setup_context(ctx, inputs, output):
        ctx.shape, ctx.window = inputs[0].shape, inputs[1:]

    def backward(ctx, dy):
        kernel, stride, padding, _ = ctx.window
        blank = widen(dy).new_zeros(ctx.shape)
        pads, counts = geometry(blank, *ctx.window, bug)
        dx, share = F.pad(blank, pads), widen(dy) / counts
        for tap in taps(dx, kernel, stride, counts.shape):
            if bug == "overlaps_overwritten":
                tap.copy_(share)
            else:
                tap.add_(share)
        dx = dx.narrow(-2, padding, ctx.shape[-2]).narrow(-1, padding, ctx.shape[-1])
        return dx.to(dy.dtype).contiguous(), None, None, None, None

    pool.register_autograd(backward, setup_context=setup_context)

    def avg_pool(x, kernel, stride, padding, ceil_mode):
        check(x, kernel, stride, padding, ceil_mode)
        return pool(x, kernel, stride, padding, bool(ceil_mode))

    return avg_pool


def separable_avg_pool(x, kernel, stride, padding, ceil_mode):
    """Sums along the height and then along the width."""
    check(x, kernel, stride, padding, ceil_mode)
    pads, counts = geometry(x, kernel, stride, padding, ceil_mode)
    total = F.pad(widen(x), pads)
    for dim, size in zip((x.ndim - 2, x.ndim - 1), counts.shape, strict=True):
        total = total.unfold(dim, kernel, stride).narrow(dim, 0, size).sum(-1)
    return (total / counts).to(x.dtype)


def samples(device, dtype):
    draw = normal(device, dtype)
    return [(draw(2, 3, 8, 12), 2, 2, 0, False), (draw(1, 4, 9, 15), 3, 3, 1, False)]


family = Family("avg_pool", make, samples, torch_ref=reference, device="cpu")
family.right("taps", "a custom op that adds shifted views", make(""))
family.right("separable", "two passes with unfold", separable_avg_pool)


@family.bug
def window_in_padding(op):
    """In ceil mode, a last window that starts in the padding is kept."""
    agree(op, reference, normal()(1, 2, 5, 7), 2, 2, 1, True)


@family.bug
def end_padding_counted(op):
    """Padding at the bottom and on the right counts in the divisor."""
    agree(op, reference, normal()(1, 2, 5, 7), 3, 2, 1, False)


@family.bug
def fake_ignores_ceil_mode(op):
    """The fake implementation gives the shape of floor mode."""
    x = normal()(1, 2, 5, 7)
    assert op(x.to("meta"), 2, 2, 0, True).shape == op(x, 2, 2, 0, True).shape


@family.bug
def overlaps_overwritten(op):
    """The backward assigns where overlapping windows must add."""
    agree(op, reference, normal()(1, 2, 5, 7), 3, 2, 0, False, wrt=[0])
