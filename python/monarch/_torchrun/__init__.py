"""This package reads torchrun's flags, and writes the environment variables that it gives ranks."""
