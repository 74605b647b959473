"""Kernels written in plain torch."""

from . import alibi, blur_pool, box_iou, clip_gradients, dpo_loss, graph_conv, weight_norm

FAMILIES = (alibi, blur_pool, box_iou, clip_gradients, dpo_loss, graph_conv, weight_norm)
CASES = [case for module in FAMILIES for case in module.CASES]
