"""This package captures a trainer's state, to save it, load it or move it to another plan."""
