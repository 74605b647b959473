"""Judging what an operator did with one input."""
