"""``TestCase``, and everything that happens around one running test."""
