"""Bilinear resizing of (batch, channels, height, width) images, as a custom op."""

import torch
import torch.nn.functional as F
from torch._subclasses.fake_tensor import FakeTensorMode

from ..common import Draw, assert_agrees, family, widen


def reference(x, height, width, align_corners):
    """In float32, ``interpolate`` rounds the coordinates of long rows visibly."""
    out = F.interpolate(x.double(), (height, width), mode="bilinear", align_corners=align_corners)
    return out.to(x.dtype)


def valid(x, height, width, align_corners):
    return (
        x.dim() == 4
        and x.is_floating_point()
        and min(*x.shape[1:], height, width) > 0
        and bool(x.isfinite().all())
    )


def _taps(old, new, align_corners, like, dtype=torch.float64):
    """Return the two source indices of each output position, each with its weight."""
    steps = torch.arange(new, device=like.device).to(dtype)
    if align_corners:
        source = steps * ((old - 1) / max(new - 1, 1))
    else:
        source = ((steps + 0.5) * (old / new) - 0.5).clamp(min=0)
    low = source.long().clamp(max=old - 1)
    share = source.double() - low
    return (low, (1 - share).to(like.dtype)), ((low + 1).clamp(max=old - 1), share.to(like.dtype))


@torch.library.custom_op("zoo_library::resize", mutates_args=())
def _resize(x: torch.Tensor, height: int, width: int, align: bool, bug: str) -> torch.Tensor:
    dtype = x.dtype if bug == "narrow_coordinates" else torch.float64
    out = widen(x)
    for new in (width, height):
        (low, a), (high, b) = _taps(out.shape[3], new, align, out, dtype)
        out = (out[..., low] * a + out[..., high] * b).mT
    return x.new_empty(out.shape).copy_(out)


@_resize.register_fake
def _(x, height, width, align, bug):
    shape = (*x.shape[:2], height, width)
    return torch.empty(shape, device=x.device) if bug == "fake_dtype" else x.new_empty(shape)


def _setup_context(ctx, inputs, output):
    x, _, _, ctx.align, ctx.bug = inputs
    ctx.size = x.shape[2:]


def _backward(ctx, grad):
    align = ctx.align and ctx.bug != "backward_alignment"
    out = widen(grad)
    for old in reversed(ctx.size):
        total = out.new_zeros((*out.shape[:3], old))
        for index, weight in _taps(old, out.shape[3], align, out):
            total = total.index_add(3, index, out * weight)
        out = total.mT
    return out.to(grad.dtype), None, None, None, None


_resize.register_autograd(_backward, setup_context=_setup_context)


def make(bug):
    def resize(x, height, width, align_corners):
        return _resize(x, height, width, align_corners, bug)

    return resize


def four_corners(x, height, width, align_corners):
    wide = widen(x)
    return sum(
        wide[:, :, rows[:, None], cols] * (row_weight[:, None] * col_weight)
        for rows, row_weight in _taps(x.shape[2], height, align_corners, wide)
        for cols, col_weight in _taps(x.shape[3], width, align_corners, wide)
    ).to(x.dtype)


def samples(device, dtype):
    draw = Draw(device, dtype)
    return [(draw.normal(2, 3, 5, 7), 10, 14, False), (draw.normal(1, 4, 12, 18), 6, 9, False)]


def _long_row(op):
    assert_agrees(op, reference, (Draw("cpu", torch.bfloat16).normal(1, 1, 2, 300), 4, 600, False))


def _traced_dtype(op):
    with FakeTensorMode():
        out = op(torch.empty(1, 2, 3, 4, dtype=torch.bfloat16), 6, 8, False)
    assert out.dtype == torch.bfloat16


def _aligned_corners(op):
    assert_agrees(op, reference, (Draw("cpu").normal(1, 2, 3, 4), 6, 8, True), [0])


BUGS = {
    "narrow_coordinates": ("coordinates are computed in the dtype of the image", _long_row),
    "fake_dtype": ("the fake implementation always returns the default dtype", _traced_dtype),
    "backward_alignment": ("backward ignores align_corners", _aligned_corners),
}
OPTIONS = {"torch_ref": reference, "device": "cpu", "valid": valid}
CASES = family("resize", make, {"four_corners": four_corners}, BUGS, samples, **OPTIONS)
