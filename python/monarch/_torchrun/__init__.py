"""Reads torchrun's flags, and writes the environment variables that it gives a rank."""
