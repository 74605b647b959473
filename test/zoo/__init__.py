"""Kernels with one planted bug each, and correct versions of them, for scoring check_op."""

from . import cross_entropy, embedding_bag, geglu, layer_norm, linear, log_softmax, max_pool, rotary

_MODULES = (log_softmax, layer_norm, cross_entropy, linear, embedding_bag, rotary, max_pool, geglu)
KERNELS = [module.KERNEL for module in _MODULES]
CASES = [case for kernel in KERNELS for case in kernel.cases]
