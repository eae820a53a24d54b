"""Traces a model on the meta device, on rank 0, to learn what planning needs."""
