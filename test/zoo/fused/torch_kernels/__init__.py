"""Kernels in plain torch, for the device "cpu"."""

from . import adamw, avg_pool, batch_norm_act, kl_div, rotary, scatter_mean, swiglu

MODULES = [rotary, batch_norm_act, swiglu, avg_pool, scatter_mean, adamw, kl_div]
CASES = [case for module in MODULES for case in module.family.cases]
