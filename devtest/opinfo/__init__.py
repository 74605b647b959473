"""``OpInfo``, which describes an operator, and ``@ops``, which generates tests from it."""
