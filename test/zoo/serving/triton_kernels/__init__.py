"""Triton kernels for a CUDA device."""

from . import expert_load, index_add, joint, paged_decode, softcap, state_update, token_shift

FAMILIES = (expert_load, index_add, joint, paged_decode, softcap, state_update, token_shift)
CASES = [case for module in FAMILIES for case in module.CASES]
