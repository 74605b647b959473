"""``check_op`` and ``OpSuite``: searching for inputs on which an operator is wrong.

The operator:

- ``adapters`` turns what the user passes into an ``operator.OpUnderTest``. ``reference`` gives its
  expected outputs, ``modules`` a module's state, and ``backward`` its backward pass.
- ``call`` holds the arguments of one call, and ``memory`` makes guarded tensors of them.
- ``monitor`` journals each call, and ``triton_launches`` chooses autotuned configurations.

The search:

1. ``samples`` turns the user's samples into calls, and learns the operator's behaviour.
   ``large_samples`` gives the large ones smaller copies.
2. ``inputs`` derives calls with other sizes, layouts, values and arguments from each sample.
3. ``search`` and ``size_sweep`` choose which of them to run, within a budget of ``work``.
4. ``checker`` runs the ``checks`` on each. ``oracle``, ``special_values``, ``randomness`` and
   ``properties`` decide whether outputs are right, and ``crashes`` and ``refusals`` whether an
   error is a bug.
5. ``recorder`` makes a finding of a failure, with ``shrink`` and ``reproduction``.
6. ``omissions`` records what was left out, and ``evidence`` decides whether that can be a pass.

``api.check_op`` runs the whole search, and ``suite`` runs its parts as separate tests.
"""
