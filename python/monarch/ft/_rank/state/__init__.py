"""The state that all replicas have in common."""
