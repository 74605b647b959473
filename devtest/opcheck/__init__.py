"""Ready-made checks of an operator."""
