"""Deriving inputs with other sizes, layouts, values and arguments from a sample."""
