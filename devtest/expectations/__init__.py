"""Expectations files: a back end's skips, expected failures and tolerances, outside the tests."""
