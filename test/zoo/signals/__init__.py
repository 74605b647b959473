"""Right and buggy kernels of the kinds that audio and vision libraries ship."""
