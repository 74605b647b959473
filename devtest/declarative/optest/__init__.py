"""``OpTest``: an operator, its inputs and its outputs as attributes of a class."""
