"""The checks of an operator.

``checker`` runs those of ``single_call``, and the derivative checks, on each input of the search.
``consistency`` and ``declarations`` hold the tests of ``OpSuite`` that need no search, and
``context`` is what those tests pass to them.
"""
