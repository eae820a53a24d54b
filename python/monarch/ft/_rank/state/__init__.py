"""This package holds the state that all replicas have in common, and reads it from checkpoints."""
