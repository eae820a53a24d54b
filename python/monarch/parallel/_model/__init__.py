"""Looks at and into an unmodified model, in any process."""
