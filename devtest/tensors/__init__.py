"""Helpers for tensors and dtypes.

- ``creation`` has ``make_tensor``, and other functions that create tensors.
- ``dtype_sets`` has the named sets of dtypes, and conversion to and from NumPy.
- ``edge_cases`` has the values and memory layouts that operators are tested on.
- ``tree`` walks nested containers.
"""
