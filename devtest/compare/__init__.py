"""The engine behind ``assertEqual`` and ``assert_close``.

``comparison.compare`` walks two values. For each pair of types, ``handlers`` chooses a function
from ``tensors``, ``numbers`` or ``objects``. These report what differs as the data types in
``mismatch``, each of which can describe itself.

``tolerance.is_close`` defines when two numbers are close. ``elements`` and ``fast_path`` reach the
same verdicts on whole tensors quickly, in blocks of bounded size that ``host`` reads.
"""
