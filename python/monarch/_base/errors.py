"""These base classes tell a mistake in the user's script from a failure of the job."""


class UsageError(ValueError):
    """The script has a mistake. No restart would cure it, so it ends a run at once."""


class JobError(Exception):
    """Something has failed in another process, so a traceback alone does not explain it.

    If such an error ends the controller, the job's last events are saved to a file.
    """
