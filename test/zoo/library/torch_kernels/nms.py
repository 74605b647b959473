"""Non-maximum suppression within each class, as in torchvision.

The result marks the boxes that are kept. Among equal scores the earlier box wins. Overlaps are
computed in float64, so that all versions decide alike near the threshold.
"""

import torch

from ..common import INDICES, Draw, assert_agrees, family


def _iou(a, b):
    sides = torch.minimum(a[..., 2:], b[..., 2:]) - torch.maximum(a[..., :2], b[..., :2])
    shared = sides.clamp(min=0).prod(-1)
    area_a, area_b = ((t[..., 2:] - t[..., :2]).prod(-1) for t in (a, b))
    return shared / (area_a + area_b - shared)


def reference(boxes, scores, classes, threshold):
    boxes = boxes.double()
    keep = torch.zeros_like(scores, dtype=torch.bool)
    for i in scores.argsort(descending=True, stable=True).tolist():
        rivals = boxes[keep & (classes == classes[i])]
        keep[i] = ~(_iou(boxes[i], rivals) > threshold).any()
    return keep


def valid(boxes, scores, classes, threshold):
    return (
        scores.dim() == 1
        and boxes.shape == (len(scores), 4)
        and classes.shape == scores.shape
        and classes.dtype in INDICES
        and bool(boxes.isfinite().all() and not scores.isnan().any())
        and bool((boxes[:, 2:] >= boxes[:, :2]).all())
        and 0 <= threshold <= 1
    )


@torch.library.custom_op("zoo_library::batched_nms", mutates_args=())
def _sweep(
    boxes: torch.Tensor, scores: torch.Tensor, classes: torch.Tensor, threshold: float, bug: str
) -> torch.Tensor:
    order = scores.argsort(descending=True, stable=True)
    boxes, classes = boxes[order], classes[order]
    if bug != "narrow_areas":
        boxes = boxes.double()
    if bug == "class_offsets" and len(boxes):
        boxes = boxes + classes[:, None] * (boxes.max() + 1)
        classes = torch.zeros_like(classes)
    alive = torch.ones_like(order, dtype=torch.bool)
    for i in range(len(order)):
        if alive[i] or bug == "dead_boxes_suppress":
            overlaps = _iou(boxes[i], boxes[i + 1 :]) > threshold
            alive[i + 1 :] &= ~(overlaps & (classes[i + 1 :] == classes[i]))
    return torch.empty_like(alive).index_copy_(0, order, alive)


@_sweep.register_fake
def _(boxes, scores, classes, threshold, bug):
    return scores.new_empty(scores.shape, dtype=torch.bool)


def make(bug):
    def batched_nms(boxes, scores, classes, threshold):
        return _sweep(boxes.detach(), scores.detach(), classes, float(threshold), bug)

    return batched_nms


def per_class(boxes, scores, classes, threshold):
    boxes = boxes.double()
    order = scores.argsort(descending=True, stable=True)
    keep = scores.new_zeros(scores.shape, dtype=torch.bool)
    for label in classes.unique():
        queue = order[classes[order] == label]
        while len(queue):
            best, queue = queue[0], queue[1:]
            keep[best] = True
            queue = queue[~(_iou(boxes[best], boxes[queue]) > threshold)]
    return keep


def samples(device, dtype):
    draw = Draw(device, dtype)

    def detections(objects, labels):
        """Two slightly shifted boxes for each object."""
        corners = draw.uniform(objects, 2) * 80
        boxes = torch.cat([corners, corners + 10 + draw.uniform(objects, 2) * 20], 1)
        classes = draw.integers(0, labels, objects).repeat(2)
        return torch.cat([boxes, boxes + 1]), draw.uniform(2 * objects), classes

    return [(*detections(5, 2), 0.5), (*detections(11, 3), 0.6)]


def _scene(boxes, classes, dtype=torch.float32):
    def witness(op):
        scores = torch.linspace(0.9, 0.5, len(boxes), dtype=dtype)
        args = (torch.tensor(boxes, dtype=dtype), scores, torch.tensor(classes), 0.5)
        assert_agrees(op, reference, args)

    return witness


BUGS = {
    "narrow_areas": (
        "areas are computed in the input dtype and overflow float16",
        _scene([[0, 0, 400, 400], [5, 5, 400, 400]], [0, 0], torch.float16),
    ),
    "class_offsets": (
        "offsets meant to separate classes fail for negative coordinates",
        _scene([[-90, -90, 5, 5], [-95, -95, 0, 0]], [0, 1]),
    ),
    "dead_boxes_suppress": (
        "a suppressed box still suppresses others",
        _scene([[0, 0, 10, 10], [2, 0, 12, 10], [4, 0, 14, 10]], [0, 0, 0]),
    ),
}
OPTIONS = {"torch_ref": reference, "device": "cpu", "valid": valid, "derivatives": 0}
CASES = family("nms", make, {"per_class": per_class}, BUGS, samples, **OPTIONS)
