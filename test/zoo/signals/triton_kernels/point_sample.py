"""Sample a feature map bilinearly at (x, y) pixel positions, with zeros outside it."""

import triton
import triton.language as tl

from ...library.common import Draw, bounded, domain, family, require, require_floats, widen, witness

BLOCK = 64


def check(image, points):
    require(image.dim() == 3 and min(image.shape[1:]) > 0, "expected (channels, height, width)")
    require(points.dim() == 2 and points.shape[1] == 2, "expected points of shape (n, 2)")
    require(image.dtype == points.dtype, "dtypes differ")


def reference(image, points):
    check(image, points)
    x, y = widen(points).unbind(1)
    (height, width), wide, total = image.shape[1:], widen(image), 0
    for row, down in ((y.floor(), y.floor() + 1 - y), (y.floor() + 1, y - y.floor())):
        for col, along in ((x.floor(), x.floor() + 1 - x), (x.floor() + 1, x - x.floor())):
            inside = (row >= 0) & (row < height) & (col >= 0) & (col < width)
            pixels = wide[:, row.clamp(0, height - 1).long(), col.clamp(0, width - 1).long()]
            total = total + pixels * (down * along * inside)
    return total.to(image.dtype)


@triton.jit
def corner_kernel(
    X, P, Y, n, height, width, x_plane, x_row, x_col, BUG: tl.constexpr, BLOCK: tl.constexpr
):
    pid, across = tl.program_id(0).to(tl.int64), tl.cdiv(n, BLOCK)
    plane, at = pid // across, pid % across * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(P + 2 * at, at < n, 0.0).to(tl.float32)
    y = tl.load(P + 2 * at + 1, at < n, 0.0).to(tl.float32)
    if BUG == "truncates":
        left, top = x.to(tl.int64), y.to(tl.int64)
    else:
        left, top = tl.floor(x).to(tl.int64), tl.floor(y).to(tl.int64)
    total = tl.zeros((BLOCK,), tl.float32)
    for corner in tl.static_range(4):
        row, col = top + corner // 2, left + corner % 2
        down = (y - top) if corner // 2 == 1 else (top + 1 - y)
        along = (x - left) if corner % 2 == 1 else (left + 1 - x)
        if BUG == "flat_bounds":
            inside = (row >= 0) & (col >= 0) & (row * width + col < height * width)
        else:
            inside = (row >= 0) & (row < height) & (col >= 0) & (col < width)
        pixel = tl.load(X + plane * x_plane + row * x_row + col * x_col, inside & (at < n), 0.0)
        total += pixel.to(tl.float32) * (down * along)
    tl.store(Y + plane * n + at, total, at < n)


@triton.jit
def separable_kernel(X, P, Y, n, height, width, BLOCK: tl.constexpr):
    pid, across = tl.program_id(0).to(tl.int64), tl.cdiv(n, BLOCK)
    plane, at = pid // across, pid % across * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(P + 2 * at, at < n, 0.0).to(tl.float32)
    y = tl.load(P + 2 * at + 1, at < n, 0.0).to(tl.float32)
    left, top = tl.floor(x), tl.floor(y)
    col, total = left.to(tl.int64), tl.zeros((BLOCK,), tl.float32)
    for step in tl.static_range(2):
        row = top.to(tl.int64) + step
        base, live = X + (plane * height + row) * width + col, (row >= 0) & (row < height)
        first = tl.load(base, live & (col >= 0) & (col < width), 0.0).to(tl.float32)
        second = tl.load(base + 1, live & (col >= -1) & (col + 1 < width), 0.0).to(tl.float32)
        down = (y - top) if step == 1 else (top + 1 - y)
        total += (first * (left + 1 - x) + second * (x - left)) * down
    tl.store(Y + plane * n + at, total, at < n)


def make(bug):
    def point_sample(image, points):
        check(image, points)
        require_floats(image)
        (planes, height, width), n = image.shape, len(points)
        out, strides = image.new_empty(planes, n), image.stride()
        if bug == "plane_stride":
            strides = (height * width, *strides[1:])
        if out.numel():
            grid = (planes * triton.cdiv(n, BLOCK),)
            corner_kernel[grid](
                image, points.contiguous(), out, n, height, width, *strides, bug, BLOCK
            )
        return out

    return point_sample


def separable(image, points):
    """Interpolate along two rows, then between them."""
    check(image, points)
    require_floats(image)
    (planes, height, width), n = image.shape, len(points)
    out = image.new_empty(planes, n)
    if out.numel():
        grid = (planes * triton.cdiv(n, BLOCK),)
        separable_kernel[grid](
            image.contiguous(), points.contiguous(), out, n, height, width, BLOCK
        )
    return out


def samples(device, dtype):
    draw = Draw(device, dtype)
    return [
        (draw.normal(3, 8, 10), draw.uniform(20, 2) * 7),
        (draw.normal(4, 12, 6), draw.uniform(9, 2) * 5),
    ]


def sweep(draw, size):
    yield draw.normal(2, 4, 5), draw.normal(size, 2) * 4
    yield draw.normal(2, size, 3), (draw.normal(20, 2) * 2).round()
    yield draw.normal(1, 3, size), draw.normal(20, 2) * 2
    yield draw.normal(2, 3, size), draw.normal(0, 2)


BUGS = {
    "truncates": (
        "indexing",
        witness(reference, lambda d: (d.normal(2, 5, 6), d.uniform(9, 2) - 0.7)),
    ),
    "flat_bounds": ("mask", witness(reference, lambda d: (d.normal(2, 9, 4), d.uniform(9, 2) + 3))),
    "plane_stride": (
        "strides",
        witness(reference, lambda d: (d.normal(3, 9, 8)[:, :6], d.uniform(9, 2) * 5)),
    ),
}
CASES = family(
    "point_sample",
    make,
    {"separable": separable},
    BUGS,
    samples,
    torch_ref=reference,
    valid=domain(check, lambda x, p: bounded(x) and bounded(p, limit=1e6)),
    derivatives=0,
    device="cuda",
)
