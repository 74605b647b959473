"""The first import of the server that workers are forked from. Nothing else may import this."""

import gc

# Importing torch makes many objects and no garbage. Each worker turns this on again.
gc.disable()
