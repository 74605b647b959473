"""Tests that are written as data: ``OpTest``, and ``@cases`` over a file of records.

- ``optest`` has ``OpTest``.
- ``cases_decorator`` has ``@cases``, and ``case`` has the ``Case`` that each of its tests receives.
- ``case_files`` reads the records from a file, using ``yaml_parser`` for YAML.
- ``declared`` converts the declared values to tensors, and compares results with them.
"""
