"""``check_op`` and ``OpSuite``: searching for inputs on which an operator is wrong.

A search takes these steps:

1. ``samples`` turns the user's samples into ``OpCall`` objects and learns the operator's behaviour.
2. ``inputs`` derives calls with other sizes, layouts, values and arguments from each sample.
3. ``search`` and ``size_sweep`` choose which of them to run, and when to stop.
4. ``checks`` runs each one. ``oracle`` and ``properties`` decide whether its outputs are right, and
   ``error_classification`` whether an exception is a bug.
5. ``shrink`` reduces a failing input to a ``Finding``.

``search.check_op`` runs the whole search, and ``suite`` runs its parts as separate tests.
"""
