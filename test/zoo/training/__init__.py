"""Right and buggy kernels of the kinds that training libraries ship."""
