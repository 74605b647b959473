"""Operators that create a tensor from sizes and numbers, or like another tensor."""

from devtest.opdb.creation import constants, random_ops, sequences, windows

OPS = [*constants.OPS, *sequences.OPS, *windows.OPS, *random_ops.OPS]
