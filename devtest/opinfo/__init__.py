"""Descriptions of operators, and ``@ops``, which generates tests from them."""
