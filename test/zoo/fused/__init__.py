"""Kernels in the style of fused-kernel libraries, some right and some with one planted bug.

Each subpackage exposes ``CASES``. ``triton_kernels`` needs a CUDA device, real or simulated.
"""
