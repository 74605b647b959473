"""``sim``: a simulated torch device, in pure Python, that is as strict as a GPU.

Its tensors are plain ``torch.Tensor`` objects on ``sim:0`` or ``sim:1``, backed by host memory. A
kernel views that memory as CPU tensors, runs the CPU's kernel, and puts the results on the device.

- ``activation`` checks that sim can start, and ``backend`` installs it into torch.
- ``dispatch`` has the device indices, and the decorators that kernels use.
- ``memory`` holds the tensors' data.
- ``launch`` runs one operator. It checks that the tensors are on the same device, and provides the
  device's random numbers and device-side asserts.
- ``operators`` registers the kernels, including those of autocast.
- ``module`` is ``torch.sim``.

Much of this uses private torch API, which stays inside this package. Importing it changes nothing.
"""
