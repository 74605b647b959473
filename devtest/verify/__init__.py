"""``devtest verify``: ``check_op`` for a kernel and its reference in KernelBench's format.

- ``source`` runs a file with other values for its sizes. ``measurement`` finds the shapes that
  result, without allocating them, and ``sizes`` chooses the values.
- ``models`` builds both modules and their inputs, and ``structure`` keeps matrices symmetric or
  triangular.
- ``worker`` is the process that runs either file. ``instance_check`` checks the candidate there,
  with the help of ``fallbacks`` and ``patches``.
- ``supervisor`` decides which instances are checked, ``task_runner`` keeps a worker running for
  each, and ``verdict`` reports the results. These and ``protocol`` do not import torch.
"""
