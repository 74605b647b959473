"""Which parameters a template takes."""

import types
from collections.abc import Collection

from devtest import introspection
from devtest.case.marks import MARKS, Function


def parameter_names(function: Function) -> Collection[str]:
    """Return the names in ``inspect.signature``, twenty times sooner for a bare function."""
    if type(function) is types.FunctionType and function.__dict__.keys() <= {MARKS}:
        code = function.__code__
        return code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    try:
        return introspection.signature(function).parameters.keys()
    except ValueError:  # A builtin.
        return ()
