"""The error for a mistake in the user's script."""


class UsageError(ValueError):
    """A mistake in the script. No restart would cure it, so it ends the run at once."""
