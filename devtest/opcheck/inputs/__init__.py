"""Deriving awkward inputs from ordinary samples."""
