"""This package implements pipeline parallelism, which cuts a model's `forward` into stages.

`splitter` makes the cuts, `schedule` orders the passes and carries activations and gradients
between stages, and `p2p` sends the messages.
"""
