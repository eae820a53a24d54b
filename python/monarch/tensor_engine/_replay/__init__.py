"""This package records a step in the controller, and replays it while its guards hold.

As in `torch.compile`, the guards are the Python state on which the recording depends.
"""
