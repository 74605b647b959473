"""Sets of dtypes, and helpers that create, convert and walk tensors."""
