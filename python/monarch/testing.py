"""Faults on demand, for testing what a program does about them.

Each function takes a proc mesh or an actor mesh, usually a slice, and affects every proc in it:
`kill(trainers.slice(gpus=2))`. It returns when the fault has been delivered. A signal misses a proc
that has not started yet, so wait for `initialized` first.
"""

import signal
import warnings

from monarch._native import Members
from monarch._runtime import process
from monarch.actor import MeshOfActors, ProcMesh

__all__ = ["crash", "freeze", "hold_gil", "kill", "resume"]

Mesh = ProcMesh | MeshOfActors


def crash(mesh: Mesh) -> None:
    """A segmentation fault."""
    _signal(mesh, signal.SIGSEGV)


def kill(mesh: Mesh) -> None:
    """SIGKILL, as from the out-of-memory killer."""
    _signal(mesh, signal.SIGKILL)


def freeze(mesh: Mesh) -> None:
    """SIGSTOP. Calls wait until `resume`, `kill` or a stop."""
    _signal(mesh, signal.SIGSTOP)


def resume(mesh: Mesh) -> None:
    _signal(mesh, signal.SIGCONT)


def hold_gil(mesh: Mesh, seconds: float) -> None:
    """No Python code runs in the procs for that long, as during a long call into an extension."""
    if not 0 <= seconds < float("inf"):
        raise ValueError(f"seconds must be a finite number from 0, not {seconds!r}")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about blocking an event loop, which is brief here
        ProcMesh(_procs_of(mesh))._ask_roots("hold_gil", seconds).get()


def _procs_of(mesh: Mesh) -> Members:
    if not isinstance(mesh, Mesh):
        raise TypeError(f"expected a proc mesh or an actor mesh, not {mesh!r}")
    members = mesh._members
    if members.mesh == process.current().controller.mesh:
        raise ValueError("this mesh is the controller's own process: give one from spawn_procs")
    return members.procs()


def _signal(mesh: Mesh, number: int) -> None:
    process.current().runtime.signal_procs(_procs_of(mesh), number).wait(None)
