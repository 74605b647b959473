"""The supervisor distributes tests to workers, and survives their crashes. It imports no torch."""
