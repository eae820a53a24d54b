"""What `monarch.ft` and `monarch.parallel` share: tensor trees, sampling and checkpoints."""
