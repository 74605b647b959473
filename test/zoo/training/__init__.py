"""Right and buggy kernels of the kinds that training and serving libraries ship."""
