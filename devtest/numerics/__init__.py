"""Error models and gradient checks: how close to the exact result is close enough.

``accuracy.py`` has ``assert_accurate``, and ``error_models.py`` has the thresholds of ``check_op``
and of model comparison. The fixed tolerances of ``assert_close`` are in ``compare/tolerance.py``.

``gradient_checks.py`` has ``gradcheck``, which uses ``jacobian.py`` to find a wrong entry.
``finite_difference.py`` has the gradient check of ``check_op``.
"""
