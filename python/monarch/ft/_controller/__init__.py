"""This package has the parts of a run that live in the controller."""
