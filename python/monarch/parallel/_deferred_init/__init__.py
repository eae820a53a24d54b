"""Builds a model on the meta device, and computes any of its values later."""
