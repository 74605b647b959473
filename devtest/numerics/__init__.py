"""Error models and gradient checks."""
