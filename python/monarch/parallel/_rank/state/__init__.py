"""A trainer's state: how it is captured, saved, loaded and moved to another plan."""
