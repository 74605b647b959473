"""Device types: their interface, and the registry that finds them and chooses those of a run."""
