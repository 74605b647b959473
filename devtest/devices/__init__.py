"""Device types: their interface, the registry that chooses those of a run, and fault detection."""
