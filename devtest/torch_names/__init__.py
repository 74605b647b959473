"""Small conveniences that suites share: platform flags, skips and scoped settings."""
