"""Finding the layer at which two runs of a model diverge."""
