"""This package keeps the buffers of a model equal on all data ranks."""
