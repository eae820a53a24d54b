"""This package implements `split`, which splits a model inside the user's own training loop."""
