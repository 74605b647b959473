"""Intersection over union of all pairs of boxes, given by their corners."""

import torch

from ...library.common import Draw, bounded, domain, family, require, require_floats, widen, witness

CHUNK = 512


def check(first, second):
    require(all(b.dim() == 2 and b.shape[1] == 4 for b in (first, second)), "expected boxes")


def proper(first, second):
    boxes = torch.cat([first.double(), second.double()])
    return bounded(boxes) and (boxes[:, 2:] - boxes[:, :2] >= 1e-9).all()


def area(boxes):
    return (boxes[:, 2] - boxes[:, 0]) * (boxes[:, 3] - boxes[:, 1])


def reference(first, second):
    check(first, second)
    a, b = widen(first), widen(second)
    sides = torch.minimum(a[:, None, 2:], b[:, 2:]) - torch.maximum(a[:, None, :2], b[:, :2])
    shared = sides.clamp(min=0).prod(2)
    return (shared / (area(a)[:, None] + area(b) - shared)).to(first.dtype)


def make(bug):
    @torch.no_grad()
    def box_iou(first, second):
        check(first, second)
        require_floats(first, second)
        out = first.new_zeros(len(first), len(second))
        if bug != "half_areas":
            first, second = first.float(), second.float()
        areas, b = area(first), second
        for start in range(0, len(first), CHUNK):
            a = first[start : start + CHUNK]
            own = areas[: len(a)] if bug == "chunk_offset" else areas[start : start + CHUNK]
            width = torch.minimum(a[:, 2:3], b[:, 2]) - torch.maximum(a[:, 0:1], b[:, 0])
            height = torch.minimum(a[:, 3:4], b[:, 3]) - torch.maximum(a[:, 1:2], b[:, 1])
            if bug == "clamp_after_product":
                shared = (width * height).clamp(min=0)
            else:
                shared = width.clamp(min=0) * height.clamp(min=0)
            out[start : start + CHUNK] = shared / (own[:, None] + area(b) - shared)
        return out

    return box_iou


@torch.no_grad()
def by_clipping(first, second):
    """Clip each box to the other one, and measure what is left."""
    check(first, second)
    require_floats(first, second)
    a, b = first.float(), second.float()
    inside = a[:, None].clamp(b[:, :2].repeat(1, 2), b[:, 2:].repeat(1, 2))
    shared = (inside[..., 2:] - inside[..., :2]).prod(2)
    return (shared / (area(a)[:, None] + (area(b) - shared))).to(first.dtype)


def boxes(draw, count):
    corner = 10 * draw.uniform(count, 2)
    return torch.cat([corner, corner + 8 + 20 * draw.uniform(count, 2)], 1)


def samples(device, dtype):
    draw = Draw(device, dtype)
    return [(boxes(draw, 5), boxes(draw, 7)), (boxes(draw, 12), boxes(draw, 3))]


BUGS = {
    "half_areas": (
        "dtype",
        witness(reference, lambda d: (20 * boxes(d, 5), 20 * boxes(d, 7)), dtype=torch.float16),
    ),
    "chunk_offset": ("indexing", witness(reference, lambda d: (boxes(d, 600), boxes(d, 7)))),
    "clamp_after_product": ("mask", witness(reference, lambda d: (boxes(d, 5), boxes(d, 7) + 35))),
}
CASES = family(
    "box_iou",
    make,
    {"clipping": by_clipping},
    BUGS,
    samples,
    torch_ref=reference,
    valid=domain(check, proper),
    derivatives=0,
)
