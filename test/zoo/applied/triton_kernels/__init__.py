"""Triton kernels for a CUDA device."""

from . import (
    dot_interaction,
    gptq_unpack,
    group_norm,
    guidance,
    max_pool,
    policy_loss,
    rowwise_adagrad,
)

FAMILIES = (
    dot_interaction,
    gptq_unpack,
    group_norm,
    guidance,
    max_pool,
    policy_loss,
    rowwise_adagrad,
)
CASES = [case for module in FAMILIES for case in module.CASES]
