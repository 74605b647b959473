"""Flags, skips and helpers that are kept, under the same names, for users of torch's framework.

- Flags: ``host_flags``, ``device_flags`` and ``compiler_flags``.
- Decorators: ``skips`` and ``decorators``.
- Base classes: ``nn_case`` and ``gradients_case``.
- Tensor subclasses: ``two_tensor`` and ``logging_tensor``.
- Functions: ``assertions``, ``loss_references``, ``sample_data``, ``compiler_logs``,
  ``installation`` and ``helpers``.

``host_flags`` and ``helpers`` do not import torch, and no module imports the compiler or
initializes a device.
"""
