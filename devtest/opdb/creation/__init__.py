"""Operators that make a tensor from sizes and numbers, or in the image of another."""

from devtest.opdb.creation import constants, randomness, sequences, windows

OPS = [*constants.OPS, *sequences.OPS, *windows.OPS, *randomness.OPS]
