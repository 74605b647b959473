"""Triton kernels for a CUDA device."""

from . import causal_conv, dynamic_tanh, embedding, lora, masked_softmax, merge_states, penalties

FAMILIES = (causal_conv, dynamic_tanh, embedding, lora, masked_softmax, merge_states, penalties)
CASES = [case for module in FAMILIES for case in module.CASES]
