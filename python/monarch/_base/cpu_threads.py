"""Shares a host's cores among the procs of a mesh, each of which would otherwise use them all."""

import os

# Torch, NumPy's BLAS and OpenMP all read it as they are loaded.
VARIABLE = "OMP_NUM_THREADS"

_is_ours = False


def cores() -> int:
    return len(os.sched_getaffinity(0))


def share_cores(procs: int) -> None:
    """Gives this process its part of the cores that so many procs use, unless a number is set."""
    global _is_ours
    if procs > 1 and VARIABLE not in os.environ:
        os.environ[VARIABLE], _is_ours = str(max(cores() // procs, 1)), True


def users_environment() -> dict[str, str]:
    """This process's, as it was before it was given its share."""
    return {k: v for k, v in os.environ.items() if not (_is_ours and k == VARIABLE)}
