"""Triton kernels, for the device "cuda"."""

from . import cross_entropy, gated_scan, group_quant, kv_cache, layer_norm, matmul, varlen_attention

MODULES = [layer_norm, cross_entropy, matmul, varlen_attention, gated_scan, group_quant, kv_cache]
CASES = [case for module in MODULES for case in module.family.cases]
