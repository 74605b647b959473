"""``sim``: a second torch device, in pure Python, that is as strict as a GPU.

Its tensors are plain ``torch.Tensor`` objects, labelled ``sim:0`` or ``sim:1``, over host memory.
A kernel looks at that memory through CPU aliases, runs the CPU's kernel, and labels the results.

``activation`` is the way in, and ``backend`` installs the parts:

- ``memory`` and ``aliases`` hold the tensors.
- ``launch`` runs one kernel, with the help of ``schemas``, ``asserts`` and ``generators``.
- ``operators``, ``transfers``, ``recurrent``, ``autocast`` and ``collectives`` fill torch's
  dispatch tables.
- ``module`` is ``torch.sim``.
- ``guard``, ``backward``, ``storages``, ``accelerator`` and ``inductor`` mend what torch's support
  for back ends in Python lacks.

Much of this is private torch API, which stays inside this package. Importing it changes nothing.
"""
