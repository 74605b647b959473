"""``sim``: a simulated torch device, in pure Python, that is as strict as a GPU.

Its tensors are plain ``torch.Tensor`` objects on ``sim:0`` or ``sim:1``, backed by host memory. A
kernel views that memory as CPU tensors, runs the CPU's kernel, and puts the results on the device.

- ``activation`` checks that sim can start, and ``backend`` installs it into torch.
- ``dispatch`` identifies the devices, and hides kernels from modes and from the compiler.
- ``memory`` holds the tensors' data.
- ``launch`` runs one operator, with the device's random numbers and device-side asserts.
- ``operators`` registers the kernels, including those of autocast.
- ``module`` is ``torch.sim``.

Much of this uses private torch API, which stays inside this package. Importing it changes nothing.
"""
