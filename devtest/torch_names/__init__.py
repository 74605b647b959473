"""Flags, skips and helpers that are kept, under the same names, for users of torch's framework.

The modules are divided by what importing them costs. ``host_flags`` and ``helpers`` do not import
torch, and no module initializes a device.
"""
