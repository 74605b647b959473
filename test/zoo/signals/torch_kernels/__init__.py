"""Kernels in plain torch."""

from . import axis_angle, crf, decibels, deltas, dice, overlap_add, timesteps

FAMILIES = (axis_angle, crf, decibels, deltas, dice, overlap_add, timesteps)
CASES = [case for module in FAMILIES for case in module.CASES]
