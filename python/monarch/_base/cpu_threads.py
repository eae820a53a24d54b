"""This module shares a host's cores among the procs of a mesh, which would each use them all."""

import os

# Torch, NumPy's BLAS and OpenMP all read it as they are loaded.
VARIABLE = "OMP_NUM_THREADS"

_was_set_here = False


def cores() -> int:
    return len(os.sched_getaffinity(0))


def share_cores(procs: int) -> None:
    """Gives this process its part of the cores that `procs` share, unless a number is set."""
    global _was_set_here
    if procs > 1 and VARIABLE not in os.environ:
        os.environ[VARIABLE] = str(max(cores() // procs, 1))
        _was_set_here = True


def users_environment() -> dict[str, str]:
    """Returns this process's environment without what `share_cores` has added."""
    environment = dict(os.environ)
    if _was_set_here:
        environment.pop(VARIABLE, None)
    return environment
