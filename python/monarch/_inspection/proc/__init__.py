"""Answers an inspection from inside an inspected process."""
