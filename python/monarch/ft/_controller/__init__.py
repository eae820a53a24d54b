"""The parts of a run that live in the controller."""
