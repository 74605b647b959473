"""Kernels in plain torch for the CPU."""

from . import focal_loss, local_attention, lstm_cell, nms, resize, std_conv, window_partition

FAMILIES = (focal_loss, local_attention, lstm_cell, nms, resize, std_conv, window_partition)
CASES = [case for module in FAMILIES for case in module.CASES]
