"""Operators that move elements about, and compute nothing."""

from devtest.opdb.shape import joining, rearranging, reshaping, splitting, views

OPS = [*reshaping.OPS, *views.OPS, *joining.OPS, *splitting.OPS, *rearranging.OPS]
