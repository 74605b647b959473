"""Expectations files: a back end's skips, expected failures and tolerances, kept outside the tests.

``file_format`` reads and edits a file, ``table`` finds the entries for a test, and ``audit``
reports or updates the outdated ones. ``devtest.core.result_proxy`` applies them to a test.
``disabled_tests`` imports PyTorch's disabled-tests file, and ``disabled_names`` matches its names.
"""
