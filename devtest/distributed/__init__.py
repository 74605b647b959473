"""Tests that run as several ranks."""
