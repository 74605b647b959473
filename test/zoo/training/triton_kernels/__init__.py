"""Triton kernels for a CUDA device."""

from . import chunk_cumsum, greedy, l2_norm, modulate, moe_combine, segment_max, token_bitmask

FAMILIES = (chunk_cumsum, greedy, l2_norm, modulate, moe_combine, segment_max, token_bitmask)
CASES = [case for module in FAMILIES for case in module.CASES]
