"""Turns the controller's torch code into instructions for the workers."""
