"""Triton kernels on the CPU: extensions of Triton's interpreter, and a sanitizer for them.

Triton's own front end does the type checking and promotion, and Triton's ``InterpreterBuilder``
does most of the arithmetic. This package corrects them where they differ from a compiled kernel.

Launching:

- ``hooks`` takes over Triton's launches once Triton is imported. The other modules import Triton.
- ``launch`` runs one kernel, ``arguments`` converts its arguments, and ``device`` connects it to
  simulated CUDA. ``driver`` stands in for the GPU's driver, and ``autotune`` for its timings.
- ``programs`` runs the programs of a grid, and switches between those that wait for each other.
  ``workload`` counts what they have done.

Evaluating a kernel's code:

- ``rewriter`` turns Python's operators and statements into calls of ``frontend``, which gives them
  the meaning that the compiler does. ``call_cache`` makes repeated calls fast.
- ``builder``, ``floats``, ``reductions`` and ``libdevice`` compute the values.

The sanitizer:

- ``sanitizer`` runs a grid, and decides which conflicts between programs are races.
- ``pointers`` knows the tensor behind each pointer, and ``memory`` checks and makes each access.
- ``program_races`` finds conflicts between programs, and ``ordering`` those that atomics excuse.
- ``reports`` words the findings.

Besides ``hooks``, two modules change Triton as they are imported: ``builder`` wraps ``to_ir``,
and ``frontend`` removes the patches that Triton's own interpreter has left in ``triton.language``.
"""
