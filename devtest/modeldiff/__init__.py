"""Finding the layer at which two runs of a model diverge.

There are two entry points. Both hook into a model with ``instrumentation``, and both compare
tensors with ``measurement``, ``verdicts`` and ``report``:

- ``recorder`` saves a run. ``runs`` reads two of them through ``formats``, matches their values
  according to ``rules``, and compares each pair.
- ``models`` compares two models in one process. It traces the candidate, and then runs each
  module of the reference on the candidate's own inputs.
"""
