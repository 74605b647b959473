"""Kernels in plain torch."""

from . import cost_volume, dot_interaction, gae, radial_basis, ray_weights, row_adagrad, sliding_cmn

FAMILIES = (cost_volume, dot_interaction, gae, radial_basis, ray_weights, row_adagrad, sliding_cmn)
CASES = [case for module in FAMILIES for case in module.CASES]
