"""Kernels from reinforcement learning, rendering, diffusion, recommendation and other fields."""
