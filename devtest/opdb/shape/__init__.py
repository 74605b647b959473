"""Operators that rearrange elements without computing new values."""

from devtest.opdb.shape import concatenation, rearranging, reshaping, splitting, views

OPS = [*reshaping.OPS, *views.OPS, *concatenation.OPS, *splitting.OPS, *rearranging.OPS]
