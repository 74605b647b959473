"""A simulated GPU, in pure Python. It goes by the name ``cuda`` or by the name ``sim``.

Its tensors are plain ``torch.Tensor`` objects on ``cuda:N`` or ``sim:N``, backed by host memory. A
kernel views that memory as CPU tensors, runs the CPU's kernel, and puts the results on the device.
Every kernel has finished when its call returns. The simulator records what a GPU would still be
doing, and raises if the program depends on it.

Starting:

- ``activation`` checks that the simulator can start, and ``backend`` installs it into torch.
- ``as_cuda`` and ``as_sim`` have what differs between the two names. ``module`` is ``torch.sim``.
- ``properties`` describes the GPU.
- ``native`` changes the C++ objects that torch gives Python no access to.

Running an operator:

- ``operators`` registers the kernels, and ``dispatch`` has the decorators that they use.
- ``launch`` runs one operator, and ``transfers`` copies between devices.
- ``memory`` holds the tensors' data, and ``generators`` the random number generators.
- ``gpu_kernels`` computes what only CUDA has, and ``restrictions`` refuses what only the CPU has.
- ``autocast``, ``collectives`` and ``compiler`` connect the parts of torch of those names.
- ``triton`` runs Triton's kernels, under a sanitizer.

Asynchronous execution:

- ``streams`` keeps the order of the work, and ``races`` finds accesses that nothing orders.
- ``graphs`` captures and replays work.
- ``status`` has the errors that outlast a call: a device-side assert, and use after a fork.

Much of this uses private torch API, which stays inside this package. Importing it changes nothing.
"""
