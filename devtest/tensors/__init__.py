"""Dtype sets, and ways to make and rearrange tensors."""
