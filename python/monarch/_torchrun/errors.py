"""This module defines the error for a run that cannot start or go on."""


class LaunchError(Exception):
    """A run has failed for a reason that the message explains in full, so no traceback is shown."""
