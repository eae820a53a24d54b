"""This package holds what `monarch.ft` and `monarch.parallel` share: state, data, checkpoints."""
