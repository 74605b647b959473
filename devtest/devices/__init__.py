"""Device types: their interface, the registry of them, and the selection that a run uses."""
