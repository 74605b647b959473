"""``sim``: a second torch device, in pure Python, that is as strict as a GPU.

Its tensors are plain ``torch.Tensor`` objects, labelled ``sim:0`` or ``sim:1``, over host memory.
A kernel looks at that memory through CPU aliases, runs the CPU's kernel, and labels the results.

``activation`` is the way in. ``memory`` and ``aliases`` hold the tensors; ``launch`` runs one
kernel; ``operators`` and ``autocast`` fill torch's dispatch tables; ``module`` is ``torch.sim``;
``backward``, ``storages`` and ``accelerator`` mend what torch's Python back ends lack.
"""
