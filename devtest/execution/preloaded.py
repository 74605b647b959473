"""The last import of the server that workers are forked from. Nothing else may import this."""

import gc

# A collection in a worker would otherwise write to, and so copy, every page of torch's objects.
gc.freeze()
