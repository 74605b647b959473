"""Tests that are data: ``OpTest``, and ``@cases`` over a file of records."""
