"""Error models and gradient checks: how close to the exact result is close enough.

``accuracy.py`` has ``assert_accurate``, and ``error_models.py`` has the thresholds of ``check_op``
and of model comparison. Their jobs differ, and so do their numbers. The fixed tolerances of
``assert_close`` are in ``compare/tolerance.py``.
"""
