"""Right and buggy kernels of the kinds that serving libraries ship."""
