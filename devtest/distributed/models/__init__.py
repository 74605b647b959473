"""Small models for tests of parallelism.

Tests name their parameters in plans, and compare their losses with fixed tolerances. So each model
has the names and shapes of its counterpart in torch's framework, and draws the same random numbers.
"""
