"""Generating tests from templates.

A template is a test that takes arguments. Each decorator that supplies some, such as ``@dtypes``,
is an axis with a list of parameter sets. The product of a template's axes, for one device type,
gives its variants: the tests that run.
"""
