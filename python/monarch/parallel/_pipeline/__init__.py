"""This package implements pipeline parallelism, which cuts a model's `forward` into stages.

`splitter` makes the cuts, `channel` carries activations and gradients between stages, and `p2p`
sends the messages. The native `Pipeline` gives the order of the passes.
"""
