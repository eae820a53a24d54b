"""Pipeline parallelism: cuts a model's `forward` into stages, and runs them in turn."""
