"""Tensor parallelism: tensors of which each rank of a group has a shard."""
