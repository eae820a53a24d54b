"""Checks that splitting a batch does not change the result."""
