"""Kernels in plain torch."""

from . import decibels, deltas, dense_batch, ema, mish, response_norm, top_k

FAMILIES = (decibels, deltas, dense_batch, ema, mish, response_norm, top_k)
CASES = [case for module in FAMILIES for case in module.CASES]
