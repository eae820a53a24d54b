"""The launcher behind `monarch run`, which runs on each node."""
