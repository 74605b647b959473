"""Finding the layer at which two runs of a model diverge.

There are two ways in, which share ``measurement``, ``verdicts`` and ``report``:

- ``recorder`` saves a run. ``runs`` reads two of them through ``formats``, matches their values
  with ``rules`` and ``pairing``, and compares each pair.
- ``models`` compares two models in one process. It traces the candidate, and has ``replay`` run
  each module of the reference on the candidate's own inputs.
"""
