"""Kernels in the style of popular libraries, each in right and in buggy versions.

Each subpackage exposes ``CASES``. Without a GPU, call ``devtest.enable_sim("cuda")`` before
importing ``triton_kernels``.
"""
