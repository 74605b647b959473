"""Named groups of test files. Nothing here imports torch."""
