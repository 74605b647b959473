"""Collecting, filtering and executing tests, and the worker process that does so."""
