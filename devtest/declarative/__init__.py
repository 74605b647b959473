"""Tests that are written as data: ``OpTest``, and ``@cases`` over a file of records."""
