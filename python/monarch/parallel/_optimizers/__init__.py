"""The user's optimizers, over the shards that one rank has."""
