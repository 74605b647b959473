"""Deciding whether what an operator returned or raised is acceptable."""
