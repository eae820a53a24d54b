"""This package runs the user's optimizers on one rank's shards, and probes whether that is safe."""
