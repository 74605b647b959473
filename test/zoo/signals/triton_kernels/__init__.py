"""Triton kernels for a CUDA device."""

from . import bias_gelu, bucketize, distances, moments, point_sample, prune, reflect_pad

FAMILIES = (bias_gelu, bucketize, distances, moments, point_sample, prune, reflect_pad)
CASES = [case for module in FAMILIES for case in module.CASES]
